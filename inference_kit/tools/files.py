"""File system helpers for the tools: listing, linking and atomic writes."""

import errno
import os
import secrets
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from inference_kit.errors import UsageError
from inference_kit.tfs.saved_model.layout import is_symlink_cycle

# Relative name -> the file or directory to put there.
Files = dict[str, Path]
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def guard_write(path: Path) -> Iterator[None]:
    """Create the parents of `path`, remove them on failure, and report a full disk by `path`."""
    new_directories = [parent for parent in path.absolute().parents if not parent.exists()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException as error:
        for directory in new_directories:
            with suppress(OSError):
                directory.rmdir()
        if isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS:
            raise UsageError(
                f"Cannot write {path}: {error.strerror}. Free some space, or write elsewhere."
            ) from None
        raise


@contextmanager
def replace_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` on success, and is deleted on failure."""
    partial_path = path.with_name(f".{path.name[:48]}.{secrets.token_hex(4)}.partial")
    with guard_write(path):
        try:
            with partial_path.open("xb") as file:
                yield file
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)


def link_or_copy(source: Path, destination: Path) -> None:
    try:
        os.link(source.resolve(), destination)
    except OSError:  # another file system, or one without hard links
        shutil.copy(source, destination)


def stage_files(files: Mapping[str, Path], root: Path) -> None:
    """Create `files` under `root`. Treat them as read-only: most are hard links."""
    for name, source in files.items():
        path = root / name
        (path if source.is_dir() else path.parent).mkdir(parents=True, exist_ok=True)
        if not source.is_dir():
            link_or_copy(source, path)


def list_files(
    root: Path, include_hidden: bool = False, skipped_paths: Collection[Path] = ()
) -> Files:
    """List the files and empty directories under `root`, following symbolic links."""
    files: Files = {}
    for directory_name, subdirectories, names in os.walk(
        root, onerror=_raise_error, followlinks=True
    ):
        directory = Path(directory_name)
        if directory != root and not subdirectories and not names:
            files[directory.relative_to(root).as_posix()] = directory
        subdirectories[:] = [
            name
            for name in subdirectories
            if not is_ignored(directory / name, include_hidden)
            and not is_symlink_cycle(directory / name)
            and directory / name not in skipped_paths
        ]
        for path in (directory / name for name in names):
            if path in skipped_paths or is_ignored(path, include_hidden):
                continue
            if not path.is_file():
                raise UsageError(f"{path} is a broken link or not a regular file. Remove it.")
            files[path.relative_to(root).as_posix()] = path
    return files


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None


def is_ignored(path: Path, include_hidden: bool = False) -> bool:
    """Whether `path` is a cache, a virtual environment or, unless `include_hidden`, hidden."""
    return (
        path.name in ("__pycache__", "__MACOSX")
        or (path.name.startswith(".") and not include_hidden)
        or os.path.exists(path / "pyvenv.cfg")
    )


def format_size(byte_count: int) -> str:
    return f"{byte_count / 1e6:,.1f} MB" if byte_count >= 100_000 else f"{byte_count / 1e3:.1f} kB"


def _raise_error(error: OSError) -> None:
    raise error
