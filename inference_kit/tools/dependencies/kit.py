"""The modules of this package that are bundled in an archive, and their requirements."""

import re
from collections.abc import Iterable
from pathlib import Path

from inference_kit.tools.dependencies import requirements
from inference_kit.tools.files import Files, list_files

NAME = "inference_kit"
PACKAGE_DIRECTORY = Path(__file__).parents[2]

# In addition to grpcio and protobuf, which every image has.
REQUIREMENTS = (
    "cykooz-resizer>=4; sys_platform == 'linux' and platform_machine == 'x86_64'",
    "google-crc32c>=1.9",
    "isal>=1.9",
    "numpy>=1.26",
    "orjson>=3.13",
    "pillow>=13.1",
    "pybase64>=1.6",
    "pysimdjson>=8",
    "simplejpeg>=1.9; sys_platform == 'linux' and platform_machine == 'x86_64'",
)
PARQUET_REQUIREMENT = (
    "pyarrow>=18,<26"  # later releases need numpy 2, and the 2.20 and 2.21 images have 1.26
)
_MODULE_BY_DISTRIBUTION = {"pillow": "PIL", "pysimdjson": "simdjson"}
_CLIENT_MODULES = ("client", "sdk", "testing")
_CLIENT_NAME_PATTERN = re.compile(rb"\b(Client|client|sdk|testing)\b|import \*")


def get_required_modules() -> dict[str, str]:
    """Return distribution name -> module name for the REQUIREMENTS that have no marker."""
    parsed = filter(None, map(requirements.parse_line, REQUIREMENTS))
    names = [requirement.name for requirement in parsed if requirement.marker is None]
    return {name: _MODULE_BY_DISTRIBUTION.get(name, name.replace("-", "_")) for name in names}


def list_bundled_files(with_client_modules: bool = True) -> Files:
    return {
        f"{NAME}/{name}": path
        for name, path in list_files(PACKAGE_DIRECTORY).items()
        if path.suffix == ".py"
        and not name.startswith("tools/")
        and (with_client_modules or name.split("/")[0].removesuffix(".py") not in _CLIENT_MODULES)
    }


def uses_client_modules(files: Iterable[Path]) -> bool:
    """Whether any Python file in `files` may import the kit's `client`, `sdk` or `testing`."""
    texts = (path.read_bytes() for path in files if path.suffix == ".py" and path.is_file())
    return any(NAME.encode() in text and _CLIENT_NAME_PATTERN.search(text) for text in texts)


def get_template_path(name: str) -> Path:
    installed = PACKAGE_DIRECTORY / "tools/templates"
    return (
        installed if installed.is_dir() else PACKAGE_DIRECTORY.parent / "templates"
    ) / f"{name}.py.tmpl"
