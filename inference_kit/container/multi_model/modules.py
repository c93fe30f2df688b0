"""Gives each archive its own modules.

The container has one `sys.path` and one `sys.modules`, so the first `helpers.py` would serve every
archive. Here they contain only the entries of the archive whose request is running, and are swapped
on each greenlet switch. That also covers imports inside a hook, and pickles.
"""

import importlib
import os
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from inference_kit.container.multi_model import onednn, packages
from inference_kit.errors import UsageError

type Handler = Callable[[Any, Any], Any]


class ArchiveModules:
    """The modules and `sys.path` entries inside one loaded archive."""

    active: "ArchiveModules | None" = None

    def __init__(self, root: Path) -> None:
        self.lib_directory = root / "code/lib"
        self._prefixes = (f"{root}{os.sep}", f"{root.resolve()}{os.sep}")
        self._modules: dict[str, Any] = {}
        self._path_entries: list[tuple[int, str]] = []
        self._modules_fingerprint: object = None
        self._private_names: set[str] = set()
        self._shadowed_modules: dict[str, Any] = {}  # shared modules with one of those names

    def share_packages(self) -> None:
        if str(self.lib_directory) in sys.path:
            self._private_names = packages.share_packages(self.lib_directory)

    def get_shadowed_names(self) -> set[str]:
        return self._private_names & packages.shared_names

    def activate(self) -> None:
        if ArchiveModules.active is self:
            return
        if ArchiveModules.active:
            ArchiveModules.active.deactivate()
        ArchiveModules.active = self
        for index, entry in self._path_entries:
            sys.path.insert(index, entry)
        if names := self.get_shadowed_names():
            shared_prefixes = (packages.get_shared_directory(),)
            for name, module in list(sys.modules.items()):
                if name.partition(".")[0] in names and _is_inside(module, shared_prefixes):
                    self._shadowed_modules[name] = sys.modules.pop(name)
        sys.modules.update(self._modules)
        self._modules_fingerprint = _get_modules_fingerprint()

    def deactivate(self, force_scan: bool = False) -> None:
        ArchiveModules.active = None
        if force_scan or self._modules_fingerprint != _get_modules_fingerprint():
            self._modules = {
                name: module
                for name, module in list(sys.modules.items())
                if _is_inside(module, self._prefixes)
            }
        for name in self._modules:
            sys.modules.pop(name, None)
        sys.modules.update(self._shadowed_modules)
        self._shadowed_modules = {}
        self._path_entries = [
            (index, entry)
            for index, entry in enumerate(sys.path)
            if f"{entry}{os.sep}".startswith(self._prefixes)
        ]
        for index, _ in reversed(self._path_entries):
            del sys.path[index]

    def bind_to_greenlet(self) -> None:
        sys.modules["greenlet"].getcurrent().inference_kit_archive = self
        self.activate()

    def run_handler(self, handler: Handler, data: Any, context: Any) -> Any:
        self.bind_to_greenlet()
        return handler(data, context)


class _PrivateModuleFinder:
    """An import finder that skips the shared directory if the archive has its own copy."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        archive = ArchiveModules.active
        if not archive or name.partition(".")[0] not in archive.get_shadowed_names():
            return None
        shared_directory = packages.get_shared_directory()
        entries = [entry for entry in path or sys.path if not entry.startswith(shared_directory)]
        return PathFinder.find_spec(name, entries)


def isolate_archives(resource_class: Any) -> None:
    """Patch the private methods with which AWS's PythonServiceResource loads a script.

    Checked against python_service.py of image 2.20, greenlet 3.5.1 and greenlet 3.5.6.
    """
    import greenlet

    import_handlers, make_handler = resource_class._import_handlers, resource_class._make_handler
    is_first_load = True

    def import_isolated(resource: Any, script: str) -> Any:
        nonlocal is_first_load
        root = Path(script).parents[1]
        if is_first_load:
            is_first_load = False
            _isolate_loaded_archives(resource, root)
        archive = _register_archive(root)
        try:
            return import_handlers(resource, script)
        except ImportError as error:
            if not archive.get_shadowed_names():
                raise
            # Each worker imports every script, so a failed import would break later loads.
            message = (
                "This model's archive bundles other package versions than an archive that was "
                f"loaded earlier, and they cannot be imported side by side ({error}). Package all "
                "models of a multi-model endpoint with the same versions."
            )
            return partial(_raise_usage_error, message), None, None

    def make_isolated(resource: Any, *functions: Any) -> Any:
        nonlocal is_first_load
        if is_first_load:  # this script's own import installed the patches
            is_first_load = False
            root = _find_loading_archive(resource)
            if _isolate_loaded_archives(resource, root) and root:
                # It may have imported the modules of those archives.
                functions = import_isolated(resource, str(root / "code/inference.py"))
            elif root:
                _register_archive(root)
        handler = make_handler(resource, *functions)
        archive = getattr(greenlet.getcurrent(), "inference_kit_archive", None)
        return partial(archive.run_handler, handler) if archive else handler

    def trace_switch(event: str, greenlets: tuple[Any, Any]) -> None:
        if archive := getattr(greenlets[1], "inference_kit_archive", None):
            archive.activate()
        if previous_tracer:
            previous_tracer(event, greenlets)

    resource_class._import_handlers, resource_class._make_handler = import_isolated, make_isolated
    if tfs_utils := sys.modules.get("tfs_utils"):
        onednn.patch_tfs_command(tfs_utils)
    sys.meta_path.insert(0, _PrivateModuleFinder())
    previous_tracer = greenlet.settrace(trace_switch)


def _register_archive(root: Path) -> ArchiveModules:
    """Make the archive that is being loaded the current one."""
    archive = ArchiveModules(root)
    has_lib_directory = str(archive.lib_directory) in sys.path
    archive.bind_to_greenlet()
    if has_lib_directory:
        sys.path.append(str(archive.lib_directory))  # deactivating a previous load removed it
    archive.share_packages()
    archive.deactivate(force_scan=True)
    archive.activate()  # again, now that the shadowed names are known
    importlib.invalidate_caches()
    return archive


def _list_archive_roots() -> list[Path]:
    """The container appends each archive's NAME/model/code/lib to `sys.path` as it loads it."""
    suffix = ("model", "code", "lib")
    return [path.parents[1] for path in map(Path, sys.path) if path.parts[-3:] == suffix]


def _find_loading_archive(resource: Any) -> Path | None:
    """Return the archive whose script was just imported; None for the universal script."""
    for root in _list_archive_roots()[-1:]:
        has_script = (root / "code/inference.py").is_file()
        if has_script and root.parent.name not in resource.model_handlers:
            return root
    return None


def _isolate_loaded_archives(resource: Any, excluded_root: Path | None) -> bool:
    """Isolate the archives that were loaded before the patches. Return whether there were any."""
    roots = [root for root in dict.fromkeys(_list_archive_roots()) if root != excluded_root]
    for root in roots:
        archive = ArchiveModules(root)
        archive.share_packages()
        archive.deactivate()
        if handler := resource.model_handlers.get(root.parent.name):
            resource.model_handlers[root.parent.name] = partial(archive.run_handler, handler)
    return bool(roots)


def _is_inside(module: Any, prefixes: tuple[str, ...]) -> bool:
    attributes = getattr(module, "__dict__", {})
    if isinstance(file := attributes.get("__file__"), str):
        return file.startswith(prefixes)
    # A namespace package has only directories. Iterating over __path__ would start a new search.
    directories = getattr(attributes.get("__path__"), "__dict__", {}).get("_path", ())
    return bool(directories) and all(directory.startswith(prefixes) for directory in directories)


def _get_modules_fingerprint() -> object:
    return len(sys.modules), next(reversed(sys.modules))


def _raise_usage_error(message: str, data: Any, context: Any) -> None:
    raise UsageError(message)
