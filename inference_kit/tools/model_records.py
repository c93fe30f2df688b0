"""JSON records in a SavedModel's assets.extra/, each valid for the model hash that it stores."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from inference_kit.tfs.saved_model.records import hash_model_files
from inference_kit.tools.files import replace_atomically

HASH_KEY = "model_hash"
TUNING_RECORD = "assets.extra/inference-kit-tuning.json"
REFERENCE_RECORD = "assets.extra/reference.json"
RANDOM_OPS_RECORD = "assets.extra/inference-kit-random-ops.json"


def write_record(directory: Path, name: str, record: Mapping[str, Any]) -> None:
    """Write `record` with the current hash. The file is replaced, since it may be a hard link."""
    content = json.dumps({**record, HASH_KEY: hash_model_files(directory)}, indent=2)
    with replace_atomically(directory / name) as file:
        file.write(f"{content}\n".encode())


def read_valid_records(directory: Path) -> dict[str, dict[str, Any]]:
    """Return the records whose hash matches the model, by their path relative to `directory`."""
    return {name: record for name, record, is_valid in _read_records(directory) if is_valid}


def find_stale_records(directory: Path) -> list[str]:
    """List the records whose hash differs. A record of 0.2.0 has no hash, and is not listed."""
    return [name for name, _, is_valid in _read_records(directory) if not is_valid]


def describe_stale_record(name: str) -> str:
    return f"{name!r} was recorded for other model files: its {HASH_KEY} does not match."


def _read_records(directory: Path) -> Iterator[tuple[str, dict[str, Any], bool]]:
    model_hash = None
    patterns = (REFERENCE_RECORD, "assets.extra/inference-kit-*.json")
    for path in sorted(path for pattern in patterns for path in directory.glob(pattern)):
        record = None
        with suppress(ValueError):  # the record's own reader reports invalid JSON
            record = json.loads(path.read_bytes())
        if isinstance(record, dict) and record.get(HASH_KEY):
            model_hash = model_hash or hash_model_files(directory)
            yield path.relative_to(directory).as_posix(), record, record[HASH_KEY] == model_hash
