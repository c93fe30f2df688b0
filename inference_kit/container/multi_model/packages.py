"""One copy of inference_kit and of each installed package, for all archives that bundle it.

Packages are copied to a temporary directory, because SageMaker may delete an unloaded archive.
"""

import os
import shutil
import sys
import tempfile
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from inference_kit.runtime import threads

# inference_kit accepts a range of versions of these, so the first copy serves all archives.
KIT_PACKAGES = {
    *("inference_kit", "google_crc32c", "isal", "numpy", "orjson", "pillow"),
    *("cykooz_resizer", "pybase64", "pysimdjson", "simplejpeg"),
}

shared_names: set[str] = set()  # top-level modules
_shared_hashes: dict[str, set[str]] = {}  # of each shared package's files


def get_shared_directory() -> str:
    return _create_temporary_directory().name


def share_packages(lib_directory: Path) -> set[str]:
    """Share the packages in `lib_directory`. Return the top-level modules that stay private."""
    shared_entry, lib_entry = get_shared_directory(), str(lib_directory)
    if shared_entry not in sys.path:
        sys.path.insert(sys.path.index(lib_entry), shared_entry)
    sys.path[:] = [entry for entry in sys.path if entry != lib_entry]
    sys.path.insert(sys.path.index(shared_entry) + 1, lib_entry)
    private_names = threads.run_blocking(_copy_packages, lib_directory, Path(shared_entry))
    sys.path_importer_cache.pop(shared_entry, None)
    # Modules that are already imported must find their submodules and data files in the copy.
    for module in list(sys.modules.values()):
        attributes = getattr(module, "__dict__", {})
        file = attributes.get("__file__")
        if isinstance(file, str) and file.startswith(lib_entry + os.sep):
            copy = shared_entry / Path(file).relative_to(lib_directory)
            if copy.exists():
                attributes["__file__"] = str(copy)
                if isinstance(attributes.get("__path__"), list):
                    attributes["__path__"][:] = [str(copy.parent)]
    return private_names


def _copy_packages(lib_directory: Path, shared_directory: Path) -> set[str]:
    kit_files = (lib_directory / "inference_kit").rglob("*.py")
    files = {"inference_kit": [path.relative_to(lib_directory) for path in kit_files]}
    hashes: dict[str, set[str]] = {"inference_kit": set()}
    for package in metadata.distributions(path=[str(lib_directory)]):
        name = package.name.lower().replace("-", "_")
        records = [file for file in package.files or () if ".." not in file.parts]
        records = [file for file in records if file.suffix != ".pyc"]
        hashes[name] = {
            file.hash.value for file in records if file.hash and ".dist-info" not in file.parts[0]
        }
        files[name] = list(map(Path, records))
    # Packages import each other, so if one differs from its shared copy, none is shared.
    user_packages = files.keys() - KIT_PACKAGES
    if any(_shared_hashes.get(name, hashes[name]) != hashes[name] for name in user_packages):
        files = {name: paths for name, paths in files.items() if name in KIT_PACKAGES}
    for name, paths in files.items():
        if paths and name not in _shared_hashes:
            for path in paths:
                _link_or_copy(lib_directory / path, shared_directory / path)
            _shared_hashes[name] = hashes[name]
    names = {path.parts[0].partition(".")[0] for paths in files.values() for path in paths}
    shared_names.update(names)
    return {path.name.partition(".")[0] for path in lib_directory.glob("*")} - names


def _link_or_copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, destination)
    except (FileExistsError, FileNotFoundError):
        pass
    except OSError:  # a different file system
        with suppress(FileNotFoundError):
            shutil.copy(source, destination)


@cache
def _create_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="inference-kit-packages-")
