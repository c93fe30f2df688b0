"""Downloads and checks the archives of a deployment or a batch job, and selects their image."""

import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from inference_kit.errors import UsageError
from inference_kit.tools import targets
from inference_kit.tools.aws import storage
from inference_kit.tools.aws.client import AwsClient
from inference_kit.tools.aws.instances import check_architecture, get_hardware
from inference_kit.tools.aws.storage import S3Location
from inference_kit.tools.check import run_static_checks, unpack_temporarily


@dataclass(frozen=True)
class UnpackedArchive:
    source: str  # a path or an S3 URI
    path: Path  # the local file
    root: Path  # the unpacked directory, without weights
    target: targets.Target
    is_packaged: bool  # built by `package`, for `target`

    @property
    def is_in_s3(self) -> bool:
        return self.source.startswith("s3://")

    @cached_property
    def sha256(self) -> str:
        return storage.hash_file(self.path)


@contextmanager
def open_archive(
    aws: AwsClient,
    source: str,
    image_version: str | None,
    instance_type: str | None,
    current_image: str = "",
) -> Iterator[UnpackedArchive]:
    """Unpack `source`. Without a manifest, its target is `image_version`, else `current_image`."""
    with tempfile.TemporaryDirectory(prefix="inference-kit-") as directory:
        path = _fetch_archive(aws, source, Path(directory))
        with unpack_temporarily(path, include_weights=False) as root:
            arch = get_hardware(instance_type).arch
            if manifest_target := targets.read_archive_target(root):
                target = targets.resolve_target(image_version, None, manifest_target)
            elif image_version:
                target = targets.get_target(image_version, arch)
            else:
                target = find_image_target(current_image, arch)
            yield UnpackedArchive(source, path, root, target, is_packaged=bool(manifest_target))


def check_archive(
    aws: AwsClient,
    archive: UnpackedArchive,
    env: Mapping[str, str],
    is_multi_model: bool = False,
    is_network_isolated: bool = False,
) -> None:
    """Report the findings of `check`'s static rules, and raise if any is an error."""
    env = {**env, "SAGEMAKER_MULTI_MODEL": str(is_multi_model).lower()}
    name, has_errors = archive.path.name, False
    for finding in run_static_checks(archive.root, archive.target, env):
        is_error = finding.is_fault or (is_network_isolated and finding.rule == "needs-network")
        aws.report(f"{'Error' if is_error else 'Warning'} in {name}: {finding}")
        has_errors |= is_error
    if has_errors:
        raise UsageError(f"{name} would fail on {archive.target}, so nothing was created on AWS.")


def resolve_image_uri(
    target: targets.Target, region: str, instance_type: str | None, custom_image: str | None = None
) -> str:
    """Return `custom_image`, else the URI of AWS's CPU or GPU build for `instance_type`."""
    check_architecture(instance_type, target.arch)
    return custom_image or target.get_image_uri(region, gpu=get_hardware(instance_type).has_gpu)


def parse_image_version(uri: str) -> str | None:
    """Return the TensorFlow version in the URI of an official image, or of a copy."""
    match = re.search(r"/tensorflow-inference[\w-]*:(\d+\.\d+)", uri)
    return match[1] if match else None


def find_image_target(uri: str, arch: str) -> targets.Target:
    """Return the target for the image's version, or the default target if that is unknown."""
    try:
        return targets.get_target(parse_image_version(uri), arch)
    except UsageError:
        return targets.get_target(None, arch)


def report_end_of_patch(aws: AwsClient, image_uri: str, arch: str) -> None:
    with suppress(UsageError):  # the image table does not have every version
        version = parse_image_version(image_uri)
        if warning := version and targets.get_end_of_patch_warning(
            targets.get_target(version, arch)
        ):
            aws.report(f"Warning: {warning}")


def is_official_image(uri: str, region: str) -> bool:
    try:
        registry = targets.get_target().get_image_uri(region).partition("/")[0]
    except UsageError:  # a region that requires --image-uri
        return False
    return uri.startswith(f"{registry}/") or "/sagemaker-tensorflow" in uri


def _fetch_archive(aws: AwsClient, source: str, download_directory: Path) -> Path:
    path = Path(source)
    if source.startswith("s3://"):
        path = download_directory / path.name
        storage.download_archive(aws, S3Location.parse(source), path)
    if not path.exists():
        raise UsageError(f"There is no archive at {source}.")
    if not path.is_file():
        raise UsageError(
            f"{source} is a directory; expected a model.tar.gz. "
            "Build one with `inference-kit package MODEL -o model.tar.gz`."
        )
    return path
