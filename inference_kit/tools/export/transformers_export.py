"""Exports a Hugging Face model directory, with the predictions of its reference pipeline."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from inference_kit.errors import UsageError
from inference_kit.tfs.saved_model.records import hash_model_files
from inference_kit.tools.export import environments
from inference_kit.tools.export.environments import PYTORCH, TENSORFLOW, TORCH, NoteCallback
from inference_kit.tools.export.huggingface import image_processor, pooling, tasks, tokenizer
from inference_kit.tools.export.huggingface.architectures import parse_encoder_config
from inference_kit.tools.export.huggingface.configs import (
    EXTRA_ASSETS_DIRECTORY,
    SAFETENSORS,
    TOKENIZER_CONFIG,
    ModelConfigs,
)
from inference_kit.tools.files import stage_files

REFERENCE_FILE = f"{EXTRA_ASSETS_DIRECTORY}/reference.json"
# Subsets of the exporter environments, so that each version is pinned in one place.
ENCODER_REQUIREMENTS = (
    *(name for name in TENSORFLOW if name.startswith(("tensorflow", "numpy"))),
    "safetensors",
)
TOKENIZER_REQUIREMENTS = tuple(
    name for name in PYTORCH if not name.startswith(("torch", "sentence-transformers"))
)
_TENSORFLOW_FILES = ("tf_model.h5", "tf_model.h5.index.json")
_PICKLE_FILES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_LFS_POINTER = b"version https://git-lfs"
# The keys of tokenizer_config.json that the generated script applies by itself.
_SCRIPT_TOKENIZER_KEYS = {"model_max_length", "max_len", "split_special_tokens", "truncation_side"}


def export_model(
    configs: ModelConfigs,
    output_directory: Path,
    note: NoteCallback,
    trust_code: bool,
    force_tracing: bool = False,
) -> None:
    """Write the SavedModel. `force_tracing` selects the tracing exporter, for benchmarks."""
    task = _validate_configs(configs)
    is_direct = parse_encoder_config(configs.model) is not None and not force_tracing
    with (
        _convert_to_safetensors(configs, task, note, trust_code) as source_directory,
        tempfile.TemporaryDirectory(prefix="inference-kit-") as temporary_directory,
    ):
        tensors_path = Path(temporary_directory, "tensors.npz")
        tokenizer_path = Path(temporary_directory, tokenizer.TOKENIZER_FILE)
        note(f"Running {configs.architecture} in PyTorch to record reference predictions.")
        record = _record_predictions(
            source_directory, note, tensors_path=tensors_path, tokenizer_path=tokenizer_path
        )
        note(f"{'Building' if is_direct else 'Tracing'} its graph for the {task} template.")
        environments.run_program(
            ENCODER_REQUIREMENTS if is_direct else TENSORFLOW,
            "encoder_model.export_model" if is_direct else "transformers_graph.export_model",
            note,
            source_directory=source_directory,
            tensors_path=tensors_path,
            output_directory=output_directory,
        )
        store_extras(configs, record, tokenizer_path, output_directory)


def store_extras(
    configs: ModelConfigs, record: dict[str, Any], tokenizer_path: Path, output_directory: Path
) -> None:
    """Copy the configs and the tokenizer into the SavedModel, and write reference.json."""
    paths = {str(path.relative_to(configs.directory)): path for path in configs.list_files()}
    if tokenizer_path.exists():
        paths[tokenizer.TOKENIZER_FILE] = tokenizer_path
    for name, path in paths.items():
        (output_directory / EXTRA_ASSETS_DIRECTORY / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, output_directory / EXTRA_ASSETS_DIRECTORY / name)
    content = json.dumps({"model_hash": hash_model_files(output_directory), **record})
    (output_directory / REFERENCE_FILE).write_text(content + "\n", encoding="utf-8", newline="\n")


def compute_reference_predictions(
    configs: ModelConfigs, requests: list[list[Any]] | None, note: NoteCallback
) -> Any:
    """Run the reference pipeline on `requests`, or on the kit's samples if it is None."""
    task = tasks.detect_task(configs)
    with (
        _convert_to_safetensors(configs, task, note, trust_code=False) as source_directory,
        tempfile.TemporaryDirectory(prefix="inference-kit-") as temporary_directory,
    ):
        path = Path(temporary_directory, "requests.json")
        path.write_text(json.dumps(requests), encoding="utf-8")
        return _record_predictions(source_directory, note, requests_path=path if requests else None)


def build_tokenizer_json(configs: ModelConfigs, note: NoteCallback) -> bytes:
    """Return a tokenizer.json that tokenizes as Transformers does for this directory.

    Transformers overrides the saved tokenizer.json with tokenizer_config.json, for example with
    do_lower_case. The file in an export already includes those settings.
    """
    has_overrides = bool(configs.read_config(TOKENIZER_CONFIG).keys() - _SCRIPT_TOKENIZER_KEYS)
    is_export = configs.directory.name == EXTRA_ASSETS_DIRECTORY
    if configs.get_path(tokenizer.TOKENIZER_FILE).is_file() and (is_export or not has_overrides):
        return configs.get_path(tokenizer.TOKENIZER_FILE).read_bytes()
    _validate_tokenizer_files(configs)
    with tempfile.TemporaryDirectory(prefix="inference-kit-") as temporary_directory:
        output_path = Path(temporary_directory, tokenizer.TOKENIZER_FILE)
        environments.run_program(
            TOKENIZER_REQUIREMENTS,
            "tokenizer_file.convert_tokenizer",
            note,
            source_directory=configs.model_directory,
            output_path=output_path,
        )
        return output_path.read_bytes()


def _record_predictions(source_directory: Path, note: NoteCallback, **paths: Any) -> Any:
    function = "pipelines.record_predictions"
    return environments.run_program(
        PYTORCH, function, note, source_directory=source_directory, **paths
    )


def _validate_configs(configs: ModelConfigs) -> str:
    """Return the task. Reject unsupported settings before any environment is installed."""
    task = tasks.detect_task(configs)
    tasks.validate_model_config(configs, task)
    if task in tasks.IMAGE_TASKS:
        image_processor.get_handler_options(configs)
        return task
    _validate_tokenizer_files(configs)
    tokenizer.validate_tokenizer_config(configs)
    if task == tasks.EMBEDDINGS:
        pooling.read_pooling(configs)
    else:
        tasks.get_activation(configs, task)
    return task


def _validate_tokenizer_files(configs: ModelConfigs) -> None:
    # Without these files, Transformers silently creates an empty tokenizer.
    if not any(
        configs.get_path(name).is_file()
        for name in (tokenizer.TOKENIZER_FILE, *tokenizer.VOCABULARIES)
    ):
        raise UsageError(
            f"{configs.directory} has no {tokenizer.TOKENIZER_FILE} and no vocabulary. Save the "
            "tokenizer in that directory with tokenizer.save_pretrained(DIRECTORY)."
        )


@contextmanager
def _convert_to_safetensors(
    configs: ModelConfigs, task: str, note: NoteCallback, trust_code: bool
) -> Iterator[Path]:
    """Yield the model directory, or a temporary copy in which all weights are safetensors."""
    directories = [configs.model_directory]
    if task == tasks.EMBEDDINGS:
        directories += [dense.directory for dense in pooling.read_pooling(configs).dense]
    formats = {directory: _detect_weights_format(directory) for directory in directories}
    for directory, file_names in formats.items():
        if file_names is _PICKLE_FILES and not trust_code:
            raise UsageError(
                f"{directory} has its weights only in {_PICKLE_FILES[0]}, and loading a pickle can "
                "execute code. Download model.safetensors, or pass --trust-code to `export` or "
                "`package` if you trust the file."
            )
    if all(file_names is SAFETENSORS for file_names in formats.values()):
        yield configs.directory
        return
    with tempfile.TemporaryDirectory(prefix="inference-kit-") as temporary_directory:
        copy = Path(temporary_directory, "model")
        module_directories = {configs.directory, *(directory for _, directory in configs.modules)}
        paths = (path for directory in module_directories for path in directory.glob("*"))
        stage_files({str(p.relative_to(configs.directory)): p for p in paths if p.is_file()}, copy)
        for directory, file_names in formats.items():
            if file_names is _PICKLE_FILES:
                subdirectory = copy / directory.relative_to(configs.directory)
                environments.run_program(
                    PYTORCH, "weights.convert_pickle", note, directory=subdirectory
                )
            elif file_names is _TENSORFLOW_FILES:
                requirements = (*TENSORFLOW, TORCH)
                environments.run_program(
                    requirements, "weights.convert_tensorflow", note, directory=copy
                )
        yield copy


def _detect_weights_format(directory: Path) -> tuple[str, str]:
    """Return the file names of the first checkpoint format that `directory` contains."""
    for file_names in (SAFETENSORS, _TENSORFLOW_FILES, _PICKLE_FILES):
        for path in filter(Path.is_file, (directory / name for name in file_names)):
            with path.open("rb") as file:
                if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                    raise UsageError(f"{path} is a Git LFS pointer. Fetch it with: git lfs pull")
            return file_names
    raise UsageError(
        f"{directory} has no {SAFETENSORS[0]}, {_TENSORFLOW_FILES[0]} or {_PICKLE_FILES[0]}. "
        "Download the weights, or save them with model.save_pretrained(DIRECTORY)."
    )
