"""Reads an endpoint's current state, and waits for status transitions."""

from dataclasses import dataclass
from datetime import datetime

from inference_kit.errors import UsageError
from inference_kit.tools.aws import resources
from inference_kit.tools.aws.arguments import extract_arguments
from inference_kit.tools.aws.client import Arguments, AwsClient
from inference_kit.tools.aws.endpoint.scaling import VariantScaling, read_scaling
from inference_kit.tools.aws.instances import has_instance_storage

TRANSITIONAL_STATUSES = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting")
ROLLBACK_FAILED = "UpdateRollbackFailed"  # in service, on a mix of old and new instances
_SERVERLESS_VARIANT_FIELDS = {
    "VariantName",
    "ModelName",
    "ServerlessConfig",
    "InitialVariantWeight",
}
_SERVERLESS_CONFIG_FIELDS = {"ProductionVariants", "KmsKeyId", "Tags", "TracingConfig"}


@dataclass(frozen=True)
class EndpointConfig:
    name: str
    arguments: Arguments  # of CreateEndpointConfig, without the name and tags
    tags: dict[str, str]
    creation_time: datetime

    @property
    def variants(self) -> dict[str, Arguments]:
        return {variant["VariantName"]: variant for variant in self.arguments["ProductionVariants"]}

    @property
    def model_names(self) -> list[str]:
        variants = list_all_variants(self.arguments)
        return [variant["ModelName"] for variant in variants if "ModelName" in variant]


@dataclass(frozen=True)
class EndpointState:
    name: str
    description: Arguments  # the DescribeEndpoint response
    tags: dict[str, str]
    config: EndpointConfig  # with the current capacity, which may differ from the stored one
    scaling: list[VariantScaling]

    @property
    def status(self) -> str:
        return str(self.description["EndpointStatus"])

    def check_updatable(self) -> None:
        if self.status not in ("InService", ROLLBACK_FAILED):
            hint = "Delete it first" if self.status == "Failed" else "Wait until it is InService"
            raise UsageError(
                f"The endpoint {self.name} is {self.status} and cannot be updated. {hint}."
            )


def find_endpoint(aws: AwsClient, name: str) -> Arguments | None:
    return aws.find_resource("sagemaker", "describe_endpoint", EndpointName=name)


def find_model(aws: AwsClient, name: str) -> Arguments | None:
    return aws.find_resource("sagemaker", "describe_model", ModelName=name)


def get_config_name(endpoint: Arguments) -> str:
    pending = endpoint.get("PendingDeploymentSummary", {})
    return str(endpoint.get("EndpointConfigName") or pending.get("EndpointConfigName", ""))


def is_managed_endpoint(name: str, tags: dict[str, str], config_tags: dict[str, str]) -> bool:
    """After --take-over, only the config has MANAGED_TAG."""
    is_taken_over = resources.is_managed_resource(config_tags, name)
    return resources.is_managed_resource(tags, name) or is_taken_over


def make_not_found_error(aws: AwsClient, name: str) -> UsageError:
    return UsageError(f"There is no endpoint {name} in {aws.region}. Check --region.")


def wait_for_stable_status(aws: AwsClient, name: str) -> Arguments | None:
    """Poll DescribeEndpoint until EndpointStatus is not in TRANSITIONAL_STATUSES.

    Return the last response, or None if the endpoint does not exist.
    """
    last_status = None
    while endpoint := find_endpoint(aws, name):
        if (status := endpoint["EndpointStatus"]) not in TRANSITIONAL_STATUSES:
            break
        if status != last_status:
            aws.report(f"Waiting for {name}, which is {status}")
        last_status = status
        aws.sleep_intervals()
    return endpoint


def require_state(aws: AwsClient, name: str) -> EndpointState:
    """Like `read_state`, but raise if the endpoint does not exist."""
    resources.validate_name(name)
    if (state := read_state(aws, name)) is None:
        raise make_not_found_error(aws, name)
    return state


def read_state(aws: AwsClient, name: str) -> EndpointState | None:
    if (endpoint := find_endpoint(aws, name)) is None:
        return None
    config_name = get_config_name(endpoint)
    if not (config := config_name and read_config(aws, config_name)):
        raise UsageError(
            f"The endpoint {name} is {endpoint['EndpointStatus']}, and its config ({config_name}) "
            "no longer exists, so its settings cannot be read. Deploy under another --name."
        )
    _apply_current_capacity(config, endpoint)
    if (capture := endpoint.get("DataCaptureConfig", {})).get("DestinationS3Uri"):
        _apply_current_capture(config, capture)
    tags = resources.read_tags(aws, endpoint["EndpointArn"])
    return EndpointState(name, endpoint, tags, config, read_scaling(aws, name, [*config.variants]))


def read_config(aws: AwsClient, name: str) -> EndpointConfig | None:
    response = aws.find_resource("sagemaker", "describe_endpoint_config", EndpointConfigName=name)
    if response is None:
        return None
    arguments = extract_arguments(aws, "CreateEndpointConfig", response)
    for key in ("EndpointConfigName", "Tags"):
        arguments.pop(key, None)
    remove_unsupported_fields(arguments)
    tags = resources.read_tags(aws, response["EndpointConfigArn"])
    return EndpointConfig(name, arguments, tags, response["CreationTime"])


def remove_unsupported_fields(config: Arguments) -> list[str]:
    """Remove the fields that CreateEndpointConfig rejects for this endpoint and instance type.

    DescribeEndpointConfig returns defaults for some of them. Return the removed names.
    """
    unsupported = []  # (the dict that has the field, the field)
    for variant in list_all_variants(config):
        if "ServerlessConfig" in variant:
            unsupported += [(variant, key) for key in variant.keys() - _SERVERLESS_VARIANT_FIELDS]
            unsupported += [(config, key) for key in config.keys() - _SERVERLESS_CONFIG_FIELDS]
        types = (pool.get("InstanceType") for pool in variant.get("InstancePools", [variant]))
        if any(map(has_instance_storage, filter(None, types))):
            unsupported.append((variant, "VolumeSizeInGB"))
    if "AsyncInferenceConfig" in config:
        unsupported.append((config, "CrossRegionTrafficConfig"))
    if not config.get("EnableNetworkIsolation"):  # for inference components; models have their own
        unsupported.append((config, "EnableNetworkIsolation"))
    return sorted(key for fields, key in unsupported if fields.pop(key, None))


def list_all_variants(config: Arguments) -> list[Arguments]:
    return [*config.get("ProductionVariants", []), *config.get("ShadowProductionVariants", [])]


def resolve_containers(aws: AwsClient, model: Arguments) -> list[Arguments]:
    """Return the containers of a DescribeModel response, with model packages expanded.

    A container whose model package no longer exists keeps its ModelPackageName.
    """
    containers = []
    for container in model.get("Containers") or [model.get("PrimaryContainer", {})]:
        overrides = dict(container)
        params = {"ModelPackageName": overrides.pop("ModelPackageName", None)}
        if params["ModelPackageName"] and (
            package := aws.find_resource("sagemaker", "describe_model_package", **params)
        ):
            for registered in package.get("InferenceSpecification", {}).get("Containers", []):
                env = registered.get("Environment", {}) | overrides.get("Environment", {})
                containers.append({**registered, **overrides, "Environment": env})
        else:
            containers.append(container)
    for container in containers:
        if container.get("ModelDataUrl"):  # Describe can return the same object in both fields
            container.pop("ModelDataSource", None)
        if container.get("Mode") != "MultiModel":
            container.pop("MultiModelConfig", None)
    return containers


def get_model_data_uri(container: Arguments) -> str:
    """Return the S3 URI of the container's archive or prefix, or "" if it has none."""
    source = container.get("ModelDataSource", {}).get("S3DataSource", {})
    return str(container.get("ModelDataUrl") or source.get("S3Uri", ""))


def _apply_current_capture(config: EndpointConfig, capture: Arguments) -> None:
    """An update with RetainAllVariantProperties retains data capture that its config lacks."""
    modes = [{"CaptureMode": "Input"}, {"CaptureMode": "Output"}]
    stored = config.arguments.setdefault("DataCaptureConfig", {"CaptureOptions": modes})
    for key, default in {"EnableCapture": True, "DestinationS3Uri": "", "KmsKeyId": ""}.items():
        if key in capture and capture[key] != stored.get(key, default):
            stored[key] = capture[key]
    if "CurrentSamplingPercentage" in capture:
        stored["InitialSamplingPercentage"] = capture["CurrentSamplingPercentage"]


def _apply_current_capacity(config: EndpointConfig, endpoint: Arguments) -> None:
    """Auto scaling and UpdateEndpointWeightsAndCapacities change the endpoint, not its config."""
    variants = {variant["VariantName"]: variant for variant in list_all_variants(config.arguments)}
    for summary in list_all_variants(endpoint):
        variant = variants.get(summary["VariantName"], {})
        if "ServerlessConfig" in variant:
            size = summary.get("DesiredServerlessConfig") or summary.get("CurrentServerlessConfig")
            # Describe returns ProvisionedConcurrency 0, where Create requires an absent key.
            size = {key: value for key, value in (size or {}).items() if value}
            variant["ServerlessConfig"] = size or variant["ServerlessConfig"]
        elif (instance_count := summary.get("DesiredInstanceCount")) is not None:
            variant["InitialInstanceCount"] = max(instance_count, 1)
        weight = variant.get("InitialVariantWeight", 1.0)
        if summary.get("DesiredWeight", weight) != weight:
            variant["InitialVariantWeight"] = summary["DesiredWeight"]
