"""AWS's TensorFlow Serving images: Python version, architecture, packages and ECR addresses."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any

from inference_kit.errors import UsageError, format_value

MANIFEST = "code/lib/inference-kit.json"
NO_SCRIPT_MANIFEST = "inference-kit.json"  # code/lib would make the container start Python
MACHINE_BY_ARCH = {"x86": "x86_64", "arm": "aarch64"}
_SUPPORTED_PYTHON = "3.12"  # the bundled code does not run on the older images' 3.10


def _parse_packages(text: str) -> dict[str, str]:
    return dict(re.findall(r"([a-z0-9-]+)(\S*)", text))


# From docker/tensorflow/inference/VERSION/cpu/uv.lock in aws/deep-learning-containers.
_PACKAGES_2_20 = _parse_packages("""
    aiohappyeyeballs==2.6.2 aiohttp==3.14.3 aiosignal==1.4.0 attrs==26.1.0 awscli==1.45.28
    boto3==1.43.28 botocore==1.43.28 certifi==2026.5.20 charset-normalizer==3.4.7
    cloudpickle==3.1.2 colorama==0.4.6 cython==0.29.37 docutils==0.19 falcon==3.1.0
    frozenlist==1.8.0 gevent==26.5.0 greenlet==3.5.1 grpcio==1.81.1 gunicorn==26.0.0 idna==3.18
    jmespath==1.1.0 joblib==1.5.3 multidict==6.7.1 narwhals==2.22.1 numpy==1.26.4 packaging==26.2
    pandas==3.0.3 propcache==0.5.2 protobuf==6.33.6 pyasn1==0.6.4 python-dateutil==2.9.0.post0
    pyyaml==6.0.3 requests==2.34.2 rsa==4.7.2 s3transfer==0.18.0 scikit-learn==1.9.0 scipy==1.17.1
    six==1.17.0 threadpoolctl==3.6.0 typing-extensions==4.15.0 urllib3==2.7.0 yarl==1.24.2
    zope-event==6.2 zope-interface==8.5
""")
# The lock file has certifi 2026.10.23 and pip 26.2.2, which not every index mirror has. The
# nearest releases replace them: neither affects which wheels an archive gets.
_PACKAGES_2_21 = _PACKAGES_2_20 | _parse_packages("""
    aiohttp==3.14.5 certifi==2026.10.19.post1 multidict==7.2.1 pip==26.2.2.post1 pyasn1==0.6.5
    urllib3==2.8.0 yarl==1.25.1
""")
# The older Dockerfiles pin few packages, so versions depend on the build date.
_UNPINNED_PACKAGES = _parse_packages("""
    awscli<2 boto3 botocore certifi charset-normalizer colorama cython<3 docutils falcon<4 gevent
    greenlet grpcio gunicorn idna jmespath packaging pip pyasn1 python-dateutil pyyaml requests rsa
    s3transfer setuptools six urllib3 zope-event zope-interface
""")
_MODULES_BY_DISTRIBUTION = {
    "attrs": ("attr", "attrs"),
    "cython": ("Cython", "cython"),
    "grpcio": ("grpc",),
    "protobuf": ("google.protobuf",),
    "python-dateutil": ("dateutil",),
    "pyyaml": ("yaml",),
    "scikit-learn": ("sklearn",),
    "setuptools": ("setuptools", "pkg_resources"),
    "tensorflow-serving-api": ("tensorflow_serving",),
    "zope-event": ("zope.event",),
    "zope-interface": ("zope.interface",),
}

_GLIBC_MINOR_BY_SYSTEM = {"ubuntu20.04": 31, "ubuntu22.04": 35, "amzn2023": 34}

_DEFAULT_ACCOUNT_ID = "763104351884"
_DEFAULT_ACCOUNT_REGIONS = """
    us-east-1 us-east-2 us-west-1 us-west-2 ca-central-1 sa-east-1 eu-west-1 eu-west-2 eu-west-3
    eu-central-1 eu-north-1 ap-south-1 ap-northeast-1 ap-northeast-2 ap-southeast-1 ap-southeast-2
"""
_ACCOUNT_ID_BY_REGION = dict.fromkeys(_DEFAULT_ACCOUNT_REGIONS.split(), _DEFAULT_ACCOUNT_ID) | {
    "af-south-1": "626614931356",
    "ap-east-1": "871362719292",
    "ap-east-2": "975050140332",
    "ap-northeast-3": "364406365360",
    "ap-south-2": "772153158452",
    "ap-southeast-3": "907027046896",
    "ap-southeast-4": "457447274322",
    "ap-southeast-5": "550225433462",
    "ap-southeast-6": "633930458069",
    "ap-southeast-7": "590183813437",
    "ca-west-1": "204538143572",
    "cn-north-1": "727897471807",
    "cn-northwest-1": "727897471807",
    "eu-central-2": "380420809688",
    "eu-south-1": "692866216735",
    "eu-south-2": "503227376785",
    "il-central-1": "780543022126",
    "me-central-1": "914824155844",
    "me-south-1": "217643126080",
    "mx-central-1": "637423239942",
    "us-gov-east-1": "446045086412",
    "us-gov-west-1": "442386744353",
}


@dataclass(frozen=True)
class Target:
    """One of AWS's images."""

    release: str  # "2.21.0"
    python: str  # "3.12"
    system: str
    cuda: str
    end_of_patch: date  # AWS publishes no security patches after this date
    # Distribution name -> version specifier: "==1.26.4", "<5", or "" if unknown.
    packages: Mapping[str, str] = field(compare=False, repr=False)
    arch: str = "x86"
    repository: str = "tensorflow-inference"

    def __str__(self) -> str:
        return f"the {self.version} {self.arch} image (Python {self.python})"

    @property
    def version(self) -> str:
        return self.release.rpartition(".")[0]

    @property
    def is_supported(self) -> bool:
        """Whether `package` builds for this image. Existing archives deploy on any image."""
        return self.python == _SUPPORTED_PYTHON

    @property
    def machine(self) -> str:
        return MACHINE_BY_ARCH[self.arch]

    @property
    def glibc_minor(self) -> int:
        return _GLIBC_MINOR_BY_SYSTEM[self.system]

    @property
    def modules(self) -> dict[str, str]:
        """Importable module name -> the image's distribution that provides it."""
        return {
            module: name
            for name in self.packages
            for module in _MODULES_BY_DISTRIBUTION.get(name, (name.replace("-", "_"),))
        }

    def get_image_uri(self, region: str, gpu: bool = False) -> str:
        """Return the private ECR address that SageMaker pulls from in `region`."""
        if region not in _ACCOUNT_ID_BY_REGION:
            raise UsageError(
                f"AWS's image has no known address in the region {format_value(region)}. "
                "Check the region name, or pass the full image URI."
            )
        domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
        return f"{_ACCOUNT_ID_BY_REGION[region]}.dkr.ecr.{region}.{domain}/{self._format_name(gpu)}"

    def get_public_image_uri(self, gpu: bool = False) -> str:
        """Return the ECR Public address, which needs no login. It exists from 2.19 on."""
        return f"public.ecr.aws/deep-learning-containers/{self._format_name(gpu)}"

    def _format_name(self, gpu: bool) -> str:
        if gpu and self.arch == "arm":
            raise UsageError("AWS has no GPU image for arm. Package with --arch x86.")
        python = "py" + self.python.replace(".", "")
        build = f"gpu-{python}-{self.cuda}" if gpu else f"cpu-{python}"
        return f"{self.repository}:{self.release}-{build}-{self.system}-sagemaker"


_PROTOBUF_4 = _UNPINNED_PACKAGES | {"protobuf": "<5"}
_PROTOBUF_6 = _UNPINNED_PACKAGES | {"protobuf": "==6.33.4"}
_X86_IMAGES = (  # oldest first
    Target("2.14.1", "3.10", "ubuntu20.04", "cu118", date(2024, 9, 26), _PROTOBUF_4),
    Target("2.16.1", "3.10", "ubuntu20.04", "cu122", date(2025, 3, 7), _PROTOBUF_4),
    Target("2.18.0", "3.10", "ubuntu20.04", "cu122", date(2025, 10, 24), _PROTOBUF_4),
    Target("2.19.0", "3.12", "ubuntu22.04", "cu122", date(2026, 3, 11), _PROTOBUF_6),
    Target("2.20.0", "3.12", "amzn2023", "cu129", date(2027, 8, 20), _PACKAGES_2_20),
    Target("2.21.0", "3.12", "amzn2023", "cu129", date(2027, 11, 20), _PACKAGES_2_21),
)
_ARM_REPOSITORY_SUFFIX = {"2.14": "graviton", "2.16": "graviton", "2.18": "arm64", "2.19": "arm64"}


def get_target(version: str | None = None, arch: str = "x86") -> Target:
    """Return the image of a TensorFlow `version`; by default the newest one for `arch`."""
    if arch not in MACHINE_BY_ARCH:
        raise UsageError(f"arch must be x86 or arm, got {format_value(arch)}.")
    images = {
        image.version: image
        for image in _X86_IMAGES
        if arch == "x86" or image.version in _ARM_REPOSITORY_SUFFIX
    }
    version = ".".join((version or [*images][-1]).split(".")[:2])
    if version not in images:
        supported = ", ".join(name for name, image in images.items() if image.is_supported)
        raise UsageError(f"{_describe_unknown_version(version, arch)} Choose one of {supported}.")
    image = images[version]
    packages = {**image.packages, "tensorflow-serving-api": f"=={image.release}"}
    if arch == "x86":
        return replace(image, packages=packages)
    repository = f"{image.repository}-{_ARM_REPOSITORY_SUFFIX[version]}"
    return replace(image, packages=packages, arch=arch, repository=repository)


def get_end_of_patch_warning(image: Target, today: date | None = None) -> str | None:
    """Return a warning with the upgrade step if `image` is past its end-of-patch date."""
    if (today or date.today()) <= image.end_of_patch:
        return None
    newest = get_target(None, image.arch)
    if newest.version != image.version:
        hint = f"To upgrade: inference-kit package ARCHIVE --image {newest.version} -o new.tar.gz"
    elif image.arch == "arm":
        hint = f"It is the newest arm image; x86 has {get_target().version} (package --arch x86)."
    else:
        hint = "Upgrade inference-kit to get newer images."
    return f"AWS ended security patches for {image} on {image.end_of_patch}. {hint}"


def parse_image_argument(image: str | None) -> tuple[str | None, str | None]:
    """Parse --image as (AWS image version, None) or (None, Docker image name)."""
    return (image, None) if re.fullmatch(r"\d+(\.\d+)+", image or "") else (None, image)


def read_manifest(path: Path) -> dict[str, Any]:
    """Return the fields of a manifest file, or {} if it does not exist."""
    if not path.is_file():
        return {}
    with suppress(ValueError, LookupError, TypeError):
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        if isinstance(manifest["image"], str) and isinstance(manifest["arch"], str):
            return manifest
    raise UsageError(f"The archive's {path.name} is malformed. Package the model again.")


def read_archive_target(root: Path) -> Target | None:
    """Return the image that the archive unpacked at `root` was built for, if it is known."""
    manifest = read_manifest(root / (MANIFEST if (root / "code").exists() else NO_SCRIPT_MANIFEST))
    return get_target(manifest["image"], manifest["arch"]) if manifest else None


def resolve_target(version: str | None, arch: str | None, archive_target: Target | None) -> Target:
    """Resolve --image and --arch. They default to `archive_target`, the archive's image."""
    if archive_target is None or arch not in (None, archive_target.arch):
        return get_target(version, arch or "x86")
    return get_target(version or archive_target.version, archive_target.arch)


def _describe_unknown_version(version: str, arch: str) -> str:
    match = re.fullmatch(r"(\d{1,3})\.(\d{1,3})", version)
    if match and (int(match[1]), int(match[2])) < (2, 14):
        return (
            f"The {version} image is too old for inference-kit. SavedModels from TF1 and from "
            "older TF2 releases serve unchanged on the newer images."
        )
    return f"inference-kit knows no {arch} image from AWS of version {format_value(version)}."
