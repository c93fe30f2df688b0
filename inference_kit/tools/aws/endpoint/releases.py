"""An endpoint's releases. A release is an endpoint config with its models and archives."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from inference_kit.tools.aws import resources, storage
from inference_kit.tools.aws.arguments import flatten_values
from inference_kit.tools.aws.client import Arguments, AwsClient
from inference_kit.tools.aws.endpoint import state
from inference_kit.tools.aws.endpoint.state import EndpointConfig, EndpointState

_RETAINED_COUNT = 5  # of releases, and separately of distinct archives
_MODEL_SETTINGS = ("ExecutionRoleArn", "VpcConfig", "EnableNetworkIsolation")


@dataclass(frozen=True)
class ReleaseContainer:
    model: Arguments  # the DescribeModel response
    model_tags: dict[str, str]
    definition: Arguments
    archive_uri: str
    archive_hash: str  # "" if neither the model's tags nor the S3 metadata has it


def read_containers(aws: AwsClient, config: EndpointConfig) -> Iterator[ReleaseContainer]:
    models = (state.find_model(aws, name) for name in config.model_names)
    for model in filter(None, models):
        tags = resources.read_tags(aws, model["ModelArn"])
        for definition in state.resolve_containers(aws, model):
            uri = state.get_model_data_uri(definition)
            digest = tags.get(resources.ARCHIVE_TAG) if "PrimaryContainer" in model else None
            if not digest and (headers := storage.find_readable_object(aws, uri)):
                digest = headers["Metadata"].get(storage.DIGEST_METADATA)
            yield ReleaseContainer(model, tags, definition, uri, digest or "")


def list_releases(aws: AwsClient, current: EndpointState) -> list[EndpointConfig]:
    """Return the retained releases, newest first, including a config that was taken over."""
    names = [*resources.list_managed_resources(aws, "EndpointConfig", current.name)][::-1]
    configs = [config for name in names if (config := state.read_config(aws, name))]
    other_names = [config.tags.get(resources.PREVIOUS_TAG) for config in (current.config, *configs)]
    for name in dict.fromkeys([current.config.name, *other_names]):
        if name and name not in names and (config := state.read_config(aws, name)):
            configs.append(config)
    return configs


def select_retained_releases(aws: AwsClient, previous: EndpointState, new_name: str) -> set[str]:
    """Return the newest releases, and the newest release of each of the newest archives."""
    configs = list_releases(aws, previous)
    retained = [config.name for config in configs[:_RETAINED_COUNT]]
    name_by_archives: dict[frozenset[str], str] = {}
    for config in configs if len(configs) > _RETAINED_COUNT else ():
        containers = read_containers(aws, config)
        key = frozenset(container.archive_hash or container.archive_uri for container in containers)
        name_by_archives.setdefault(key, config.name)
    retained += list(name_by_archives.values())[:_RETAINED_COUNT]
    return {new_name, previous.config.name, *retained}


def format_releases(aws: AwsClient, name: str) -> Iterator[str]:
    current = state.require_state(aws, name)
    previous_name = current.config.tags.get(resources.PREVIOUS_TAG)
    labels = {previous_name: " (previous)", current.config.name: " (current)"}
    for config in list_releases(aws, current):
        yield f"{config.name}{labels.get(config.name, '')}"
        yield f"  created   {format_time(config.creation_time)}"
        yield from (f"  size      {format_size(variant)}" for variant in config.variants.values())
        settings = {key: value for key, value in config.arguments.items() if "Variants" not in key}
        for container in read_containers(aws, config):
            yield f"  archive   {container.archive_uri}"
            yield f"  sha256    {container.archive_hash or 'unknown'}"
            yield f"  image     {container.definition.get('Image', '').rpartition('/')[2]}"
            env = container.definition.get("Environment", {})
            default_names = resources.list_default_variables(env, container.model_tags)
            user_env = {key: value for key, value in env.items() if key not in default_names}
            yield from (f"  env       {key}={value}" for key, value in flatten_values(user_env))
            model = container.model
            settings |= {key: model[key] for key in _MODEL_SETTINGS if model.get(key)}
        yield from (f"  setting   {key}={value}" for key, value in flatten_values(settings))


def format_size(variant: Arguments) -> str:
    if size := variant.get("ServerlessConfig"):
        return (
            f"serverless, {size['MemorySizeInMB']} MB, {size['MaxConcurrency']} concurrent "
            f"requests, {size.get('ProvisionedConcurrency', 0)} provisioned"
        )
    return f"{variant.get('InitialInstanceCount', 0)} x {variant.get('InstanceType', 'instance')}"


def format_time(time: datetime) -> str:
    return time.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
