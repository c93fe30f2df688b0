"""Runs uv with the package indexes that pip is configured with."""

import ast
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from inference_kit.errors import UsageError

# The image's falcon has no wheel for its Python, and its optional C modules take minutes to build.
_BUILD_VARIABLES = {"FALCON_DISABLE_CYTHON": "1"}
_VARIABLE_BY_PIP_OPTION = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "cert": "SSL_CERT_FILE",
}


def run_command(
    arguments: Sequence[str | Path], directory: Path | None = None
) -> subprocess.CompletedProcess[str]:
    """Run uv in `directory`. Raise only for a full disk: the caller checks the exit code."""
    from uv import find_uv_bin  # not a base dependency

    variables = _BUILD_VARIABLES | _convert_pip_options() | dict(os.environ)
    # uv leaves lock files in TMPDIR.
    with tempfile.TemporaryDirectory(prefix="inference-kit-") as temporary_directory:
        process = subprocess.run(
            [find_uv_bin(), "--color", "never", *arguments],
            cwd=directory,
            env=variables | {"TMPDIR": temporary_directory},
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    if process.returncode and re.search("No space left on device|quota exceeded", process.stderr):
        raise UsageError(
            f"A disk is full: {format_error(process)}\nFree some space in {tempfile.gettempdir()} "
            "(or set TMPDIR) and in uv's cache (or set UV_CACHE_DIR)."
        )
    return process


def format_error(process: subprocess.CompletedProcess[str]) -> str:
    """Return uv's error message on one line, without the progress output."""
    return " ".join(process.stderr.rpartition("error:")[2].split())[-400:]


def _convert_pip_options() -> dict[str, str]:
    """Return pip's index options as environment variables of uv, which ignores pip's."""
    options = _read_pip_configuration() | {
        f":env:.{name}": repr(value)
        for name in _VARIABLE_BY_PIP_OPTION
        if (value := os.environ.get("PIP_" + name.upper().replace("-", "_")))
    }
    variables = {
        variable: " ".join(ast.literal_eval(options[f"{section}.{name}"]).split())
        for section in ("global", "install", ":env:")
        for name, variable in _VARIABLE_BY_PIP_OPTION.items()
        if f"{section}.{name}" in options
    }
    # pip merges its indexes, while uv takes a version from the first index that lists it. The main
    # index goes first, so that a partial mirror does not hide its wheels.
    if extra_urls := variables.get("UV_EXTRA_INDEX_URL"):
        main_url = variables.get("UV_INDEX_URL", "https://pypi.org/simple")
        variables |= {
            "UV_EXTRA_INDEX_URL": f"{main_url} {extra_urls}",
            "UV_INDEX_STRATEGY": "unsafe-best-match",
        }
    return variables


@cache
def _read_pip_configuration() -> dict[str, str]:
    command = [sys.executable, "-m", "pip", "config", "list"]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    return dict(re.findall(r"^([^:\s]+)=('.*')$", output, re.M))
