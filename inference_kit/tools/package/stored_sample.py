"""The request stored by `package --sample`, the model hash it is valid for, and its header."""

from pathlib import Path

from inference_kit.errors import format_names
from inference_kit.tfs.saved_model.layout import find_saved_models
from inference_kit.tools import targets
from inference_kit.tools.archive.contents import write_manifest
from inference_kit.tools.archive.sample import (
    HASH_KEY,
    STALE_SAMPLE_MESSAGE,
    STORED_SAMPLE_PREFIX,
    build_sample_request,
    hash_models,
    is_sample_stale,
)
from inference_kit.tools.archive.sources import Source
from inference_kit.tools.batch.column_names import find_column_names
from inference_kit.tools.codegen.settings import ScriptSettings
from inference_kit.tools.export.environments import NoteCallback
from inference_kit.tools.files import Files, stage_files
from inference_kit.tools.model_records import write_record

COLUMNS_RECORD = "assets.extra/inference-kit-columns.json"


def select_sample(
    files: Files,
    sample_file: Path | None,
    source: Source,
    settings: ScriptSettings,
    note: NoteCallback,
) -> Files:
    """Return `files` with `sample_file` as the sample, or without one recorded for other models."""
    other_files = {
        name: path for name, path in files.items() if not name.startswith(STORED_SAMPLE_PREFIX)
    }
    if sample_file:
        other_files = {
            name: path for name, path in other_files.items() if not name.endswith(COLUMNS_RECORD)
        }
        return other_files | {STORED_SAMPLE_PREFIX + sample_file.suffix: sample_file}
    code = settings.code or source.code
    if code and len(other_files) < len(files) and is_sample_stale(code, source.archive_paths):
        note(STALE_SAMPLE_MESSAGE)
        return other_files
    return files


def record_sample(
    files: Files, target: targets.Target, work_directory: Path, note: NoteCallback
) -> Files:
    """Return `files` with the hash of the final models, and the column names of their sample."""
    if not any(name.startswith(STORED_SAMPLE_PREFIX) for name in files):
        return files
    stage_files(files, root := work_directory / "sampled" / "model")
    model_hash = hash_models(find_saved_models(root))
    files = files | {
        targets.MANIFEST: write_manifest(target, work_directory, {HASH_KEY: model_hash})
    }
    sample = build_sample_request(root)
    if not sample.file:  # several models, and no default
        return files
    if names := find_column_names(root, sample.body, sample.content_type, sample.signature):
        write_record(
            sample.version_directory, COLUMNS_RECORD, {"columns": {sample.signature.name: names}}
        )
        path = sample.version_directory / COLUMNS_RECORD
        files[path.relative_to(root).as_posix()] = path
        note(
            "Tables with a header are matched by name to the sample's columns: "
            f"{format_names(names)}."
        )
    return files
