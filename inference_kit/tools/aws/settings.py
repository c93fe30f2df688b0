"""The user's settings. An omitted setting keeps its current value, or gets its default."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from inference_kit.errors import UsageError, format_value
from inference_kit.tools.aws import resources
from inference_kit.tools.aws.arguments import merge_patch
from inference_kit.tools.aws.client import Arguments, AwsClient
from inference_kit.tools.aws.instances import get_hardware
from inference_kit.tools.aws.storage import S3Location


@dataclass(frozen=True)
class ModelSettings:
    """The settings that endpoints and batch jobs share."""

    archives: Sequence[str]  # paths or S3 URIs
    role: str | None = None
    bucket: str | None = None
    image_version: str | None = None
    image_uri: str | None = None
    env: Mapping[str, str | None] = field(default_factory=dict)  # None removes a variable
    skip_check: bool = False
    instance_type: str | None = None
    instance_count: int | None = None
    ami_version: str | None = None
    subnets: Sequence[str] = ()
    security_groups: Sequence[str] = ()
    network_isolation: bool | None = None
    kms_key: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    capture_uri: str | None = None
    patches: Mapping[str, Arguments] = field(default_factory=dict)  # by API call, from --config

    def __post_init__(self) -> None:
        get_hardware(self.instance_type)
        if self.capture_uri:
            S3Location.parse(self.capture_uri)
        for key, value in self.tags.items():
            if resources.is_reserved_tag(key):
                raise UsageError(f"The tag key {format_value(key)} is reserved. Use another key.")
            if not re.fullmatch(r"[\w .:/=+@-]+", key + value):
                raise UsageError(
                    f"Invalid tag {format_value(f'{key}={value}')}: expected only letters, "
                    "digits, spaces and _ . : / = + - @."
                )

    @property
    def custom_image(self) -> str | None:
        return self.image_uri or self._container_patch.get("Image")

    def patch_arguments(self, call: str, arguments: Arguments) -> Arguments:
        """Merge the config file's patch for `call`, then `--tag`, into `arguments`."""
        patch = dict(self.patches.get(call, {}))
        patch.pop("PrimaryContainer", None)  # `patch_container` applies it
        tags = resources.build_tag_list(self.tags)
        return merge_patch(merge_patch(arguments, patch), {"Tags": tags})

    def patch_container(self, container: Arguments) -> Arguments:
        return merge_patch(merge_patch(container, self._container_patch), {"Environment": self.env})

    def patch_model(self, aws: AwsClient, model: Arguments) -> Arguments:
        model = self.patch_arguments("CreateModel", model)
        if self.role:
            model["ExecutionRoleArn"] = aws.resolve_role_arn(self.role)
        if self.network_isolation is not None:
            model["EnableNetworkIsolation"] = self.network_isolation
        for key, ids in (("Subnets", self.subnets), ("SecurityGroupIds", self.security_groups)):
            if ids:
                model = merge_patch(model, {"VpcConfig": {key: list(ids)}})
        if "ExecutionRoleArn" not in model:
            raise UsageError("Pass --role: the name or ARN of the model's IAM execution role.")
        if "VpcConfig" in model and len(model["VpcConfig"]) < 2:
            raise UsageError("A VPC needs both --subnet and --security-group.")
        return model

    @property
    def _container_patch(self) -> Arguments:
        return dict(self.patches.get("CreateModel", {}).get("PrimaryContainer", {}))


@dataclass(frozen=True)
class EndpointSettings:
    endpoint_type: str | None = None  # serverless, async or multi-model; the default is real-time
    variant_name: str | None = None
    memory_mb: int | None = None
    max_concurrency: int | None = None
    async_output: str | None = None
    scaling_limits: tuple[int, int] | None = None  # (0, 0) disables auto scaling
    canary_percent: int | None = None
    alarms: Sequence[str] = ()
    sample_path: Path | None = None
    skip_sample: bool = False
    take_over: bool = False
    allow_schema_change: bool = False

    def __post_init__(self) -> None:
        if self.async_output:
            S3Location.parse(self.async_output)
        if self.variant_name:
            resources.validate_name(self.variant_name)
