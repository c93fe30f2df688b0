"""The directory layout in which the container finds models."""

import os
from collections.abc import Iterator
from pathlib import Path

GRAPH_FILE = "saved_model.pb"
ROOT_MODEL_NAME = "model"  # the archive unpacks to /opt/ml/model


def is_version(name: str) -> bool:
    return name.isascii() and name.isdigit()


def find_saved_models(root: Path) -> Iterator[Path]:
    """Yield each directory at or below `root` that contains a saved_model.pb, in sorted order."""
    for directory, subdirectories, files in os.walk(root, followlinks=True):
        path = Path(directory)
        subdirectories[:] = sorted(
            name for name in subdirectories if not is_symlink_cycle(path / name)
        )
        if GRAPH_FILE in files:
            yield path


def is_symlink_cycle(directory: Path) -> bool:
    """Whether `directory` is a symlink to one of its ancestors."""
    return directory.is_symlink() and directory.resolve() in {
        parent.resolve() for parent in directory.parents
    }


def get_model_name(directory: Path, root: Path) -> str:
    """Return the container's name for the model whose versions are in `directory`."""
    return ROOT_MODEL_NAME if directory == root else directory.name


def find_models(root: Path) -> dict[str, dict[int, Path]]:
    """Return {name: {version: directory}} for each NAME/DIGITS/saved_model.pb."""
    models: dict[str, dict[int, Path]] = {}
    for directory in find_saved_models(root):
        if directory != root and is_version(directory.name):
            models.setdefault(get_model_name(directory.parent, root), {})[int(directory.name)] = (
                directory
            )
    return {name: dict(sorted(models[name].items())) for name in sorted(models)}
