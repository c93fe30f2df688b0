"""Switches an endpoint and its auto scaling to another endpoint config."""

import time
from collections.abc import Sequence

from inference_kit.errors import UsageError
from inference_kit.tools.aws import logs, resources
from inference_kit.tools.aws.client import Arguments, AwsClient
from inference_kit.tools.aws.endpoint import state
from inference_kit.tools.aws.endpoint.scaling import VariantScaling, apply_scaling
from inference_kit.tools.aws.endpoint.state import ROLLBACK_FAILED, EndpointConfig, EndpointState

_MAX_STALE_READS = 3  # DescribeEndpoint may return the old state just after a change
_STATE_FIELDS = ("EndpointStatus", "EndpointConfigName", "LastModifiedTime", "FailureReason")


def switch_config(
    aws: AwsClient,
    current: EndpointState | None,
    request: Arguments,
    config: Arguments,
    desired_scaling: Sequence[VariantScaling],
) -> None:
    """Call CreateEndpoint or UpdateEndpoint with `request`, and wait for the result."""
    name, retained_scaling = request["EndpointName"], []
    if current:
        # SageMaker cannot remove a variant that has auto scaling, or change its instance type.
        unchanged_variants = {
            variant["VariantName"]
            for variant in config["ProductionVariants"]
            if (old_variant := current.config.variants.get(variant["VariantName"]))
            and old_variant.get("InstanceType") == variant.get("InstanceType")
        }
        retained_scaling = [
            scaling for scaling in current.scaling if scaling.variant_name in unchanged_variants
        ]
        apply_scaling(aws, name, current.scaling, retained_scaling)
    start_ms = int(time.time() * 1000)
    aws.apply_change("sagemaker", "update_endpoint" if current else "create_endpoint", **request)
    if not aws.dry_run:
        _wait_for_config(aws, name, request["EndpointConfigName"], current, start_ms)
    apply_scaling(aws, name, retained_scaling, desired_scaling)


def restore_config(
    aws: AwsClient,
    current: EndpointState,
    config: EndpointConfig,
    desired_scaling: Sequence[VariantScaling],
) -> None:
    """Switch to an earlier config without guardrails, because an active alarm would abort that.

    Configs are immutable, so create a copy if `config` differs from the stored one.
    """
    name, stored = config.name, state.read_config(aws, config.name)
    if stored is None or stored.arguments != config.arguments:
        name = resources.make_unique_name(current.name)
        copy = resources.add_managed_tags(
            config.arguments | {"Tags": resources.list_user_tags(config.tags)},
            current.name,
            {resources.PREVIOUS_TAG: config.tags.get(resources.PREVIOUS_TAG)},
        )
        aws.apply_change("sagemaker", "create_endpoint_config", EndpointConfigName=name, **copy)
    request = {"EndpointName": current.name, "EndpointConfigName": name}
    switch_config(aws, current, request, config.arguments, desired_scaling)


def _wait_for_config(
    aws: AwsClient, name: str, config_name: str, original: EndpointState | None, start_ms: int
) -> None:
    for _ in range(_MAX_STALE_READS):
        endpoint = state.wait_for_stable_status(aws, name) or {}
        status = endpoint.get("EndpointStatus")
        # A failed update also ends as InService, but with the old config.
        if (status, endpoint.get("EndpointConfigName")) == ("InService", config_name):
            return
        is_stale = original and all(
            endpoint.get(key) == original.description.get(key) for key in _STATE_FIELDS
        )
        if endpoint and not is_stale:
            break
        aws.sleep_intervals()
    logs.report_log_tail(aws, logs.get_endpoint_log(name), start_ms)
    reason = endpoint.get("FailureReason", "SageMaker returned no FailureReason.")
    if status == ROLLBACK_FAILED:
        reason += " It is still in service, on a mix of old and new instances."
    raise UsageError(f"{'Updating' if original else 'Creating'} {name} failed: {reason}")
