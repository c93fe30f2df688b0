"""Opens any MODEL argument: a SavedModel, a directory of versions or models, or an archive."""

import re
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from inference_kit.errors import UsageError, format_value
from inference_kit.tfs.saved_model.layout import (
    GRAPH_FILE,
    find_saved_models,
    get_model_name,
    is_version,
)
from inference_kit.tools.archive.tarball import unpack_archive
from inference_kit.tools.export import convert
from inference_kit.tools.export.environments import NoteCallback
from inference_kit.tools.export.huggingface import configs
from inference_kit.tools.files import list_files

CODE = "code"
_FORMAT_BY_SUFFIX = {
    ".pbtxt": "a graph in text format",
    ".pb": "a frozen graph",
    ".tflite": "a TensorFlow Lite model",
    ".onnx": "an ONNX model",
    ".index": "a checkpoint, which has weights and no graph",
}
# The container writes model paths into a config file without escaping them.
_UNESCAPED_CHARACTER = re.compile(r"['\\\x00-\x1f]")


@dataclass(frozen=True)
class Source:
    root: Path
    # SavedModel directory -> its version directory in the archive.
    archive_paths: dict[Path, PurePosixPath]
    is_archive: bool = False

    @property
    def models(self) -> dict[str, dict[int, Path]]:
        """Model name -> version -> directory, with the names that the container will use."""
        models: dict[str, dict[int, Path]] = {}
        for directory, archive_path in self.archive_paths.items():
            name = get_model_name(Path(archive_path.parent), Path())
            models.setdefault(name, {})[int(archive_path.name)] = directory
        return {name: dict(sorted(models[name].items())) for name in sorted(models)}

    @property
    def code(self) -> Path | None:
        """The code/ directory that came with the model, even if it is not at the root."""
        parents = [
            self.root,
            *(parent for path in self.archive_paths for parent in (path, *path.parents)),
        ]
        for directory in (parent / CODE for parent in parents if parent.is_relative_to(self.root)):
            if any(
                (directory / name).exists() for name in ("inference.py", "requirements.txt", "lib")
            ):
                return directory
        return None

    def get_member_name(self, path: Path) -> str:
        """Return the archive member name of a path under `root`."""
        version = next(
            (parent for parent in (path, *path.parents) if parent in self.archive_paths), None
        )
        relative_name = path.relative_to(version or self.root).as_posix()
        return str(self.archive_paths[version] / relative_name) if version else relative_name


@contextmanager
def open_source(
    model: Path,
    include_weights: bool = True,
    display_path: Path | None = None,
    note: NoteCallback = lambda text: None,
    export_options: convert.ExportOptions = convert.DEFAULT_OPTIONS,
) -> Iterator[Source]:
    """Export or unpack `model` if necessary. Errors name it `display_path`, if that is given.

    Without `include_weights`, only an archive's graphs, configs and script are unpacked.
    """
    if model.name == GRAPH_FILE and model.is_file():
        model = model.parent
    needs_export = convert.needs_export(model)
    if export_options != convert.DEFAULT_OPTIONS and model.exists() and not needs_export:
        raise UsageError(
            f"--custom-objects and --trust-code apply to an export; {model} needs none."
        )
    if model.is_dir() and not needs_export:
        yield _scan_directory(model.resolve(), display_path or model)
        return
    with tempfile.TemporaryDirectory(prefix="inference-kit-") as temporary_directory:
        root = Path(temporary_directory, "model").resolve()
        if needs_export:
            convert.export_model(model, root, note, export_options)
        else:
            reject_other_formats(model)
            metadata_suffixes = (GRAPH_FILE, "inference.py", *configs.CONFIG_SUFFIXES)
            unpack_archive(
                model, root, lambda name: include_weights or name.endswith(metadata_suffixes)
            )
        yield _scan_directory(root, root if needs_export else model)


def reject_other_formats(model: Path) -> None:
    if not model.exists():
        raise UsageError(
            f"{model} does not exist. MODEL must be a SavedModel, a directory of versions or "
            "models, or a local model.tar.gz."
        )
    if model.is_file() and (hint := get_export_hint(model, str(model))):
        raise UsageError(hint)
    if model.is_file() and model.suffix.lower() == ".zip" and zipfile.is_zipfile(model):
        raise UsageError(f"{model} is a zip file. Unzip it, and pass the directory.")


def get_export_hint(path: Path, name: str) -> str | None:
    """Return the remedy for a model file in a format that TF Serving cannot load."""
    if name.lower().endswith(".weights.h5"):
        return (
            f"{name} contains Keras weights and no model. Build the model, load the weights, and "
            'export a SavedModel with: model.export("export/1")'
        )
    if path.suffix.lower() in convert.KERAS_SUFFIXES:
        return (
            f"{name} is a Keras file, and TF Serving loads only SavedModels. Pass that file itself "
            "to `inference-kit package` or `export`."
        )
    if description := _FORMAT_BY_SUFFIX.get(path.suffix.lower()):
        return (
            f"{name} is {description}, and the container loads only SavedModels: directories with "
            f'a {GRAPH_FILE}. Export one with tf.saved_model.save(model, "export/1").'
        )
    return None


def get_missing_model_hint(root: Path) -> str:
    if hint := configs.get_unsupported_directory_hint(root):
        return hint
    hints = (get_export_hint(path, name) for name, path in sorted(list_files(root).items()))
    return next(filter(None, hints), 'Export one with model.export("export/1").')


def _scan_directory(root: Path, display_path: Path) -> Source:
    directories = [
        directory
        for directory in find_saved_models(root)
        if not any(part.startswith(".") for part in directory.relative_to(root).parts)
    ]
    if not directories:
        raise UsageError(f"{display_path} holds no {GRAPH_FILE}. {get_missing_model_hint(root)}")
    archive_paths: dict[Path, PurePosixPath] = {}
    for directory in directories:
        archive_path = PurePosixPath(directory.relative_to(root).as_posix())
        if outer := next((parent for parent in directory.parents if parent in archive_paths), None):
            raise UsageError(
                f"{display_path / archive_path} is a SavedModel inside another, "
                f"{display_path / outer.relative_to(root)}. Move one out, or pass the inner one."
            )
        if directory == root:
            archive_path = PurePosixPath(root.name if is_version(root.name) else "1")
        elif not is_version(directory.name):
            # The container ignores an unnumbered sibling of numbered versions.
            siblings = (other for other in directories if other.parent == directory.parent)
            if any(is_version(sibling.name) for sibling in siblings):
                continue
            archive_path /= "1"
        archive_paths[directory] = archive_path
    if conflict := next(find_name_conflicts(list(archive_paths.values())), None):
        raise UsageError(f"In {display_path}, {conflict}")
    return Source(root, archive_paths, is_archive=display_path.is_file())


def find_name_conflicts(versions: list[PurePosixPath]) -> Iterator[str]:
    """Describe each reason why TF Serving cannot load these version directories together."""
    directory_by_model: dict[str, PurePosixPath] = {}
    path_by_version: dict[tuple[PurePosixPath, int], PurePosixPath] = {}
    for path in versions:
        name = get_model_name(Path(path.parent), Path())
        if (first := directory_by_model.setdefault(name, path.parent)) != path.parent:
            yield (
                f"the directories {format_value(str(first))} and {format_value(str(path.parent))} "
                f"both give a model named {format_value(name)}. Rename one."
            )
        if (first := path_by_version.setdefault((path.parent, int(path.name)), path)) != path:
            names = f"{format_value(str(first))} and {format_value(str(path))}"
            yield f"{names} are the same version. Remove one."
        if _UNESCAPED_CHARACTER.search(str(path)):
            yield (
                f"the directory {format_value(str(path.parent))} has a quote, backslash or control "
                "character in its name, which breaks the container's model config. Rename it."
            )
