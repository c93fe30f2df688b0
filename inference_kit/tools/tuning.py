"""The tuning record: the settings that `tune` selected, stored beside each SavedModel.

The field names of `ServingSettings` and `TuningRecord` are the record's JSON keys.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from inference_kit.errors import UsageError, format_value
from inference_kit.tfs.saved_model.layout import find_models
from inference_kit.tfs.saved_model.reader import read_signatures
from inference_kit.tools import model_records
from inference_kit.tools.files import read_text

TUNING_RECORD_PATH = model_records.TUNING_RECORD
EXPORTED, FROZEN, BFLOAT16 = GRAPHS = ("exported", "frozen", "bfloat16")


@dataclass(frozen=True)
class ServingSettings:
    """Serving settings. None selects the default."""

    graph: str = EXPORTED
    max_batch_size: int | None = None  # the kit's dynamic batching; TF Serving's with no script
    workers_per_vcpu: float | None = None
    calls_per_vcpu: float | None = None
    threads_per_operation: int | None = None
    onednn: bool | None = None

    def __post_init__(self) -> None:
        if self.graph not in GRAPHS:
            raise ValueError(f"graph is {format_value(self.graph)}, expected one of {GRAPHS}")
        if not isinstance(self.onednn, bool | None):
            raise ValueError(f"onednn is {format_value(self.onednn)}, expected true, false or null")
        for name in (setting.name for setting in fields(self)[1:-1]):
            value = getattr(self, name)
            types = (int, float) if name.endswith("_per_vcpu") else (int,)
            if value is not None and not (type(value) in types and 0 < value < 1e9):
                raise ValueError(f"{name} is {format_value(value)}, expected a positive number")


@dataclass(frozen=True)
class TuningRecord:
    choices: ServingSettings = field(default_factory=ServingSettings)
    choices_with_no_script: ServingSettings = field(default_factory=ServingSettings)
    requests_per_second_per_vcpu: float | None = None
    report: dict[str, Any] = field(default_factory=dict)  # informational

    def write(self, directory: Path) -> None:
        model_records.write_record(directory, TUNING_RECORD_PATH, asdict(self))


def list_version_directories(root: Path) -> list[Path]:
    return [directory for versions in find_models(root).values() for directory in versions.values()]


def supports_dynamic_batching(directories: Iterable[Path]) -> bool:
    """Whether row independence is proven for every signature that has a batch axis."""
    return all(
        signature.has_independent_rows or not signature.has_batch_axis
        for directory in directories
        for signature in read_signatures(directory).values()
    )


def read_tuning(root: Path, warn: Callable[[str], object] = lambda message: None) -> TuningRecord:
    """Return the valid part of the record in the archive at `root`. `warn` gets each omission."""
    tunings = [_read_record(directory, root, warn) for directory in list_version_directories(root)]
    if tunings and all(tuning == tunings[0] for tuning in tunings):
        return tunings[0]
    # The models were not tuned together, but a bfloat16 graph still restricts the instance type.
    has_bfloat16 = any(tuning.choices.graph == BFLOAT16 for tuning in tunings)
    return (
        TuningRecord(ServingSettings(BFLOAT16), ServingSettings(BFLOAT16))
        if has_bfloat16
        else TuningRecord()
    )


def _read_record(directory: Path, root: Path, warn: Callable[[str], object]) -> TuningRecord:
    if not (path := directory / TUNING_RECORD_PATH).exists():
        return TuningRecord()
    record_name = path.relative_to(root).as_posix()
    if TUNING_RECORD_PATH in model_records.find_stale_records(directory):
        warn(f"{model_records.describe_stale_record(record_name)} It is ignored.")
        return TuningRecord()
    try:
        record = dict(json.loads(read_text(path)))
        has_hash = bool(record.pop(model_records.HASH_KEY, None))
        for key in ("choices", "choices_with_no_script"):
            record[key] = ServingSettings(**record[key])
        if rate := record.get("requests_per_second_per_vcpu"):
            record["requests_per_second_per_vcpu"] = float(rate)
        tuning = TuningRecord(**record)
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"{format_value(record_name)} is not a valid tuning record ({error}). Correct it, or "
            "run `inference-kit tune` on the original archive again."
        ) from None
    uses_batching = tuning.choices.max_batch_size or tuning.choices_with_no_script.max_batch_size
    if has_hash or not uses_batching or supports_dynamic_batching([directory]):
        return tuning
    warn(
        f"{format_value(record_name)} has no {model_records.HASH_KEY}, and the graph does not "
        "prove that rows are independent, so its max_batch_size is ignored. If they are "
        "independent, set max_batch_size in inference.py."
    )
    return TuningRecord(
        replace(tuning.choices, max_batch_size=None),
        replace(tuning.choices_with_no_script, max_batch_size=None),
    )
