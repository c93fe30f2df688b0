"""Rewrites /opt/ml/model in a script to the local model directory."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from inference_kit.tfs.saved_model.layout import ROOT_MODEL_NAME
from inference_kit.tools.files import list_files, stage_files
from inference_kit.tools.local.processes import create_temporary_directory

_MODEL_DIRECTORY = "/opt/ml/model"
_PATH_PATTERN = re.compile(rf"{_MODEL_DIRECTORY}(?![\w.-])".encode())


@contextmanager
def relocate_model_paths(root: Path) -> Iterator[Path]:
    """Yield `root`, or a copy whose user modules have its path in place of /opt/ml/model."""
    code = root / "code"
    modules = [path for path in code.rglob("*.py") if not path.is_relative_to(code / "lib")]
    modules = [
        path for path in modules if path.is_file() and _PATH_PATTERN.search(path.read_bytes())
    ]
    if not modules or root == Path(_MODEL_DIRECTORY):
        yield root
        return
    with create_temporary_directory() as temporary_directory:
        copy = temporary_directory / ROOT_MODEL_NAME
        if not re.fullmatch(r"[\w ./+-]+", str(copy), re.A):  # unsafe inside a string literal
            yield root
            return
        stage_files(list_files(code, include_hidden=True), copy / "code")
        for path in root.iterdir():
            if path != code:
                (copy / path.name).symlink_to(path.absolute())
        for path in modules:
            if (copied_module := copy / path.relative_to(root)).exists():
                copied_module.unlink()  # a hard link to the user's file
                copied_module.write_bytes(_PATH_PATTERN.sub(bytes(copy), path.read_bytes()))
        yield copy
