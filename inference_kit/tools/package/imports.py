"""Imports the user's packages on the image's Python, to detect undeclared requirements."""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from inference_kit.tools.archive.script import find_imports, parse_script_modules
from inference_kit.tools.check.finding import Finding
from inference_kit.tools.dependencies import installed, kit
from inference_kit.tools.export.environments import NoteCallback
from inference_kit.tools.local.image_python import resolve_image_python
from inference_kit.tools.local.packages import find_unloadable_wheels
from inference_kit.tools.targets import Target


def check_wheel_imports(code: Path, target: Target, note: NoteCallback) -> Iterator[Finding]:
    """Import the wheels that the script imports at start-up. None of the user's modules runs."""
    lib = code / "lib"
    imported = {
        statement.module.partition(".")[0]
        for tree in parse_script_modules(code)
        for statement in find_imports(tree)
        if statement.is_unconditional
    }
    vendored = {
        path.relative_to(lib).parts[0].partition(".")[0]
        for path in installed.list_distribution_files(lib)
    }
    if not (modules := sorted(imported & vendored - {*kit.get_required_modules().values()})):
        return
    python = resolve_image_python(target, note)
    matches_image = python.has_image_packages and python.version == target.python
    if not matches_image or find_unloadable_wheels(lib, python.path):
        note(f"Not checked locally: whether {target} can import {', '.join(modules)}. Run `check`.")
        return
    env = os.environ | {"PYTHONPATH": str(lib), "PYTHONDONTWRITEBYTECODE": "1"}
    for module in modules:
        command = [python.path, "-c", f"import {module}"]
        process = subprocess.run(command, env=env, cwd=lib, capture_output=True, errors="replace")
        if process.returncode:
            reason = process.stderr.strip().rpartition("\n")[2] or "Python crashed"
            yield Finding(
                "does-not-start",
                f"`import {module}` fails with the image's packages ({reason}).",
                "In requirements.txt, pin a compatible version, or add the missing package.",
            )
