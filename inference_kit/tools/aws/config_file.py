"""Reads the `--config` file: a JSON merge patch for the arguments of each API call."""

import json
from collections.abc import Sequence
from pathlib import Path

from inference_kit.errors import UsageError, format_names
from inference_kit.tools.aws.arguments import validate_arguments
from inference_kit.tools.aws.client import Arguments, AwsClient
from inference_kit.tools.files import read_text

ENDPOINT_CALLS = (
    "CreateModel",
    "CreateEndpointConfig",
    "CreateEndpoint",
    "UpdateEndpoint",
    "RegisterScalableTarget",
    "PutScalingPolicy",
)
JOB_CALLS = ("CreateModel", "CreateTransformJob")
# These fields link the resources to each other and to the archive.
_RESERVED_FIELDS = {
    *("ModelName", "EndpointConfigName", "EndpointName", "TransformJobName"),
    *("Containers", "ModelDataUrl", "ModelDataSource", "ModelPackageName", "Mode"),
    *("ServiceNamespace", "ResourceId", "ScalableDimension", "PolicyName"),
}


def read_config_file(aws: AwsClient, path: Path, calls: Sequence[str]) -> dict[str, Arguments]:
    """Return the patches for `calls`. `deploy` and `transform` can share one file."""
    try:
        config = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {error}") from None
    valid_calls = {*ENDPOINT_CALLS, *JOB_CALLS}
    invalid_calls = config.keys() - valid_calls if isinstance(config, dict) else set()
    if invalid_calls or not isinstance(config, dict):
        detail = f" It has {format_names(invalid_calls)}." if invalid_calls else ""
        raise UsageError(
            f"{path} must be an object with keys among {format_names(valid_calls)}.{detail}"
        )
    for call, patch in config.items():
        try:
            validate_arguments(aws, call, patch, is_patch=True)
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None
        if reserved := _RESERVED_FIELDS & {*patch, *(patch.get("PrimaryContainer") or {})}:
            raise UsageError(f"{path}: the kit sets {format_names(reserved)} of {call}. Remove it.")
        for key in ("PrimaryContainer", "ProductionVariants"):
            if key in patch and not patch[key]:
                raise UsageError(f"{path}: {key} of {call} cannot be empty or null.")
    return {call: patch for call, patch in config.items() if call in calls}
