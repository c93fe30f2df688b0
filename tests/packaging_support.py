"""Helpers for the tests of export, generate, package and check."""

import shutil
import tarfile
import zipfile
from functools import cache
from pathlib import Path

import numpy as np

from inference_kit.tools.cli import main
from tests.model_cache import export_models


@cache
def get_exported_models():
    """Return the read-only directory that exports.py fills."""
    return export_models(Path(__file__).with_name("exports.py"))


@cache
def get_package_models():
    """Return the read-only directory that tools/package/make_models.py fills."""
    return export_models(Path(__file__).parent / "tools/package/make_models.py")


def load_recorded_arrays(name):
    """Return a model's inputs, and the outputs that TensorFlow computed for them."""
    return [
        dict(np.load(get_exported_models() / f"{name}-{suffix}.npz")) for suffix in ("in", "out")
    ]


def run_cli(*arguments):
    """Run the CLI in this process, and return its exit code."""
    return main([str(argument) for argument in arguments])


def create_files(root, files):
    """Create `files` under `root`. Each value is text, bytes, or a directory to copy."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            shutil.copytree(content, path, dirs_exist_ok=True)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def create_manual_archive(directory, files):
    """Create an archive as `tar czf model.tar.gz -C root .` does."""
    root = create_files(directory / "hand", files)
    with tarfile.open(directory / "hand.tar.gz", "w:gz") as tar:
        tar.add(root, ".")
    return directory / "hand.tar.gz"


def read_members(archive):
    with tarfile.open(archive) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar if member.isfile()}


def copy_with_operation(directory, model, operation):
    """Copy an export to directory/1, replacing MatMul with `operation`, which has six letters."""
    graph = (get_exported_models() / model / "1/saved_model.pb").read_bytes()
    modified = graph.replace(b"\x12\x06MatMul", b"\x12\x06" + operation.encode())  # NodeDef.op
    return create_files(
        directory / "1", {".": get_exported_models() / model / "1", "saved_model.pb": modified}
    )


def create_wheel(directory, name, *requirements, source="", version="1.0"):
    """Write a pure Python wheel with one module."""
    info = f"{name}-{version}.dist-info"
    headers = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    headers += [f"Requires-Dist: {requirement}" for requirement in requirements]
    with zipfile.ZipFile(directory / f"{name}-{version}-py3-none-any.whl", "w") as file:
        file.writestr(f"{name}.py", source)
        file.writestr(f"{info}/METADATA", "\n".join(headers))
        file.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        file.writestr(f"{info}/RECORD", f"{name}.py,,\n")
