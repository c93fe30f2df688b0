"""Which files of the script's folder belong in an archive."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from inference_kit.tfs.saved_model.layout import GRAPH_FILE
from inference_kit.tools.dependencies import kit, requirements
from inference_kit.tools.files import Files, files_in
from inference_kit.tools.targets import MANIFEST

# This kit and its wheels take their place.
_REPLACED = (kit.NAME, f"lib/{kit.NAME}", requirements.FILE, MANIFEST.removeprefix("code/"))
_FROM_TRAINING = re.compile(
    r"(?!lib/)(.*\.(h5|hdf5|keras|safetensors|ipynb|data-\d+-of-\d+|tfevents\..*)"
    r"|(data(sets?)?/.*|(.*/)?train[^/]*)\.(csv|tsv|parquet|jsonl|tfrecords?)(\.gz)?)",
    re.I,
)
_CONFIG = re.compile(r"(?!lib/).*\.(json|ya?ml|toml|ini|cfg)")
_CONFIG_BYTES = 1 << 16  # a larger file is data, such as a vocabulary


def own_files(code: Path, without: Collection[Path], links: Collection[Path]) -> Files:
    """The owner's files by their names in `code`, except SavedModels, `without` and `links`."""
    files = files_in(code, skip=links)
    if (code / "lib").is_dir() and code / "lib" not in links:
        # Wheels keep shared libraries in hidden folders.
        packages = files_in(code / "lib", hidden=True, skip=links)
        files |= {f"lib/{name}": path for name, path in packages.items()}
    # The container would load a SavedModel under code/ as one more model.
    models = [path.parent for path in files.values() if path.name == GRAPH_FILE]
    models = [folder for folder in models if folder != code]
    return except_under(files, [*without, *models, *(code / name for name in _REPLACED)])


def training_files(files: Files, strings: Collection[str]) -> list[str]:
    """Weights, notebooks and training tables that neither `strings` nor their configs name."""
    mentioned = {part for text in strings for part in re.split(r"[/\\]", text)}
    for name, path in files.items():
        is_config = path.name in mentioned and _CONFIG.fullmatch(name) and path.is_file()
        if is_config and path.stat().st_size < _CONFIG_BYTES:
            mentioned.update(re.findall(r"[\w.-]+", path.read_text(errors="replace")))
    return [
        name
        for name in files
        if _FROM_TRAINING.fullmatch(name)
        and not any(part in mentioned for part in PurePosixPath(name).parts)
    ]


def except_under(files: Files, unwanted: Collection[Path]) -> Files:
    """`files` without the `unwanted` files and all that is in the `unwanted` folders."""

    def place(path: Path) -> Path:  # of a link itself, not of the file that it points to
        return path.parent.resolve() / path.name

    gone = {*map(place, unwanted), *(path.resolve() for path in unwanted if path.is_dir())}
    return {
        name: path
        for name, path in files.items()
        if gone.isdisjoint((real := place(path), *real.parents))
    }
