"""Extracts, merges, compares and validates the arguments of AWS API calls."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from botocore.validate import ParamValidator

from inference_kit.errors import UsageError, format_value
from inference_kit.tools.aws.client import Arguments, AwsClient

AUTO_SCALING = "application-autoscaling"
_SERVICE_BY_OPERATION = {
    "RegisterScalableTarget": AUTO_SCALING,
    "PutScalingPolicy": AUTO_SCALING,
    "PutScheduledAction": AUTO_SCALING,
    "PutMetricAlarm": "cloudwatch",
}
# Lists whose items have a key field, and are merged by that key.
_KEY_FIELD_BY_LIST = {"Tags": "Key", "ProductionVariants": "VariantName"}


def extract_arguments(aws: AwsClient, operation: str, response: Mapping[str, Any]) -> Arguments:
    """Return the fields of a Describe `response` that the input shape of `operation` has."""
    return dict(_filter_by_shape(_get_input_shape(aws, operation), response))


def merge_patch(base: Mapping[str, Any], patch: Mapping[str, Any]) -> Arguments:
    """Apply a JSON merge patch: objects merge, None deletes, and other values replace."""
    result = dict(base)
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, Mapping):
            result[key] = merge_patch(base.get(key, {}), value)
        elif key in _KEY_FIELD_BY_LIST and isinstance(value, list):
            items = merge_patch(_index_by_key(key, base.get(key, [])), _index_by_key(key, value))
            result[key] = [item for item in items.values() if key != "Tags" or "Value" in item]
        else:
            result[key] = value
    return result


def format_differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    """Yield a line for each value that is added (+), removed (-) or changed (~)."""
    old_values, new_values = dict(flatten_values(before)), dict(flatten_values(after))
    for path in old_values | new_values:
        if path not in old_values:
            yield f"+ {path}: {new_values[path]}"
        elif path not in new_values:
            yield f"- {path}: {old_values[path]}"
        elif old_values[path] != new_values[path]:
            yield f"~ {path}: {old_values[path]} -> {new_values[path]}"


def flatten_values(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted path and the JSON text of each leaf value."""
    for key, value in values.items():
        if key == "Tags" and isinstance(value, list):
            value = {tag["Key"]: tag["Value"] for tag in value}
        elif key == "ProductionVariants" and isinstance(value, list):
            value = _index_by_key(key, value)
        elif key == "Containers" and isinstance(value, list):
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            yield from flatten_values(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", json.dumps(value, default=str)


def validate_arguments(
    aws: AwsClient, operation: str, arguments: Any, is_patch: bool = False
) -> None:
    """Raise if `arguments` violate botocore's service model of `operation`."""
    shape = _get_input_shape(aws, operation)
    arguments = _drop_none_values(arguments) if is_patch else arguments
    for line in ParamValidator().validate(arguments, shape).generate_report().splitlines():
        if not (is_patch and line.startswith("Missing required")):
            raise UsageError(f"{operation} would fail. {line}")
    # botocore does not validate maximums, enums or patterns.
    for path, member_shape, value in _walk_members(shape, arguments, ""):
        if violation := _find_maximum_violation(member_shape, value):
            raise UsageError(f"{operation} would fail. {format_value(path)} is {violation}.")
        if not (is_patch or _matches_shape(member_shape, value)):  # the API may be newer than boto3
            aws.report(
                f"Warning: by boto3's service model, {path} cannot be {format_value(value)}."
            )


def _get_input_shape(aws: AwsClient, operation: str) -> Any:
    client = aws.get_service_client(_SERVICE_BY_OPERATION.get(operation, "sagemaker"))
    return client.meta.service_model.operation_model(operation).input_shape


def _filter_by_shape(shape: Any, value: Any) -> Any:
    if shape.type_name == "list":
        return [_filter_by_shape(shape.member, item) for item in value]
    if shape.type_name != "structure":
        return value
    members = {
        key: _filter_by_shape(shape.members[key], member)
        for key, member in value.items()
        if key in shape.members
    }
    return {key: item for key, item in members.items() if not _is_unset(shape.members[key], item)}


def _is_unset(shape: Any, value: Any) -> bool:
    """Describe returns an unset field as empty, or as a 0 that is below Create's minimum."""
    return value in ({}, [], "") or (value == 0 and shape.metadata.get("min", 0) > 0)


def _walk_members(shape: Any, value: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    """Yield the path, shape and value of `value` and of each nested member."""
    yield path[1:], shape, value
    if shape.type_name == "list":
        for item in value:
            yield from _walk_members(shape.member, item, path)
    elif shape.type_name in ("structure", "map"):
        for key, item in value.items():
            member_shape = shape.value if shape.type_name == "map" else shape.members[key]
            yield from _walk_members(member_shape, item, f"{path}.{key}")


def _find_maximum_violation(shape: Any, value: Any) -> str | None:
    size = len(value.encode(errors="surrogatepass")) if isinstance(value, str) else value
    size = len(size) if isinstance(size, list | Mapping) else size
    if "max" not in shape.metadata or size <= shape.metadata["max"]:
        return None
    unit = {"string": " bytes", "list": " items", "map": " entries"}.get(shape.type_name, "")
    return f"{size:,}{unit}, and the limit is {shape.metadata['max']:,}"


def _matches_shape(shape: Any, value: Any) -> bool:
    pattern = shape.metadata.get("pattern", "")
    # The patterns use Java's syntax, in which \p and \u differ from Python's.
    if pattern and not re.search(r"\\[pu]", pattern) and not re.fullmatch(pattern, value):
        return False
    return value in shape.metadata.get("enum", [value])


def _drop_none_values(value: Any) -> Any:
    if isinstance(value, list):
        return [_drop_none_values(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _drop_none_values(item) for key, item in value.items() if item is not None}
    return value


def _index_by_key(list_name: str, items: list[Arguments]) -> dict[str, Arguments]:
    return {item.get(_KEY_FIELD_BY_LIST[list_name], ""): item for item in items}
