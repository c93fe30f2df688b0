"""Archives in S3. Each upload has DIGEST_METADATA, and only such objects are ever deleted."""

import hashlib
import io
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tqdm import tqdm

from inference_kit.errors import UsageError, format_value
from inference_kit.tools.aws.client import AccessDeniedError, Arguments, AwsClient, translate_errors

DIGEST_METADATA = "inference-kit-sha256"


class S3Location(NamedTuple):
    bucket: str
    key: str

    @classmethod
    def parse(cls, uri: str) -> "S3Location":
        if not (match := re.fullmatch(r"s3://([\w.-]+)(?:/(.*))?", uri)):
            raise UsageError(f"Invalid S3 URI {format_value(uri)}: expected s3://bucket/key.")
        return cls(match[1], match[2] or "")

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    def __truediv__(self, name: str) -> "S3Location":
        """Append `name` to this prefix. `location / ""` adds a trailing slash."""
        return S3Location(self.bucket, f"{self.key.rstrip('/')}/{name}".lstrip("/"))


class Uploader:
    """Uploads under `prefix`, which is in `bucket` or in SageMaker's default bucket."""

    def __init__(self, aws: AwsClient, bucket: str | None, kms_key: str | None = None) -> None:
        self._aws = aws
        self._encryption = (
            {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": kms_key} if kms_key else {}
        )
        # Any account can register the default bucket's name, so verify the bucket owner.
        self._owner_check = {} if bucket else {"ExpectedBucketOwner": aws.account_id}
        bucket = bucket or get_default_bucket(aws)
        self.prefix = S3Location.parse(f"s3://{bucket.removeprefix('s3://')}") / "inference-kit"

    def prepare_bucket(self) -> None:
        """Validate the bucket, and create the default bucket if it does not exist."""
        aws, bucket = self._aws, self.prefix.bucket
        if aws.dry_run:
            return
        response = aws.find_resource("s3", "head_bucket", Bucket=bucket, **self._owner_check)
        if response is None and not self._owner_check:
            raise UsageError(
                f"There is no bucket {format_value(bucket)}. Create it, or omit --bucket."
            )
        if response is None:
            constraint = {"CreateBucketConfiguration": {"LocationConstraint": aws.region}}
            params = {} if aws.region == "us-east-1" else constraint  # S3 rejects its default
            aws.report(f"Creating the bucket {bucket}")
            aws.apply_change("s3", "create_bucket", Bucket=bucket, **params)
        elif response.get("BucketRegion", aws.region) != aws.region:
            raise UsageError(
                f"The bucket {bucket} is in {response['BucketRegion']}, and SageMaker in "
                f"{aws.region} reads models only from that region. Pass another --bucket."
            )

    def upload_file(self, path: Path, location: S3Location) -> None:
        aws = self._aws
        params = {"Filename": str(path), "Bucket": location.bucket, "Key": location.key}
        if aws.dry_run:
            aws.print_call("s3", "upload_file", **params, ExtraArgs=self._encryption)
            return
        aws.report(f"Uploading {path} to {location}")
        metadata = {DIGEST_METADATA: hash_file(path)}
        extra = {"Metadata": metadata, **self._owner_check, **self._encryption}
        s3 = aws.get_service_client("s3")
        with translate_errors("The upload"), _make_progress_bar(path.stat().st_size) as progress:
            s3.upload_file(**params, ExtraArgs=extra, Callback=progress.update)


class _ObjectReader(io.RawIOBase):
    """A seekable S3 object. Each read is a ranged GetObject."""

    def __init__(self, aws: AwsClient, location: S3Location, size: int) -> None:
        self._aws, self._location, self._size, self._offset = aws, location, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def readinto(self, buffer: Any) -> int:
        count = max(min(len(buffer), self._size - self._offset), 0)
        if count:
            (bucket, key), end = self._location, self._offset + count - 1
            params = {"Bucket": bucket, "Key": key, "Range": f"bytes={self._offset}-{end}"}
            with translate_errors(f"Reading {self._location}"):
                buffer[:count] = self._aws.call_api("s3", "get_object", **params)["Body"].read()
        self._offset += count
        return count


def open_object(aws: AwsClient, location: S3Location, size: int) -> BinaryIO:
    return io.BufferedReader(_ObjectReader(aws, location, size), buffer_size=1 << 18)


def get_default_bucket(aws: AwsClient) -> str:
    return f"sagemaker-{aws.region}-{aws.account_id}"


def download_archive(aws: AwsClient, location: S3Location, path: Path) -> None:
    if (headers := find_object(aws, location)) is None:
        raise UsageError(f"There is no archive at {location}.")
    with translate_errors("The download"), _make_progress_bar(headers["ContentLength"]) as progress:
        aws.get_service_client("s3").download_file(*location, str(path), Callback=progress.update)


def find_object(aws: AwsClient, location: S3Location) -> Arguments | None:
    return aws.find_resource("s3", "head_object", Bucket=location.bucket, Key=location.key)


def find_readable_object(aws: AwsClient, uri: str) -> Arguments | None:
    """Like `find_object`, but return None for a prefix and if access is denied."""
    if uri.startswith("s3://") and not uri.endswith("/"):
        with suppress(AccessDeniedError):
            return find_object(aws, S3Location.parse(uri))
    return None


def list_object_sizes(aws: AwsClient, prefix: S3Location) -> dict[str, int]:
    objects = aws.list_items(
        "s3", "list_objects_v2", "Contents", Bucket=prefix.bucket, Prefix=prefix.key
    )
    return {summary["Key"]: summary["Size"] for summary in objects}


def list_archives(aws: AwsClient, uri: str) -> list[S3Location]:
    """Return the object at `uri`, or the objects under it if it ends with a slash."""
    location = S3Location.parse(uri)
    keys = list_object_sizes(aws, location) if uri.endswith("/") else [location.key]
    return [S3Location(location.bucket, key) for key in keys]


def delete_upload(aws: AwsClient, location: S3Location) -> None:
    """Delete the object only if the kit uploaded it."""
    headers = find_object(aws, location)
    if headers and DIGEST_METADATA in headers["Metadata"]:
        aws.delete_resource("s3", "delete_object", Bucket=location.bucket, Key=location.key)


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _make_progress_bar(total_bytes: int) -> Any:
    return tqdm(total=total_bytes, unit="B", unit_scale=True, disable=None, leave=False)
