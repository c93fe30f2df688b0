"""The slow tests build the exporter environments on first use, and then need a package index."""

import fcntl
import os
import subprocess
from pathlib import Path

import pytest

from inference_kit.tools.dependencies.kit import PACKAGE_DIRECTORY
from inference_kit.tools.export import environments


@pytest.fixture(scope="session")
def run_script():
    """`run_script(requirements, script, *argv)` runs a script in an exporter environment."""

    def run_in_environment(requirements, script, *argv):
        interpreter = environments.ensure_environment(requirements, print)
        env = os.environ | {"PYTHONPATH": str(PACKAGE_DIRECTORY.parent), "HF_HUB_OFFLINE": "1"}
        subprocess.run([interpreter, Path(__file__).parent / script, *argv], env=env, check=True)

    return run_in_environment


@pytest.fixture(scope="session")
def build_once(run_script, tmp_path_factory):
    """`build_once(name, requirements, script, *argv)` returns the directory that `script` filled.

    The script runs once in a test run, for all pytest-xdist workers. The directory is read only.
    """
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def build_directory(name, requirements, script, *argv):
        with (root / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (root / f"{name}.complete").exists():
                run_script(requirements, script, root / name, *argv)
                (root / f"{name}.complete").touch()
        return root / name

    return build_directory
