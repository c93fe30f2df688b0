"""A cached virtual environment with the image's Python version and packages."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from inference_kit.errors import UsageError
from inference_kit.tools.dependencies import uv
from inference_kit.tools.dependencies.cache import build_atomically, get_cache_directory
from inference_kit.tools.dependencies.interpreters import create_virtual_environment
from inference_kit.tools.targets import Target

_STUBS = "tensorflow-serving-api"  # the images install it without TensorFlow, which it requires
_SLOW_TO_COMPILE = ("gevent", "greenlet", "grpcio", "numpy", "pandas", "scikit-learn", "scipy")
# Verifies the environment, and caches the bytecode that every server start needs.
_IMPORT_TEST = (
    "import falcon, gevent.monkey, google.protobuf.message, grpc, gunicorn.app.base, requests"
)


@dataclass(frozen=True)
class ImagePython:
    path: str
    version: str  # "3.12"
    has_image_packages: bool  # False if `path` is the current interpreter
    differences: tuple[str, ...] = ()  # differences from the image, which a run cannot check


def resolve_image_python(target: Target, note: Callable[[str], object]) -> ImagePython:
    """Return the environment of `target`, or the current interpreter if it cannot be built."""
    is_pinned = all(specifier.startswith("==") for specifier in target.packages.values())
    try:
        path = _build_environment(target, is_pinned, note)
    except (UsageError, OSError) as error:
        version = "{}.{}".format(*sys.version_info)
        difference = (
            f"The image's Python and package versions: the script ran on Python {version} with "
            f"this machine's packages. {error}"
        )
        return ImagePython(sys.executable, version, False, (difference,))
    difference = (
        f"The exact packages of the {target.version} image: AWS pins few of them, so the latest "
        "versions were used."
    )
    return ImagePython(str(path), target.python, True, () if is_pinned else (difference,))


def _build_environment(target: Target, is_pinned: bool, note: Callable[[str], object]) -> Path:
    """Return the path of the environment's interpreter."""
    pins = sorted(name + specifier for name, specifier in target.packages.items())
    digest = hashlib.sha256(" ".join(pins).encode()).hexdigest()[:12]
    directory = get_cache_directory("images") / f"{target.version}-python{target.python}-{digest}"
    if not (directory / "bin/python").exists():  # also if the link's Python was uninstalled
        with build_atomically(directory) as new_directory:
            create_virtual_environment(new_directory, [target.python])
            note(f"Installing the {target.version} image's packages, once.")
            _install_packages(new_directory, pins, is_pinned)
    return directory / "bin/python"


def _install_packages(directory: Path, pins: list[str], is_pinned: bool) -> None:
    python = directory / "bin/python"
    stubs = [pin for pin in pins if pin.startswith(_STUBS)]
    packages = [pin for pin in pins if pin not in stubs]
    command: list[str | Path] = ["pip", "install", "--python", python]
    command += [f"--only-binary={name}" for name in _SLOW_TO_COMPILE]
    for arguments in (packages + ["--no-deps"] * is_pinned, [*stubs, "--no-deps"]):
        process = uv.run_command([*command, *arguments], directory)
        if (
            process.returncode
            and uv.run_command([*command, *arguments, "--offline"], directory).returncode
        ):
            raise UsageError(
                f"uv could not install the image's packages: {uv.format_error(process)}"
            )
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    process = subprocess.run(
        [python, "-c", _IMPORT_TEST], env=env, cwd=directory, capture_output=True, text=True
    )
    if process.returncode:
        raise UsageError(f"The image's packages do not run here: {process.stderr.strip()[-300:]}")
