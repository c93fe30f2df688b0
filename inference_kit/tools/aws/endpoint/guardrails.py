"""Deployment guardrails: the canary and alarms that SageMaker applies to an update."""

import base64
import json
import zlib
from collections.abc import Callable
from copy import deepcopy
from textwrap import wrap

from inference_kit.tools.aws import resources
from inference_kit.tools.aws.client import Arguments, AwsClient
from inference_kit.tools.aws.endpoint.state import EndpointState
from inference_kit.tools.aws.settings import EndpointSettings

_BAKING_SECONDS = 600  # how long SageMaker monitors the alarms after each traffic shift
_MAX_TAG_LENGTH = 256


def read_guardrails(current: EndpointState) -> Arguments:
    """Return the DeploymentConfig of the last update, else the one saved in the tags."""
    config: Arguments = current.description.get("LastDeploymentConfig", {})
    if not config and (encoded := "".join(current.tags[key] for key in _list_tag_keys(current))):
        config = json.loads(zlib.decompress(base64.b64decode(encoded)))
    return config


def save_guardrails(aws: AwsClient, current: EndpointState, config: Arguments) -> None:
    """Save a DeploymentConfig in the endpoint's tags, because SageMaker keeps only the last one.

    An empty `config` deletes those tags.
    """
    encoded = base64.b64encode(zlib.compress(json.dumps(config).encode())).decode()
    chunks = wrap(encoded, _MAX_TAG_LENGTH) if config else []
    tags = {f"{resources.GUARDRAILS_TAG}-{index:02}": chunk for index, chunk in enumerate(chunks)}
    params = {"ResourceArn": current.description["EndpointArn"]}
    if stale_keys := [key for key in _list_tag_keys(current) if key not in tags]:
        aws.apply_change("sagemaker", "delete_tags", **params, TagKeys=stale_keys)
    if tags:
        aws.apply_change("sagemaker", "add_tags", **params, Tags=resources.build_tag_list(tags))


def apply_guardrail_flags(
    config: Arguments, settings: EndpointSettings, instance_count: int, warn: Callable[[str], None]
) -> Arguments:
    """Return the DeploymentConfig `config` with `--canary` and `--alarm` applied."""
    config = deepcopy(config)
    if settings.alarms:
        alarms = [{"AlarmName": alarm} for alarm in settings.alarms]
        config["AutoRollbackConfiguration"] = {"Alarms": alarms}
    if settings.canary_percent:
        config.pop("RollingUpdatePolicy", None)
    elif "RollingUpdatePolicy" in config:
        return config
    policy = config.setdefault("BlueGreenUpdatePolicy", {})
    routing = policy.setdefault("TrafficRoutingConfiguration", {"Type": "ALL_AT_ONCE"})
    # An alarm cannot trigger a rollback if WaitIntervalInSeconds is 0.
    routing["WaitIntervalInSeconds"] = routing.get("WaitIntervalInSeconds") or _BAKING_SECONDS
    if settings.canary_percent:
        routing.pop("LinearStepSize", None)
        routing["Type"] = "CANARY"
        routing["CanarySize"] = {"Type": "CAPACITY_PERCENT", "Value": settings.canary_percent}
        if "AutoRollbackConfiguration" not in config:
            warn("Warning: without --alarm, a failing canary is not rolled back.")
        if instance_count < 2:
            warn("Warning: a canary is at most 50% of capacity, so it needs at least 2 instances.")
    return config


def _list_tag_keys(current: EndpointState) -> list[str]:
    return sorted(key for key in current.tags if key.startswith(resources.GUARDRAILS_TAG))
