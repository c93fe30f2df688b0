"""Applies the user's settings and the defaults to an endpoint's spec."""

from copy import deepcopy

from inference_kit.errors import UsageError, format_value
from inference_kit.tools.aws.arguments import merge_patch
from inference_kit.tools.aws.client import Arguments, AwsClient
from inference_kit.tools.aws.endpoint.guardrails import apply_guardrail_flags
from inference_kit.tools.aws.endpoint.spec import EndpointSpec
from inference_kit.tools.aws.endpoint.state import list_all_variants, remove_unsupported_fields
from inference_kit.tools.aws.instances import DEFAULT_INSTANCE_TYPES, get_default_ami, get_hardware
from inference_kit.tools.aws.settings import EndpointSettings, ModelSettings
from inference_kit.tools.aws.storage import S3Location

# 3072 MB is the quota of a new account.
_DEFAULT_SERVERLESS_CONFIG = {"MemorySizeInMB": 3072, "MaxConcurrency": 5}
_TEXT_CAPTURE_TYPES = {"CsvContentTypes": ["text/csv"], "JsonContentTypes": ["application/json"]}


def apply_settings(
    aws: AwsClient, base: EndpointSpec, model: ModelSettings, endpoint: EndpointSettings
) -> EndpointSpec:
    """Return `base` without its default variables, with the config file and then the flags."""
    spec, is_update = deepcopy(base), "Image" in base.container
    for name in base.default_variables:
        del spec.container["Environment"][name]
    container = model.patch_container(spec.container)
    spec.container.clear()
    spec.container.update(container)
    spec.model = model.patch_model(aws, spec.model)
    for variant in model.patches.get("CreateEndpointConfig", {}).get("ProductionVariants", []):
        variant.setdefault("VariantName", spec.variant_name)
    spec.config = model.patch_arguments("CreateEndpointConfig", spec.config)
    endpoint_call = "UpdateEndpoint" if is_update else "CreateEndpoint"
    spec.endpoint = model.patch_arguments(endpoint_call, spec.endpoint)

    requested_type = endpoint.endpoint_type or spec.endpoint_type
    if is_update and requested_type != base.endpoint_type:
        raise UsageError(
            f"The endpoint is {base.endpoint_type}, and an update cannot make it {requested_type}. "
            "Omit that setting, or deploy under another --name."
        )
    _validate_flags(spec.endpoint_type, model, endpoint)
    subnets = spec.model.get("VpcConfig", {}).get("Subnets", [])
    if subnets != base.model.get("VpcConfig", {}).get("Subnets", []) and len(set(subnets)) == 1:
        raise UsageError(
            f"--subnet has only {format_value(subnets[0])}; an endpoint in a VPC needs at least 2 "
            "subnets in different Availability Zones, even for one instance."
        )
    _set_capacity(spec, model, endpoint)
    _set_storage(spec, model, endpoint)
    if endpoint.canary_percent or endpoint.alarms:
        min_count = endpoint.scaling_limits[0] if endpoint.scaling_limits else 1
        instance_count = max(spec.variant.get("InitialInstanceCount", 1), min_count)
        spec.endpoint["DeploymentConfig"] = apply_guardrail_flags(
            spec.endpoint.get("DeploymentConfig", {}), endpoint, instance_count, aws.report
        )
    return spec


def apply_defaults(
    spec: EndpointSpec, old_spec: EndpointSpec | None, model: ModelSettings, archive_arch: str
) -> None:
    """Set the capacity and the AMI version, where no setting has."""
    variant = spec.variant
    if spec.endpoint_type == "serverless":
        variant["ServerlessConfig"] = _DEFAULT_SERVERLESS_CONFIG | variant["ServerlessConfig"]
        return
    if not spec.instance_type:
        variant["InstanceType"] = DEFAULT_INSTANCE_TYPES[archive_arch]
    variant.setdefault("InitialInstanceCount", 1)
    instance_type = str(spec.instance_type)
    has_gpu = get_hardware(instance_type).has_gpu
    if spec.is_multi_model and has_gpu:
        raise UsageError(
            "SageMaker runs multi-model endpoints on GPUs only with Triton. Select a CPU "
            "instance type, or put the models in one archive and deploy without --multi-model."
        )
    ami = variant.pop("InferenceAmiVersion", None)
    old_type = old_spec and old_spec.instance_type
    if old_type != instance_type:  # the old AMI may not support the new hardware
        was_default = old_type and ami == get_default_ami(old_type)
        ami = ami if ami and has_gpu and not was_default else get_default_ami(instance_type)
    if (ami := model.ami_version or ami) not in (None, "default"):
        variant["InferenceAmiVersion"] = ami


def enforce_supported_fields(aws: AwsClient, spec: EndpointSpec, model: ModelSettings) -> None:
    """Remove inherited fields that the new instance type lacks. Reject them in the config file."""
    patch = model.patches.get("CreateEndpointConfig", {})
    hosting = f"this {spec.endpoint_type} endpoint"
    hosting += f" on {spec.instance_type}" if spec.instance_type else ""
    for key in remove_unsupported_fields(spec.config):
        if any(fields.get(key) for fields in (patch, *list_all_variants(patch))):
            raise UsageError(f"--config sets {key}, which {hosting} does not support. Remove it.")
        aws.report(f"Removing {key}, which {hosting} does not support.")


def set_async_output(spec: EndpointSpec, prefix: S3Location) -> None:
    paths = {"S3OutputPath": str(prefix), "S3FailurePath": str(prefix / "failures")}
    spec.config = merge_patch(spec.config, {"AsyncInferenceConfig": {"OutputConfig": paths}})


def _validate_flags(endpoint_type: str, model: ModelSettings, endpoint: EndpointSettings) -> None:
    if endpoint_type != "serverless" and (endpoint.memory_mb or endpoint.max_concurrency):
        raise UsageError("--memory-mb and --max-concurrency require --serverless.")
    if endpoint_type != "async" and endpoint.async_output:
        raise UsageError("--async-output requires --async.")
    if endpoint_type == "async" and model.capture_uri:
        raise UsageError("An async endpoint has no --capture: its payloads are already in S3.")
    if endpoint_type != "serverless":
        return
    if model.instance_type or model.instance_count or model.ami_version or endpoint.scaling_limits:
        raise UsageError(
            "A serverless endpoint has no instances. Size it with --memory-mb and "
            "--max-concurrency."
        )
    unsupported = {
        "--subnet": model.subnets or model.security_groups,
        "--network-isolation": model.network_isolation,
        "--capture": model.capture_uri,
        "--canary": endpoint.canary_percent,
        "--alarm": endpoint.alarms,
    }
    if flags := [flag for flag, value in unsupported.items() if value]:
        raise UsageError(f"SageMaker has no {' or '.join(flags)} for a serverless endpoint.")


def _set_capacity(spec: EndpointSpec, model: ModelSettings, endpoint: EndpointSettings) -> None:
    if model.instance_type:
        spec.variant.pop("InstancePools", None)
        spec.variant["InstanceType"] = model.instance_type
    if model.instance_count:
        spec.variant["InitialInstanceCount"] = model.instance_count
    if endpoint.memory_mb:
        spec.variant["ServerlessConfig"]["MemorySizeInMB"] = endpoint.memory_mb
    if endpoint.max_concurrency:
        spec.variant["ServerlessConfig"]["MaxConcurrency"] = endpoint.max_concurrency


def _set_storage(spec: EndpointSpec, model: ModelSettings, endpoint: EndpointSettings) -> None:
    """Set the S3 prefixes of captured data and async responses, and the KMS key."""
    config = spec.config
    kms_key = model.kms_key or config.get("KmsKeyId")
    if model.capture_uri:
        defaults: Arguments = {
            "InitialSamplingPercentage": 100,
            "CaptureOptions": [{"CaptureMode": "Input"}, {"CaptureMode": "Output"}],
            "CaptureContentTypeHeader": _TEXT_CAPTURE_TYPES,
            **({"KmsKeyId": kms_key} if kms_key else {}),
        }
        overrides = {"EnableCapture": True, "DestinationS3Uri": model.capture_uri}
        config["DataCaptureConfig"] = defaults | config.get("DataCaptureConfig", {}) | overrides
    if model.kms_key:
        async_output = config.get("AsyncInferenceConfig", {}).get("OutputConfig")
        for section in (config, config.get("DataCaptureConfig"), async_output):
            if section is not None:
                section["KmsKeyId"] = model.kms_key
    if endpoint.async_output:
        set_async_output(spec, S3Location.parse(endpoint.async_output))
