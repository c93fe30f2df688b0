"""Virtual environments for the exporters, built on first use in the user's cache directory.

The exporters' libraries are large, and their versions conflict with each other and the user's.
"""

import hashlib
import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from inference_kit.errors import UsageError
from inference_kit.tools.dependencies import kit, uv
from inference_kit.tools.dependencies.cache import build_atomically, get_cache_directory
from inference_kit.tools.dependencies.interpreters import create_virtual_environment

NoteCallback = Callable[[str], object]

# Minor versions are pinned: the exporters patch and call private APIs of these releases.
TENSORFLOW = (
    "tensorflow==2.22.*",
    "numpy<2.6",  # TensorFlow 2.22 does not work with numpy 2.6, and does not declare that
    "keras==3.16.*",
    "tf-keras==2.22.*",
    "transformers==4.57.*",  # Transformers 5 has no TensorFlow models
)
TORCH = "torch==2.16.*"
PYTORCH = (
    TORCH,
    "transformers==5.27.*",
    "sentence-transformers==6.3.*",
    "pillow",
    "protobuf",
    "sentencepiece",
)
PYTHON_VERSIONS = ("3.14", "3.13", "3.12")  # supported by both this package and TensorFlow
_LOG_LINE_COUNT = 15
# Makes this package importable without the other packages in its site-packages directory.
_BOOTSTRAP = f"""\
import importlib.util, sys
spec = importlib.util.spec_from_file_location("{kit.NAME}", sys.argv.pop(1))
sys.modules[spec.name] = package = importlib.util.module_from_spec(spec)
spec.loader.exec_module(package)
from {__package__}.programs.main import main
main(*sys.argv[1:])
"""
_ENVIRONMENT_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",  # a graph traced on a GPU may contain GPU-only operations
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "KERAS_BACKEND": "tensorflow",
    "TF_USE_LEGACY_KERAS": "0",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}


def run_program(
    requirements: Sequence[str],
    function: str,
    note: NoteCallback,
    python_version: str | None = None,
    **arguments: Any,
) -> Any:
    """Call `function` ("module.name" in programs/) in an environment, and return its result."""
    interpreter = ensure_environment(requirements, note, python_version)
    with tempfile.TemporaryDirectory(prefix="inference-kit-") as temporary_directory:
        result_path = Path(temporary_directory, "result.json")
        argv = [
            str(kit.PACKAGE_DIRECTORY / "__init__.py"),
            function,
            json.dumps(arguments, default=str),
        ]
        process = subprocess.run(
            [interpreter, "-I", "-c", _BOOTSTRAP, *argv, result_path],
            env=os.environ | _ENVIRONMENT_VARIABLES,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        outcome = json.loads(result_path.read_bytes()) if result_path.exists() else {}
    if "result" in outcome:
        return outcome["result"]
    log = "\n".join(line[:200] for line in process.stdout.splitlines()[-_LOG_LINE_COUNT:])
    cause = "was killed, possibly out of memory" if process.returncode < 0 else "failed"
    raise UsageError(outcome.get("error") or f"The exporter {cause}. Its log ends:\n{log}")


def ensure_environment(
    requirements: Sequence[str], note: NoteCallback, python_version: str | None = None
) -> Path:
    """Return the interpreter of the environment with `requirements`, building it if necessary."""
    key = hashlib.sha256(repr((python_version, requirements)).encode()).hexdigest()[:16]
    directory = get_cache_directory("exporters") / key
    interpreter = directory / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if interpreter.exists():
        return interpreter
    note(f"Installing {requirements[0]} and the exporter's other packages, once, in {directory}.")
    links = [f"--find-links={link}" for link in os.environ.get("PIP_FIND_LINKS", "").split()]
    with build_atomically(directory) as new_directory:
        versions = [python_version] if python_version else PYTHON_VERSIONS
        create_virtual_environment(new_directory, versions)
        command = ["pip", "install", "--quiet", "--python", str(new_directory), *links]
        process = uv.run_command([*command, *requirements], directory.parent)
        if process.returncode:
            raise UsageError(
                f"Cannot install the exporter's packages ({', '.join(requirements)}). They need a "
                f"package index and several GB in {directory.parent}.\n{process.stderr.strip()}"
            )
    return interpreter
