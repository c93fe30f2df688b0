"""Assigns S3 locations to the archives of a deployment."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from inference_kit.errors import UsageError, format_names
from inference_kit.tools.aws import storage
from inference_kit.tools.aws.archives import UnpackedArchive
from inference_kit.tools.aws.client import AccessDeniedError, AwsClient
from inference_kit.tools.aws.endpoint import hosting, state
from inference_kit.tools.aws.endpoint.spec import EndpointSpec
from inference_kit.tools.aws.settings import ModelSettings
from inference_kit.tools.aws.storage import S3Location, Uploader


@dataclass(frozen=True)
class UploadPlan:
    uploader: Uploader
    files: dict[S3Location, Path]
    needs_bucket: bool

    def prepare_bucket(self) -> None:
        if self.needs_bucket:
            self.uploader.prepare_bucket()

    def upload_files(self) -> None:
        for location, path in self.files.items():
            self.uploader.upload_file(path, location)


def plan_uploads(
    aws: AwsClient,
    spec: EndpointSpec,
    settings: ModelSettings,
    archives: Sequence[UnpackedArchive],
    release_name: str | None,
) -> UploadPlan:
    """Write the S3 URIs into `spec`, and return the files to upload.

    If `release_name` is None, the key holds the archive's hash, so the template is reproducible.
    """
    container = spec.container
    current_uri = state.get_model_data_uri(container)
    uploader = Uploader(
        aws,
        settings.bucket or _find_current_bucket(aws, current_uri, spec.name),
        settings.kms_key or _find_current_kms_key(aws, current_uri if archives else ""),
    )
    prefix = uploader.prefix / spec.name
    files: dict[S3Location, Path] = {}
    if spec.is_multi_model:  # the prefix does not change, so existing models stay available
        models_prefix = S3Location.parse(current_uri) if current_uri else prefix / "models/"
        container["ModelDataUrl"] = str(models_prefix)
        files = _select_new_archives(aws, archives, models_prefix)
    elif archives:
        (archive,) = archives
        container["ModelDataUrl"] = archive.source
        if not archive.is_in_s3:
            directory = release_name or archive.sha256[:16]
            location = prefix / directory / "model.tar.gz"
            container["ModelDataUrl"], files = str(location), {location: archive.path}
    if "ModelDataUrl" in container:
        container.pop("ModelDataSource", None)
    output = spec.config.get("AsyncInferenceConfig", {}).get("OutputConfig", {})
    needs_output = spec.endpoint_type == "async" and not (current_uri or "S3OutputPath" in output)
    if needs_output:
        hosting.set_async_output(spec, prefix / "replies")
    uses_bucket = any(location.bucket == prefix.bucket for location in files)
    return UploadPlan(uploader, files, needs_bucket=uses_bucket or needs_output)


def _find_current_bucket(aws: AwsClient, current_uri: str, endpoint_name: str) -> str | None:
    """Return the `--bucket` of the deployment that uploaded the current archive."""
    bucket = current_uri.rpartition(f"/inference-kit/{endpoint_name}/")[0]
    return bucket if bucket and bucket != f"s3://{storage.get_default_bucket(aws)}" else None


def _find_current_kms_key(aws: AwsClient, current_uri: str) -> str | None:
    """Return the KMS key of the current archive, which the execution role can already use."""
    if current_uri.startswith("s3://"):
        with suppress(AccessDeniedError):
            for location in storage.list_archives(aws, current_uri)[-1:]:
                return (storage.find_object(aws, location) or {}).get("SSEKMSKeyId")
    return None


def _select_new_archives(
    aws: AwsClient, archives: Sequence[UnpackedArchive], prefix: S3Location
) -> dict[S3Location, Path]:
    paths = [archive.path for archive in archives]
    name_counts = Counter(path.name for path in paths)
    if duplicates := [name for name, count in name_counts.items() if count > 1]:
        raise UsageError(
            f"Several archives are named {format_names(duplicates)}. Rename them: TargetModel "
            "selects an archive by its file name."
        )
    files = {}
    for path in paths:
        location = S3Location(prefix.bucket, prefix.key + path.name)
        headers = None if aws.is_offline else storage.find_object(aws, location)
        if headers is None:
            files[location] = path
        elif headers["Metadata"].get(storage.DIGEST_METADATA) != storage.hash_file(path):
            raise UsageError(
                f"{location} exists with different contents. Instances cache archives by name, "
                "so give the new archive a new file name."
            )
    return files
