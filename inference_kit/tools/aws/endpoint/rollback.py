"""Returns an endpoint to an earlier release."""

from inference_kit.errors import UsageError, format_names, format_value
from inference_kit.tools.aws import resources, storage
from inference_kit.tools.aws.arguments import format_differences
from inference_kit.tools.aws.client import AwsClient
from inference_kit.tools.aws.endpoint import guardrails, releases, state
from inference_kit.tools.aws.endpoint.scaling import VariantScaling, apply_scaling
from inference_kit.tools.aws.endpoint.scaling_policies import rescale_default_policy
from inference_kit.tools.aws.endpoint.state import ROLLBACK_FAILED, EndpointConfig, EndpointState
from inference_kit.tools.aws.endpoint.switching import restore_config


def roll_back_endpoint(aws: AwsClient, name: str, release_name: str | None = None) -> str:
    """Restore `release_name`, by default the previous release, and return its name."""
    current = state.require_state(aws, name)
    current.check_updatable()
    config = _select_release(aws, current, release_name)
    _check_restorable(aws, config)
    _preserve_capacity(config, current.config)
    if aws.dry_run:
        changes = format_differences(current.config.arguments, config.arguments)
        aws.report("\n  ".join([f"Changes to {name}:", *changes]))

    def restore_scaling() -> None:
        state.wait_for_stable_status(aws, name)
        if latest := state.read_state(aws, name):
            apply_scaling(aws, name, latest.scaling, _transfer_scaling(current, latest.config))

    hint = f"Check the endpoint and its auto scaling with `inference-kit status {name}`."
    with aws.undo_on_failure(restore_scaling, hint, "Restoring its auto scaling"):
        restore_config(aws, current, config, _transfer_scaling(current, config))
    guardrails.save_guardrails(aws, current, guardrails.read_guardrails(current))
    return config.name


def _select_release(aws: AwsClient, current: EndpointState, name: str | None) -> EndpointConfig:
    # After a failed update, EndpointConfigName is still the config from before the update.
    if current.status == ROLLBACK_FAILED and name in (None, current.config.name):
        return current.config
    if name == current.config.name:
        raise UsageError(f"{current.name} already runs {name}.")
    configs = {config.name: config for config in releases.list_releases(aws, current)}
    if config := configs.get(name or current.config.tags.get(resources.PREVIOUS_TAG, "")):
        return config
    description = f"release {format_value(name)}" if name else "earlier release"
    raise UsageError(
        f"{current.name} has no {description}. Its other releases, for --to, are: "
        f"{format_names(configs.keys() - {current.config.name})}."
    )


def _check_restorable(aws: AwsClient, config: EndpointConfig) -> None:
    for model_name in config.model_names:
        if not state.find_model(aws, model_name):
            raise UsageError(f"The model {model_name} was deleted. Deploy its archive again.")
    for container in releases.read_containers(aws, config):
        headers = storage.find_readable_object(aws, container.archive_uri)
        if not headers or storage.DIGEST_METADATA in headers["Metadata"]:  # uploads never change
            continue
        if headers["LastModified"] > container.model["CreationTime"]:
            raise UsageError(
                f"{container.archive_uri} was overwritten after {config.name} was deployed, so "
                "that release cannot be restored. Deploy its archive again."
            )


def _preserve_capacity(config: EndpointConfig, current_config: EndpointConfig) -> None:
    """Increase the capacity in `config` to the current one, because traffic may have grown."""
    for name, variant in config.variants.items():
        current_variant = current_config.variants.get(name, {})
        if count := variant.get("InitialInstanceCount"):
            current_count = current_variant.get("InitialInstanceCount", 0)
            variant["InitialInstanceCount"] = max(count, current_count)
        serverless = variant.get("ServerlessConfig", {})
        for key, value in current_variant.get("ServerlessConfig", {}).items():
            if serverless and key != "MemorySizeInMB":
                serverless[key] = max(serverless.get(key, 0), value)
        if len(config.variants) > 1 and "InitialVariantWeight" in current_variant:
            variant["InitialVariantWeight"] = current_variant["InitialVariantWeight"]


def _transfer_scaling(current: EndpointState, config: EndpointConfig) -> list[VariantScaling]:
    """Return the endpoint's auto scaling, adapted to the variants of `config`."""
    return [
        rescale_default_policy(
            current.name,
            scaling,
            current.config.variants[scaling.variant_name].get("InstanceType"),
            config.variants[scaling.variant_name].get("InstanceType"),
        )
        for scaling in current.scaling
        if scaling.variant_name in config.variants
    ]
