"""An archive's container definition, for deployment tools other than `deploy`."""

import os
import shutil
import warnings
from collections.abc import Mapping
from typing import Any

from inference_kit.errors import UsageError, format_names, format_value
from inference_kit.tools.aws import archives
from inference_kit.tools.aws.client import AwsClient
from inference_kit.tools.aws.instances import DEFAULT_INSTANCE_TYPES
from inference_kit.tools.aws.storage import S3Location
from inference_kit.tools.environment import build_container_environment

_HOSTING_TYPES = ("real-time", "serverless", "async", "multi-model", "batch")


def container_definition(
    archive: str | os.PathLike[str],
    model_data: str | None = None,
    *,
    instance_type: str | None = None,
    region: str | None = None,
    kind: str = "real-time",
    env: Mapping[str, str] | None = None,
    image: str | None = None,
    source_dir: str | os.PathLike[str] | None = None,
    check: bool = True,
) -> dict[str, Any]:
    """Return the `Image`, `Environment` and `ModelDataUrl` that `deploy` would use.

    `archive` is a path or an S3 URI. For a path, AWS is not called, and `model_data` is the S3 URI
    that you upload it to. `kind` is real-time, serverless, async, multi-model or batch. `image` is
    a version such as "2.19". If `check` is true, raise for an archive that would not start.
    `source_dir` is the directory that the SageMaker SDK will repack as the archive's code/.
    """
    if kind not in _HOSTING_TYPES:
        raise UsageError(
            f"kind is {format_value(kind)}; expected one of {format_names(_HOSTING_TYPES)}."
        )
    if kind == "serverless" and instance_type:
        raise UsageError("A serverless endpoint has no instance_type.")
    messages: list[str] = []
    aws, is_multi_model = AwsClient(messages.append, region), kind == "multi-model"
    with archives.open_archive(aws, os.fspath(archive), image, instance_type) as unpacked:
        if source_dir:
            shutil.rmtree(unpacked.root / "code", ignore_errors=True)
            shutil.copytree(source_dir, unpacked.root / "code")
        if kind != "serverless":
            instance_type = instance_type or DEFAULT_INSTANCE_TYPES[unpacked.target.arch]
        definition: dict[str, Any] = {
            "Image": archives.resolve_image_uri(unpacked.target, aws.region, instance_type),
            "Environment": build_container_environment(
                env or {},
                long_calls=kind in ("async", "batch"),
                root=unpacked.root,
                instance_type=instance_type,
                multi_model=is_multi_model,
            ),
        }
        archives.report_end_of_patch(aws, definition["Image"], unpacked.target.arch)
        try:
            if check:
                archives.check_archive(aws, unpacked, definition["Environment"], is_multi_model)
        except UsageError as error:
            raise UsageError("\n".join([*messages, str(error)])) from None
    for message in messages:
        warnings.warn(message, stacklevel=2)
    if is_multi_model:
        definition["Mode"] = "MultiModel"
    if uri := model_data or (unpacked.source if unpacked.is_in_s3 and not is_multi_model else None):
        definition["ModelDataUrl"] = str(S3Location.parse(uri))
    return definition
