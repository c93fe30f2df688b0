"""Computes and validates the uploads and API requests of a deployment, before any change."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from inference_kit.errors import UsageError, format_names
from inference_kit.tools import environment, targets
from inference_kit.tools.aws import archives, resources
from inference_kit.tools.aws.archives import UnpackedArchive
from inference_kit.tools.aws.arguments import validate_arguments
from inference_kit.tools.aws.client import AwsClient
from inference_kit.tools.aws.endpoint import hosting, schema
from inference_kit.tools.aws.endpoint.scaling_policies import set_scaling
from inference_kit.tools.aws.endpoint.spec import EndpointSpec, create_spec
from inference_kit.tools.aws.endpoint.uploads import UploadPlan, plan_uploads
from inference_kit.tools.aws.instances import check_architecture, get_hardware
from inference_kit.tools.aws.settings import EndpointSettings, ModelSettings


@dataclass(frozen=True)
class DeploymentPlan:
    spec: EndpointSpec
    release_name: str  # of both the new model and the new config
    archives: list[UnpackedArchive]
    uploads: UploadPlan


@contextmanager
def plan_deployment(
    aws: AwsClient,
    name: str,
    model: ModelSettings,
    endpoint: EndpointSettings,
    old_spec: EndpointSpec | None = None,
    is_template: bool = False,
) -> Iterator[DeploymentPlan]:
    """Yield the plan. Its archives stay unpacked until the context exits."""
    if not (model.archives or old_spec):
        raise UsageError(f"ARCHIVE is required, because the endpoint {name} does not exist.")
    base = old_spec or create_spec(name, endpoint.endpoint_type, endpoint.variant_name)
    spec = hosting.apply_settings(aws, base, model, endpoint)
    if len(model.archives) > 1 and not spec.is_multi_model:
        raise UsageError("Several archives need --multi-model.")
    current_image = base.container.get("Image", "")
    current_uri = None if spec.is_multi_model else base.container.get("ModelDataUrl")

    with ExitStack() as stack:
        image_hints = (model.image_version, spec.instance_type, current_image)
        unpacked = [
            stack.enter_context(archives.open_archive(aws, source, *image_hints))
            for source in model.archives or filter(None, [current_uri])
        ]
        new_archives = unpacked if model.archives else []
        target = _get_common_target(unpacked) or archives.find_image_target(
            current_image, get_hardware(base.instance_type).arch
        )
        if model.image_version and not unpacked:
            target = targets.get_target(model.image_version, target.arch)
        hosting.apply_defaults(spec, old_spec, model, target.arch)
        hosting.enforce_supported_fields(aws, spec, model)
        is_packaged = any(archive.is_packaged for archive in new_archives)
        spec.container["Image"] = _select_image(aws, spec, old_spec, model, target, is_packaged)
        archives.report_end_of_patch(aws, spec.container["Image"], target.arch)
        for archive in unpacked if spec.is_multi_model else ():
            environment.check_bfloat16(archive.root, spec.instance_type)
        root = unpacked[0].root if unpacked and not spec.is_multi_model else None
        _add_default_variables(spec, old_spec, root, has_new_archive=bool(new_archives and root))
        # The current archive may depend on the current image or on network access.
        needs_check = new_archives or model.image_version or model.network_isolation
        env, is_isolated = spec.container["Environment"], spec.model.get("EnableNetworkIsolation")
        for archive in unpacked if needs_check and not model.skip_check else ():
            archives.check_archive(aws, archive, env, spec.is_multi_model, bool(is_isolated))

        if root:
            spec.archive_tags = schema.build_archive_tags(unpacked[0])
            # Without ARCHIVE, new instances still load whatever is now at the current URI.
            is_comparable = old_spec and (new_archives or old_spec.archive_tags)
            if old_spec and is_comparable and not endpoint.allow_schema_change:
                schema.check_schema(aws, old_spec, spec, unpacked[0])

        requests_per_second = None
        if root and spec.instance_type:
            requests_per_second = environment.estimate_requests_per_second(root, spec.instance_type)
        set_scaling(spec, endpoint.scaling_limits, model, requests_per_second)
        release_name = resources.make_unique_name(name)
        uploads = plan_uploads(
            aws, spec, model, new_archives, None if is_template else release_name
        )
        _validate_requests(aws, spec, release_name, is_update=bool(old_spec))
        yield DeploymentPlan(spec, release_name, unpacked, uploads)


def _add_default_variables(
    spec: EndpointSpec, old_spec: EndpointSpec | None, root: Path | None, has_new_archive: bool
) -> None:
    """Add the kit's environment variables. Only a new archive or instance type changes them."""
    user_env = spec.container["Environment"]
    env = {environment.ENDPOINT_NAME_VARIABLE: spec.name} | environment.build_container_environment(
        user_env,
        long_calls=spec.endpoint_type == "async",
        root=root,
        instance_type=spec.instance_type,
        multi_model=spec.is_multi_model,
    )
    if old_spec and not has_new_archive and old_spec.instance_type == spec.instance_type:
        old_env = old_spec.container["Environment"]
        env = {name: env[name] for name in old_env if name in env}
        env |= {name: old_env[name] for name in old_spec.default_variables if name in env}
    spec.container["Environment"] = env | user_env
    spec.default_variables = [name for name in env if name not in user_env]


def _get_common_target(unpacked: list[UnpackedArchive]) -> targets.Target | None:
    names = {f"{archive.target.version} {archive.target.arch}" for archive in unpacked}
    if len(names) > 1:
        raise UsageError(
            f"The archives were packaged for different images ({format_names(names)}), and an "
            "endpoint runs one image. Package them with the same --image and --arch."
        )
    return unpacked[0].target if unpacked else None


def _select_image(
    aws: AwsClient,
    spec: EndpointSpec,
    old_spec: EndpointSpec | None,
    model: ModelSettings,
    target: targets.Target,
    is_packaged: bool,
) -> str:
    """Keep the current image, unless a flag, the hardware or a new archive requires another."""
    if old_spec is None or model.image_version or model.custom_image:
        return archives.resolve_image_uri(
            target, aws.region, spec.instance_type, model.custom_image
        )
    check_architecture(spec.instance_type, target.arch)
    current_image: str = old_spec.container["Image"]
    has_same_hardware = get_hardware(spec.instance_type) == get_hardware(old_spec.instance_type)
    has_same_version = archives.parse_image_version(current_image) == target.version
    if not archives.is_official_image(current_image, aws.region):
        if not has_same_hardware:
            raise UsageError(
                f"The endpoint runs the custom image {current_image}, and {spec.instance_type} "
                "needs another build. Pass --image-uri, or --image VERSION for AWS's image."
            )
        if is_packaged and not has_same_version:
            aws.report(
                f"Warning: the archive is for {target}, and the endpoint keeps the custom image "
                f"{current_image}. --image-uri or --image VERSION changes it."
            )
        return current_image
    if has_same_hardware and (has_same_version if is_packaged else "tensorflow" in current_image):
        return current_image
    required_image = archives.resolve_image_uri(target, aws.region, spec.instance_type)
    if spec.is_multi_model:
        raise UsageError(
            f"The endpoint's models run on {current_image}, and this update needs "
            f"{required_image}. Package for the endpoint's image, or use another --name."
        )
    return required_image


def _validate_requests(aws: AwsClient, spec: EndpointSpec, name: str, is_update: bool) -> None:
    endpoint_call = "UpdateEndpoint" if is_update else "CreateEndpoint"
    requests = [
        ("CreateModel", spec.build_model_request() | {"ModelName": name}),
        ("CreateEndpointConfig", spec.build_config_request(name) | {"EndpointConfigName": name}),
        (endpoint_call, spec.build_endpoint_request(name, is_update)),
    ]
    for scaling in spec.scaling:
        target_id = scaling.get_target_id(spec.name)
        requests += [
            ("PutScalingPolicy", target_id | policy) for policy in scaling.policies.values()
        ]
    for operation, request in requests:
        validate_arguments(aws, operation, request)
