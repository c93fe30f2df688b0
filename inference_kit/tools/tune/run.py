"""Writes a tuned copy of an archive."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from inference_kit.errors import UsageError
from inference_kit.tfs.saved_model.layout import find_saved_models
from inference_kit.tools import sizing, targets
from inference_kit.tools.archive import sources, tarball
from inference_kit.tools.archive.sample import HASH_KEY, build_sample_request, hash_models
from inference_kit.tools.files import list_files, replace_atomically
from inference_kit.tools.hardware import detect_local_machine
from inference_kit.tools.local.processes import create_temporary_directory
from inference_kit.tools.package.build import validate_output_path
from inference_kit.tools.tune import report, search
from inference_kit.tools.tune.harness import Harness, Objective
from inference_kit.tools.tuning import (
    ServingSettings,
    TuningRecord,
    list_version_directories,
    read_tuning,
)

STEP_COUNT = search.STEP_COUNT + 2


def tune_archive(
    archive: Path,
    output_path: Path,
    sample_paths: Sequence[Path],
    env: Mapping[str, str],
    objective: Objective,
    bfloat16: bool,
    report_progress: Callable[[str], object],
) -> list[str]:
    """Write `output_path` and return the report's lines. Call `report_progress` once per step."""
    validate_output_path(archive, output_path)
    with create_temporary_directory() as temporary_directory:
        report_progress("unpacking")
        root = _unpack_archive(archive, temporary_directory / "model")
        samples = [build_sample_request(root, env, path) for path in sample_paths]
        samples = samples or [build_sample_request(root, env, row_count=1)]
        defaults = sizing.apply_default_choices(
            ServingSettings(read_tuning(root).choices.graph), root
        )
        with Harness(root, defaults, samples, env, objective) as harness:
            tuner = search.Search(harness, temporary_directory)
            result = tuner.find_best_choices(bfloat16, report_progress)
        assert result.best.load
        if not objective.is_met_by(result.best.load):
            raise UsageError(
                f"No configuration meets --max-latency-ms {objective.max_latency_ms:g}: the best "
                f"p99 with one client is {result.best.load.latencies.p99:.1f} ms. Increase the "
                "limit, or tune on a larger machine."
            )
        report_progress("packing")
        tuned_root, tuning = harness.roots[result.best.choices.graph], _build_tuning(result)
        for directory in list_version_directories(tuned_root):
            tuning.write(directory)
        _transfer_sample_hash(root, tuned_root)
        tarball.write_archive(list_files(tuned_root, include_hidden=True), output_path)
    return report.format_report(result, objective)


def _unpack_archive(archive: Path, root: Path) -> Path:
    sources.reject_other_formats(archive)
    if archive.is_file():
        tarball.unpack_archive(archive, root)
    if not (root / "code/inference.py").is_file():
        raise UsageError(
            f"{archive} is not an archive with code/inference.py. Build one with `inference-kit "
            "package` and tune that; `package --no-script` removes the script afterwards."
        )
    return root


def _transfer_sample_hash(root: Path, tuned_root: Path) -> None:
    """Keep a stored sample valid after the conversion to bfloat16, which changes the model hash."""
    manifest = targets.read_manifest(root / targets.MANIFEST)
    if root != tuned_root and manifest.get(HASH_KEY) == hash_models(find_saved_models(root)):
        manifest = {**manifest, HASH_KEY: hash_models(find_saved_models(tuned_root))}
        with replace_atomically(tuned_root / targets.MANIFEST) as file:
            file.write(f"{json.dumps(manifest)}\n".encode())


def _build_tuning(result: search.SearchResult) -> TuningRecord:
    choices, load, no_script = result.best.choices, result.best.load, result.no_script
    assert load
    rate = round(load.requests_per_second / detect_local_machine().vcpus, 2)
    return TuningRecord(
        choices,
        no_script.choices if no_script and no_script.load else ServingSettings(choices.graph),
        rate if result.is_real_server else None,
        report.build_record_report(result),
    )
