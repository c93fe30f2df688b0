"""Selects the files of MODEL that belong in an archive: those that TF Serving reads."""

from collections.abc import Collection, Iterator
from pathlib import Path

from inference_kit.errors import UsageError, format_value
from inference_kit.tfs.saved_model.layout import GRAPH_FILE, is_version
from inference_kit.tools.archive.sources import Source
from inference_kit.tools.files import Files, is_ignored, list_files

_PATTERNS = (
    GRAPH_FILE,
    "fingerprint.pb",
    "variables/variables.index",
    "variables/variables.data-*",
)
_ASSET_DIRECTORIES = ("assets", "assets.extra")


def list_served_files(source: Source) -> Files:
    """Return each SavedModel's graph, variables and assets, by archive member name."""
    _reject_empty_versions(source)
    paths: list[Path] = []
    for version_directory in source.archive_paths:
        paths += [path for pattern in _PATTERNS for path in version_directory.glob(pattern)]
        for directory in (version_directory / name for name in _ASSET_DIRECTORIES):
            paths += list_files(directory).values() if directory.is_dir() else ()
    return {source.get_member_name(path): path for path in paths}


def filter_assets(served_files: Files) -> Files:
    """Return the files that can have arbitrary content, and so may contain a secret."""
    return {name: path for name, path in served_files.items() if "/assets" in name}


def list_unselected_files(root: Path, selected: Collection[Path]) -> Files:
    """List the rest of `root`. A directory with no `selected` file is a single entry."""
    parents = {parent for path in selected for parent in path.parents}
    model_directories = ("variables", *_ASSET_DIRECTORIES)

    def walk_directory(directory: Path) -> Iterator[Path]:
        for path in sorted(directory.iterdir()):
            if path in parents:
                yield from walk_directory(path)
            elif not (path in selected or is_ignored(path) or path.name in model_directories):
                yield path

    return {path.relative_to(root).as_posix(): path for path in walk_directory(root)}


def _reject_empty_versions(source: Source) -> None:
    """Raise for a partially copied version: omitting it would serve an older version."""
    numbered = [
        path for path in source.archive_paths if path != source.root and is_version(path.name)
    ]
    for model_directory in {path.parent for path in numbered}:
        for path in sorted(model_directory.iterdir()):
            if is_version(path.name) and path not in source.archive_paths:
                raise UsageError(
                    f"{format_value(source.get_member_name(path))} is named like a version and "
                    "contains no SavedModel. Export it again, or remove or rename it."
                )
