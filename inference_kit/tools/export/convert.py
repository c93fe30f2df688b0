"""Exports a Keras file or a Hugging Face directory as version 1 of a SavedModel."""

import shutil
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from inference_kit.errors import UsageError
from inference_kit.tfs.saved_model.layout import find_saved_models
from inference_kit.tools.export import environments
from inference_kit.tools.export.environments import NoteCallback
from inference_kit.tools.export.huggingface import configs

KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_VERSION = "1"


@dataclass(frozen=True)
class ExportOptions:
    trust_code: bool = False
    custom_objects: Path | None = None


DEFAULT_OPTIONS = ExportOptions()


def needs_export(model: Path) -> bool:
    """Whether `model` can be exported, and does not contain a SavedModel already."""
    if model.is_dir():
        return bool(configs.find_configs(model)) and not any(find_saved_models(model))
    return _is_keras_file(model)


def export_model(
    model: Path,
    output_directory: Path,
    note: NoteCallback,
    options: ExportOptions = DEFAULT_OPTIONS,
) -> Path:
    """Export `model` atomically into `output_directory`, and return the version directory."""
    version_directory = output_directory / _VERSION
    if version_directory.exists() or output_directory.is_file():
        existing = version_directory if version_directory.exists() else output_directory
        raise UsageError(f"{existing} exists already. Remove it, or pass another directory to -o.")
    if options.custom_objects and not _is_keras_file(model):
        raise UsageError(f"--custom-objects applies to a .keras or .h5 file, got {model}.")
    # Transformers' tf_model.h5 contains only weights; the model is its directory.
    model_configs = configs.find_configs(model.parent if model.name == "tf_model.h5" else model)
    with tempfile.TemporaryDirectory(prefix="inference-kit-") as temporary_directory:
        new_directory = Path(temporary_directory, _VERSION)
        if model_configs:
            from inference_kit.tools.export import transformers_export

            transformers_export.export_model(model_configs, new_directory, note, options.trust_code)
        elif _is_keras_file(model):
            _export_keras_file(model, new_directory, note, options)
        else:
            problem = "is neither" if model.exists() else "does not exist"
            hint = configs.get_unsupported_directory_hint(model) or ""
            raise UsageError(
                "MODEL must be a .keras or .h5 file, or a Transformers or Sentence Transformers "
                f"directory; {model} {problem}. {hint}".rstrip()
            )
        output_directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output_directory, prefix=".partial-") as partial:
            Path(shutil.move(new_directory, partial)).rename(version_directory)
    return version_directory


def _is_keras_file(path: Path) -> bool:
    name = path.name.lower()
    return path.is_file() and name.endswith(KERAS_SUFFIXES) and not name.endswith(".weights.h5")


def _export_keras_file(
    model: Path, output_directory: Path, note: NoteCallback, options: ExportOptions
) -> None:
    with model.open("rb") as file:
        is_hdf5 = file.read(len(_HDF5_MAGIC)) == _HDF5_MAGIC
    if not (is_hdf5 or zipfile.is_zipfile(model)):
        raise UsageError(
            f"{model} is corrupt or is no Keras file: expected HDF5 or zip data. It may be a Git "
            "LFS pointer. Save or download it again."
        )
    note(f"Exporting {model} as a SavedModel.")
    # Keras selects its reader by the suffix, which may not match the content.
    if model.suffix != (suffix := ".h5" if is_hdf5 else ".keras"):
        model = Path(shutil.copy(model, output_directory.with_name(model.stem + suffix)))

    def run_exporter(python_version: str | None) -> str | None:
        required_version: str | None = environments.run_program(
            environments.TENSORFLOW,
            "keras_file.export_model",
            note,
            python_version,
            path=model,
            output_directory=output_directory,
            trust_code=options.trust_code,
            custom_objects=options.custom_objects,
            other_python_versions=[] if python_version else environments.PYTHON_VERSIONS,
        )
        return required_version

    if python_version := run_exporter(None):
        note(f"A Lambda layer contains bytecode of Python {python_version}: exporting with it.")
        run_exporter(python_version)
