"""Records AWS calls, and validates them against the service model and docs/iam/."""

import json
import re
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from botocore.client import BaseClient

POLICIES = Path(__file__).parents[3] / "docs/iam"
_PREFIXES = {"sagemaker-runtime": "sagemaker"}
# The calls whose IAM action has another name.
_ACTIONS = {
    "s3:HeadBucket": "s3:ListBucket",
    "s3:ListObjectsV2": "s3:ListBucket",
    "s3:HeadObject": "s3:GetObject",
    **{
        f"s3:{call}": "s3:PutObject"
        for call in ("CreateMultipartUpload", "UploadPart", "CompleteMultipartUpload")
    },
}


class Call(NamedTuple):
    action: str
    params: dict
    shape: Any


@contextmanager
def record_calls():
    calls, make_api_call = [], BaseClient._make_api_call

    def record_call(client, operation, params):
        model = client.meta.service_model
        action = f"{_PREFIXES.get(model.service_name, model.service_name)}:{operation}"
        shape = model.operation_model(operation).input_shape
        if not hasattr(client.meta, "is_test_client"):
            calls.append(Call(_ACTIONS.get(action, action), dict(params), shape))
        return make_api_call(client, operation, params)

    with patch.object(BaseClient, "_make_api_call", record_call):
        yield calls


def read_statements(policy):
    return json.loads((POLICIES / f"{policy}.json").read_text())["Statement"]


def is_action_granted(policy, action, resource=None):
    return any(
        action in statement["Action"]
        and (
            resource is None
            or any(fnmatchcase(resource, arn) for arn in _to_list(statement["Resource"]))
        )
        for statement in read_statements(policy)
    )


def is_call_allowed(policy, call):
    """Any bucket except the default one is treated as the policy's `my-bucket`."""
    params, resource = call.params, None
    if bucket := params.get("Bucket"):
        bucket = bucket if bucket.startswith("sagemaker-") else "my-bucket"
        resource = f"arn:aws:s3:::{bucket}" + (f"/{params['Key']}" if "Key" in params else "")
    elif group := params.get("logGroupName"):
        resource = f"arn:aws:logs:eu-west-1:123456789012:log-group:{group}:*"
    implied = ["iam:PassRole"] if "ExecutionRoleArn" in params else []
    if "Tags" in params:
        service = call.action.partition(":")[0]
        implied += [f"{service}:{'AddTags' if service == 'sagemaker' else 'TagResource'}"]
    return call.action == "sts:GetCallerIdentity" or (  # which needs no permission
        is_action_granted(policy, call.action, resource)
        and all(is_action_granted(policy, action) for action in implied)
    )


def check_against_api(call):
    """botocore validates names, types and minimums, but not enums, patterns or maximums."""
    if not call.action.startswith("s3:"):
        _check_value(call.shape, call.params, call.action)


def _check_value(shape, value, path):
    rules = shape.metadata
    if shape.type_name == "structure":
        for key, item in value.items():
            _check_value(shape.members[key], item, f"{path}.{key}")
    elif shape.type_name == "list":
        for item in value:
            _check_value(shape.member, item, path)
    elif shape.type_name == "map":
        for key, item in value.items():
            _check_value(shape.key, key, path)
            _check_value(shape.value, item, f"{path}.{key}")
    elif shape.type_name == "string":
        assert value in rules.get("enum", [value]), f"{path} cannot be {value}"
        pattern = re.sub(r"\\p\{[LN]\}", r"\\w", rules.get("pattern", "")).replace(r"\p{Z}", " ")
        if pattern and "\\p" not in pattern and "\\uD" not in pattern:
            assert re.fullmatch(pattern, value), f"{path} cannot be {value}"
    if "max" in rules:
        assert (len(value) if hasattr(value, "__len__") else value) <= rules["max"], path


def _to_list(value):
    return [value] if isinstance(value, str) else value
