"""Emulates the container's installed packages and its read-only model directory."""

import errno
import os
import sys
from collections.abc import Collection
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_ALWAYS_HIDDEN = {"tensorflow", "tf_keras", "keras"}


def limit_imports(image_modules: Collection[str], strict: bool) -> None:
    """Hide packages that the image lacks. Unless `strict`, search them after the archive's."""
    archive_paths = os.environ["PYTHONPATH"].split(os.pathsep)
    local_paths = [entry for entry in sys.path if entry not in archive_paths]
    visible = {*sys.stdlib_module_names, *image_modules, "typing_extensions"}
    finders = {}
    for entry in local_paths:
        PathFinder.find_spec("_", [entry])  # fills the cache
        if finder := sys.path_importer_cache.get(entry):
            finders[entry] = finder
            sys.path_importer_cache[entry] = _FilteringFinder(finder, visible)
    if not strict:
        sys.meta_path.append(_LocalPackageFinder(list(finders.values())))


def reject_writes(directory: str) -> None:
    """Make Python's writes under `directory` raise EROFS. File modes would not apply to root."""

    def audit_event(event: str, arguments: tuple[Any, ...]) -> None:
        opens_to_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (opens_to_write or event == "os.mkdir") and not isinstance(arguments[0], int):
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if path.startswith(directory + os.sep) and (opens_to_write or not os.path.exists(path)):
                reason = "The model directory is read-only on SageMaker; write under /tmp"
                raise OSError(errno.EROFS, reason, os.path.relpath(path, directory))

    sys.addaudithook(audit_event)


class _FilteringFinder:
    def __init__(self, finder: Any, visible: Collection[str]) -> None:
        self._finder, self._visible = finder, visible

    def find_spec(self, name: str, target: Any = None) -> Any:
        is_helper = name.startswith("_") or name.endswith("__mypyc")
        return self._finder.find_spec(name, target) if is_helper or name in self._visible else None


class _LocalPackageFinder:
    def __init__(self, finders: list[Any]) -> None:
        self._finders = finders

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if path is not None or name in _ALWAYS_HIDDEN:
            return None
        specs = filter(None, (finder.find_spec(name) for finder in self._finders))
        # As in any import, a regular package has priority over a namespace package.
        return min(specs, key=lambda spec: spec.loader is None, default=None)
