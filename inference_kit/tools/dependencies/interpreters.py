"""Creates virtual environments, with an installed interpreter where possible."""

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from inference_kit.errors import UsageError
from inference_kit.tools.dependencies import uv

CURRENT_VERSION = "{}.{}".format(*sys.version_info)


def create_virtual_environment(directory: Path, versions: Sequence[str]) -> None:
    """Create a relocatable environment in `directory` with one of `versions`, such as "3.12".

    The current interpreter has priority, then any installed one in the order of `versions`. uv
    downloads `versions[0]` only if none is installed.
    """
    command = ["venv", "--no-project", "--relocatable"]
    for interpreter in _list_installed_candidates(versions):
        arguments = [*command, "--no-python-downloads", "--python", interpreter]
        if uv.run_command([*arguments, directory], directory.parent).returncode == 0:
            return
    if uv.run_command([*command, "--python", versions[0], directory], directory.parent).returncode:
        raise UsageError(
            f"No Python {' or '.join(versions)} is installed, and uv could not download one."
        )


def _list_installed_candidates(versions: Sequence[str]) -> Iterator[str]:
    if CURRENT_VERSION in versions:
        yield sys.executable
    pyenv_root = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    for version in versions:
        yield version
        # uv finds only the pyenv versions that are active.
        yield from map(str, sorted(pyenv_root.glob(f"versions/{version}.*/bin/python"))[::-1])
