"""The user's cache directory, which holds virtual environments and installed packages."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def get_cache_directory(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "inference-kit", name)


@contextmanager
def build_atomically(directory: Path) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `directory` on success."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory.parent, prefix=".building-") as parent:
        yield (new_directory := Path(parent, "new"))
        python = directory / "bin/python"
        if python.is_symlink() and not python.exists():  # its interpreter was uninstalled
            directory.rename(Path(parent, "stale"))
        with suppress(OSError):  # a concurrent command built it first
            new_directory.rename(directory)
