"""Generates a script for an exported graph, and serves it with a function in the graph's place."""

import json
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from inference_kit.testing import Endpoint, Model
from inference_kit.tools.cli import main
from tests.model_cache import export_models


@cache
def get_graph_directory():
    return export_models(Path(__file__).with_name("make_task_models.py"))


def write_files(directory, files):
    """Write text and bytes as they are, and other values as JSON."""
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (directory / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return directory


def run_generate(directory, graph, *flags, files=None, labels=None):
    """Return the exit code of `generate`, which writes to `directory`/code."""
    shutil.copytree(get_graph_directory() / graph, directory / "model", dirs_exist_ok=True)
    write_files(directory / "model", files or {})
    if labels is not None:
        flags = (*flags, "--labels", write_files(directory, {"names": labels}) / "names")
    return main(list(map(str, ["generate", directory / "model", "-o", directory / "code", *flags])))


def create_endpoint(directory, graph, function, *flags, **keywords):
    assert run_generate(directory, graph, *flags, **keywords) == 0
    assert_clean_source(directory / "code/inference.py")
    return Endpoint(directory / "code", Model(function, saved_model=directory / "model"))


def assert_clean_source(script):
    """Users read and edit generated scripts, so they must pass the linter."""
    options = ["--isolated", "--no-cache", "--line-length=100", "--select=E,F,W,B,E3", "--preview"]
    ruff = Path(sys.executable).with_name("ruff")
    process = subprocess.run([ruff, "check", *options, script], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
