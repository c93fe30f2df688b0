"""Names, tags and identifies the SageMaker resources that the kit manages."""

import hashlib
import re
import secrets
import time
from collections.abc import Iterator, Mapping

from inference_kit.errors import UsageError, format_value
from inference_kit.tools.aws.client import Arguments, AwsClient

MANAGED_TAG = "inference-kit"  # the endpoint's name
PREVIOUS_TAG = "inference-kit-previous"  # on a config: the default target of `rollback`
DEFAULTS_TAG = "inference-kit-defaults"  # on a model: hashes of the variables that the kit set
ARCHIVE_TAG = "inference-kit-archive"  # on a model: the SHA-256 of its archive
SCHEMA_TAG = "inference-kit-schema"  # on a model: a hash of its archive's schema
GUARDRAILS_TAG = "inference-kit-guardrails"  # on an endpoint, numbered: survives a rollback
STACK_TAG = "aws:cloudformation:stack-name"
NAME_SUFFIX_PATTERN = r"-\d{8}-\d{6}-[0-9a-f]{8}"
_MAX_PREFIX_LENGTH = 38  # the suffix takes the rest of SageMaker's 63 characters


def validate_name(name: str) -> None:
    if len(name) > 63 or not re.fullmatch(r"[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?", name):
        raise UsageError(
            f"Invalid SageMaker name {format_value(name)}: expected at most 63 letters, digits and "
            "hyphens, with no hyphen at either end."
        )


def make_unique_name(prefix: str) -> str:
    """Return a name for a model, config or job: `prefix`, the UTC time and a random suffix."""
    timestamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    return f"{prefix[:_MAX_PREFIX_LENGTH]}-{timestamp}-{secrets.token_hex(4)}"


def is_generated_name(name: str, prefix: str) -> bool:
    return bool(re.fullmatch(re.escape(prefix[:_MAX_PREFIX_LENGTH]) + NAME_SUFFIX_PATTERN, name))


def hash_variable(name: str, value: str) -> str:
    """Return a six-character hash of a variable, because a tag holds only 256 characters."""
    return hashlib.sha256(f"{name}={value}".encode()).hexdigest()[:6]


def list_default_variables(env: Mapping[str, str], model_tags: Mapping[str, str]) -> list[str]:
    """Return the names of the variables in `env` that the kit set."""
    default_hashes = model_tags.get(DEFAULTS_TAG, "").split()
    return [name for name, value in env.items() if hash_variable(name, value) in default_hashes]


def is_reserved_tag(key: str) -> bool:
    return key == MANAGED_TAG or key.lower().startswith(("aws:", f"{MANAGED_TAG}-"))


def build_tag_list(tags: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"Key": key, "Value": value} for key, value in tags.items()]


def list_user_tags(tags: Mapping[str, str]) -> list[dict[str, str]]:
    """Return the tags that a new release inherits: all except those of AWS and the kit."""
    return build_tag_list({key: value for key, value in tags.items() if not is_reserved_tag(key)})


def read_tags(aws: AwsClient, arn: str) -> dict[str, str]:
    tags = aws.list_items("sagemaker", "list_tags", "Tags", ResourceArn=arn)
    return {tag["Key"]: tag.get("Value", "") for tag in tags}


def add_managed_tags(
    arguments: Arguments, endpoint_name: str, extra_tags: Mapping[str, str | None] | None = None
) -> Arguments:
    """Return `arguments` with MANAGED_TAG and the non-empty `extra_tags` added."""
    tags = {MANAGED_TAG: endpoint_name, **(extra_tags or {})}
    tag_list = build_tag_list({key: value for key, value in tags.items() if value})
    return {**arguments, "Tags": [*tag_list, *arguments.get("Tags", [])]}


def is_managed_resource(tags: Mapping[str, str], endpoint_name: str) -> bool:
    """Return whether the kit, and not CloudFormation, created the resource for the endpoint."""
    return tags.get(MANAGED_TAG) == endpoint_name and STACK_TAG not in tags


def list_managed_resources(aws: AwsClient, resource_type: str, prefix: str) -> Iterator[str]:
    """Yield resource names, oldest first. `resource_type` is "Model" or "EndpointConfig"."""
    operation = {"Model": "list_models", "EndpointConfig": "list_endpoint_configs"}[resource_type]
    params = {"NameContains": prefix[:_MAX_PREFIX_LENGTH], "SortOrder": "Ascending"}
    params["SortBy"] = "CreationTime"
    for summary in list(aws.list_items("sagemaker", operation, f"{resource_type}s", **params)):
        name, arn = summary[f"{resource_type}Name"], summary[f"{resource_type}Arn"]
        # The tag alone is insufficient: the SageMaker SDK copies tags to the configs it derives.
        if is_generated_name(name, prefix) and is_managed_resource(read_tags(aws, arn), prefix):
            yield name
