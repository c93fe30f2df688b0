"""An endpoint's specification, from which both the API requests and the template are built."""

from copy import deepcopy
from dataclasses import asdict, dataclass, field

from inference_kit.errors import UsageError, format_names, format_value
from inference_kit.tools.aws import resources
from inference_kit.tools.aws.arguments import extract_arguments, format_differences, merge_patch
from inference_kit.tools.aws.client import Arguments, AwsClient
from inference_kit.tools.aws.endpoint import guardrails, state
from inference_kit.tools.aws.endpoint.scaling import VariantScaling
from inference_kit.tools.aws.endpoint.state import EndpointState


@dataclass
class EndpointSpec:
    """The arguments of the calls that create an endpoint, without the names that link them."""

    name: str
    model: Arguments  # of CreateModel
    config: Arguments  # of CreateEndpointConfig
    endpoint: Arguments  # of CreateEndpoint or UpdateEndpoint
    scaling: list[VariantScaling] = field(default_factory=list)
    default_variables: list[str] = field(default_factory=list)  # set by the kit, not by the user
    archive_tags: dict[str, str] = field(default_factory=dict)  # ARCHIVE_TAG and SCHEMA_TAG
    variant_name: str = "AllTraffic"  # the variant that serves the archive
    container_index: int = 0  # in an inference pipeline, the container that serves it

    @property
    def variant(self) -> Arguments:
        variants: list[Arguments] = self.config["ProductionVariants"]
        return next(variant for variant in variants if variant["VariantName"] == self.variant_name)

    @property
    def container(self) -> Arguments:
        containers = self.model.get("Containers") or [self.model["PrimaryContainer"]]
        container: Arguments = containers[self.container_index]
        return container

    @property
    def instance_type(self) -> str | None:
        """None for a serverless endpoint, and for a new one before its defaults are applied."""
        first_pool = self.variant.get("InstancePools", [{}])[0]
        instance_type: str | None = self.variant.get("InstanceType", first_pool.get("InstanceType"))
        return instance_type

    @property
    def is_multi_model(self) -> bool:
        return self.container.get("Mode") == "MultiModel"

    @property
    def endpoint_type(self) -> str:
        if "ServerlessConfig" in self.variant:
            return "serverless"
        if "AsyncInferenceConfig" in self.config:
            return "async"
        return "multi-model" if self.is_multi_model else "real-time"

    def build_model_request(self) -> Arguments:
        env = self.container["Environment"]
        hashes = (resources.hash_variable(name, env[name]) for name in self.default_variables)
        tags = {resources.DEFAULTS_TAG: " ".join(hashes), **self.archive_tags}
        return resources.add_managed_tags(self.model, self.name, tags)

    def build_config_request(self, model_name: object, previous: str | None = None) -> Arguments:
        config = deepcopy(self.config)
        for variant in config["ProductionVariants"]:
            if variant["VariantName"] == self.variant_name or "ModelName" not in variant:
                variant["ModelName"] = model_name
        return resources.add_managed_tags(config, self.name, {resources.PREVIOUS_TAG: previous})

    def build_endpoint_request(self, config_name: object, is_update: bool) -> Arguments:
        names = {"EndpointName": self.name, "EndpointConfigName": config_name}
        if is_update:  # UpdateEndpoint has no Tags parameter
            return names | {key: value for key, value in self.endpoint.items() if key != "Tags"}
        return names | resources.add_managed_tags(self.endpoint, self.name)

    def format_changes(self, old_spec: "EndpointSpec") -> list[str]:
        return list(format_differences(old_spec._group_by_resource(), self._group_by_resource()))

    def _group_by_resource(self) -> Arguments:
        scaling_by_variant = {
            f"{scaling.variant_name}/{scaling.dimension.rpartition(':')[2]}": asdict(scaling)
            for scaling in self.scaling
        }
        groups = {"Model": self.model, "EndpointConfig": self.config, "Endpoint": self.endpoint}
        return groups | {"Scaling": scaling_by_variant}


def create_spec(name: str, endpoint_type: str | None, variant_name: str | None) -> EndpointSpec:
    """Return the spec of a new endpoint, before any setting or default is applied."""
    variant_name = variant_name or "AllTraffic"
    config = {"ProductionVariants": [{"VariantName": variant_name}]}
    spec = EndpointSpec(name, {"PrimaryContainer": {}}, config, {}, variant_name=variant_name)
    if endpoint_type == "serverless":
        spec.variant["ServerlessConfig"] = {}
    elif endpoint_type == "async":
        spec.config["AsyncInferenceConfig"] = {"OutputConfig": {}}
    elif endpoint_type == "multi-model":
        spec.container["Mode"] = "MultiModel"
    return spec


def read_spec(aws: AwsClient, current: EndpointState, variant_name: str | None) -> EndpointSpec:
    """Return every setting of the endpoint that an update must preserve."""
    name, config, variants = current.name, current.config, current.config.variants
    if not config.model_names:
        raise UsageError(f"The endpoint {name} hosts inference components. Use another --name.")
    variant_name = variant_name or (next(iter(variants)) if len(variants) == 1 else None)
    if variant_name not in variants:
        raise UsageError(
            f"The endpoint {name} has the variants {format_names(variants)}. Select one with "
            "--variant."
        )
    model_name = variants[variant_name]["ModelName"]
    if not (response := state.find_model(aws, model_name)):
        raise UsageError(
            f"The model {model_name} of {name} no longer exists, so its settings cannot be read. "
            "Create a model of that name with the same role and VPC, or use another --name."
        )
    containers = state.resolve_containers(aws, response)
    if not containers or any("ModelPackageName" in container for container in containers):
        raise UsageError(
            f"The model package of {model_name} no longer exists or has no container, so the "
            f"settings of {name} cannot be read. Use another --name."
        )
    response.pop("ModelName", None)
    if len(containers) > 1:
        response = merge_patch(response, {"PrimaryContainer": None, "Containers": containers})
    else:
        response = merge_patch(response, {"Containers": None, "InferenceExecutionConfig": None})
        response["PrimaryContainer"] = containers[0]
    tags = resources.read_tags(aws, response["ModelArn"])
    is_serverless = "ServerlessConfig" in variants[variant_name]
    update = {} if is_serverless else {"DeploymentConfig": guardrails.read_guardrails(current)}
    endpoint = extract_arguments(aws, "UpdateEndpoint", update)
    spec = EndpointSpec(
        name,
        extract_arguments(aws, "CreateModel", response) | {"Tags": resources.list_user_tags(tags)},
        deepcopy(config.arguments) | {"Tags": resources.list_user_tags(config.tags)},
        endpoint | {"Tags": resources.list_user_tags(current.tags)},
        deepcopy(current.scaling),
        archive_tags={
            key: tags[key] for key in (resources.ARCHIVE_TAG, resources.SCHEMA_TAG) if key in tags
        },
        variant_name=variant_name,
        container_index=_find_tensorflow_container(containers, model_name),
    )
    env = spec.container.setdefault("Environment", {})
    spec.default_variables = resources.list_default_variables(env, tags)
    return spec


def _find_tensorflow_container(containers: list[Arguments], model_name: str) -> int:
    images = [container.get("Image", "") for container in containers]
    indices = [index for index, image in enumerate(images) if "tensorflow" in image]
    if len(containers) > 1 and len(indices) != 1:
        raise UsageError(
            f"The model {format_value(model_name)} has {len(containers)} containers, of which "
            f"{len(indices)} run TensorFlow; expected 1. Update it with the tool that created it: "
            "`inference_kit.tools.container_definition` returns the archive's container."
        )
    return indices[0] if indices else 0
