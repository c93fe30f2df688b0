"""Resolves `--include` patterns to files, and to their names in the archive."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from inference_kit.errors import UsageError
from inference_kit.tools.archive.sources import CODE, Source
from inference_kit.tools.files import Files, list_files


def resolve_patterns(patterns: Sequence[str], source: Source, code: Path | None) -> list[Path]:
    """Match each pattern in `code` and MODEL, or failing that in the current directory."""
    roots = [*filter(None, [code]), source.root]
    paths: list[Path] = []
    for pattern in patterns:
        matches = [path for root in roots for path in _match_pattern(root, pattern)]
        matches = matches or _match_pattern(Path.cwd(), pattern)
        if not matches:
            raise UsageError(
                f"--include {pattern} matches nothing in MODEL, --code or the current directory."
            )
        paths += [_resolve_root(roots, path) for path in matches]
    return paths


def list_included_files(paths: Sequence[Path], source: Source, code: Path | None) -> Files:
    """A file keeps its relative path in MODEL or code/. Any other goes beside the script."""
    files: Files = {}
    for path in paths:
        in_model = path.is_relative_to(source.root)
        if code and path.is_relative_to(code) and not (in_model and code in source.root.parents):
            archive_path = Path(CODE, path.relative_to(code))
        else:
            archive_path = Path(source.get_member_name(path) if in_model else f"{CODE}/{path.name}")
        for relative_name, file in (list_files(path) if path.is_dir() else {"": path}).items():
            name = (archive_path / relative_name).as_posix()
            if files.setdefault(name, file) != file:
                raise UsageError(
                    f"--include maps both {files[name]} and {file} to {name}. Rename one."
                )
    return files


def _match_pattern(root: Path, pattern: str) -> list[Path]:
    is_literal = (root / pattern).exists()
    names = [pattern] if is_literal else sorted(glob.glob(pattern, root_dir=root, recursive=True))
    return [Path(os.path.normpath(root / name)) for name in names]


def _resolve_root(roots: Sequence[Path], path: Path) -> Path:
    """Resolve the symbolic links in `path` up to one of `roots`, and none below it."""
    for parent in path.parents:
        if parent.resolve() in roots:
            return parent.resolve() / path.relative_to(parent)
    return path
