"""A script's sys.path entries, with local builds of wheels that cannot load here."""

import hashlib
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from packaging.tags import Tag

from inference_kit.errors import UsageError
from inference_kit.tools import targets
from inference_kit.tools.dependencies import installed, uv
from inference_kit.tools.dependencies.cache import build_atomically, get_cache_directory


def resolve_library_paths(
    code: Path, python: str, use_requirements: bool = True
) -> tuple[list[str], list[str]]:
    """Return the package directories in sys.path order, and messages that describe them."""
    lib, requirements_file = code / "lib", code / "requirements.txt"
    use_requirements = use_requirements and requirements_file.exists()
    if not lib.exists():
        if not use_requirements:
            return [], []
        directory = _install_cached(
            ["--requirements", str(requirements_file)], requirements_file.read_bytes(), python, code
        )
        return [str(directory)], [
            "packages: requirements.txt, which the container installs at start"
        ]
    directories, notes = [str(lib)], []
    if use_requirements:
        notes.append("requirements.txt is ignored, as in the container, because code/lib exists")
    if pins := find_unloadable_wheels(lib, python):
        directories.insert(
            0, str(_install_cached(["--no-deps", *pins], str(pins).encode(), python, code))
        )
        notes.append(f"this machine's builds replace the archive's wheels of {', '.join(pins)}")
    return directories, notes


def find_unloadable_wheels(lib: Path, python: str) -> list[str]:
    """Return NAME==VERSION for each wheel in `lib` that this interpreter cannot load."""
    loadable = {Tag(*text.split("-")) for text in _get_supported_tags(python)}
    return [
        f"{name}=={version}"
        for name, version, _ in installed.find_incompatible_wheels(lib, loadable)
    ]


@cache
def _get_supported_tags(python: str) -> list[str]:
    """Return the wheel tags of `python`, most specific first. It must have `packaging`."""
    program = "from packaging import tags; print(*tags.sys_tags())"
    return subprocess.check_output([python, "-c", program], text=True).split()


def _install_cached(arguments: Sequence[str], key: bytes, python: str, code: Path) -> Path:
    """Return a cached directory that holds the result of `uv pip install ARGUMENTS`."""
    directory = (
        get_cache_directory("builds")
        / f"{_get_supported_tags(python)[0]}-{hashlib.sha256(key).hexdigest()[:16]}"
    )
    if directory.is_dir():
        return directory
    with build_atomically(directory) as new_directory:
        new_directory.mkdir()
        install: list[str | Path] = [
            "pip",
            "install",
            "--python",
            python,
            "--target",
            new_directory,
        ]
        # The container's pip keeps each package of the image that satisfies the requirements.
        (pins := new_directory.with_name("image.txt")).write_text(_format_image_pins(code))
        process = uv.run_command([*install, *arguments, "--constraints", pins], code)
        if process.returncode:
            process = uv.run_command([*install, *arguments], code)
        if process.returncode:
            raise UsageError(
                f"Cannot install the script's packages locally:\n{process.stderr.strip()}\n"
                "Check the versions and the network, or run the archive as it is with --docker."
            )
    return directory


def _format_image_pins(code: Path) -> str:
    target = targets.read_archive_target(code.parent) or targets.get_target()
    return "".join(f"{name}{version}\n" for name, version in target.packages.items())
