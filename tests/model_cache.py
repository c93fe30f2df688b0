"""Runs each model export script once, for all pytest-xdist workers and later test runs."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

CACHE_DIRECTORY = Path(
    os.environ.get("TEST_MODEL_CACHE") or Path(__file__).parents[1] / ".pytest_cache/models"
)


def export_models(script, base_directory=None):
    """Return the read-only directory that `python SCRIPT DIRECTORY` filled.

    The directory starts as a copy of `base_directory`, an earlier result of this function. The
    cache key covers the script's own text and library versions, but not the modules it imports.
    """
    key = f"{Path(script).read_text()}{base_directory}{version('tensorflow')}{version('keras')}"
    entry = CACHE_DIRECTORY / hashlib.sha256(key.encode()).hexdigest()[:16]
    entry.mkdir(parents=True, exist_ok=True)
    output_directory = entry / "model"
    with (entry / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (entry / "complete").exists():
            shutil.rmtree(output_directory, ignore_errors=True)
            if base_directory:
                shutil.copytree(base_directory, output_directory)
            output_directory.mkdir(exist_ok=True)
            subprocess.run([sys.executable, script, output_directory], check=True)
            (entry / "complete").touch()
    return output_directory
