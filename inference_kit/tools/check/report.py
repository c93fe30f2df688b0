"""Runs the static rules and the live check on one archive, and formats the result."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from inference_kit.errors import UsageError
from inference_kit.tools import model_records, targets
from inference_kit.tools.check import Finding, run_static_checks, unpack_temporarily
from inference_kit.tools.check.layout import REPACKAGE_COMMAND, find_served_directories
from inference_kit.tools.check.live_types import CheckResult, LiveCheckOptions
from inference_kit.tools.tuning import read_tuning

_PREDICTION_KEYS = ("model", "signature", "compared", "verdict")


@dataclass(frozen=True)
class Report:
    target: targets.Target | None
    result: CheckResult

    @property
    def fault_count(self) -> int:
        return sum(finding.is_fault for finding in self.result.findings)

    def format_lines(self) -> Iterator[str]:
        for finding in self.result.findings:
            severity = "fault" if finding.is_fault else "warning"
            yield f"{severity} [{finding.rule}] {finding.problem}\n  Fix: {finding.fix}"
        for result in self.result.predictions:
            yield f"ok: {result.model!r} responded through {result.signature!r}, {result.verdict}."
        yield from (f"not checked: {description}" for description in self.result.skipped_checks)
        if self.result.skip_reason:
            yield f"No prediction was made: {self.result.skip_reason}"
        yield f"{self.fault_count or 'No'} fault{'s' * (self.fault_count != 1)} for {self.target}."

    def to_json(self) -> dict[str, Any]:
        return {
            "ok": not self.fault_count,
            "image": self.target and {"version": self.target.version, "arch": self.target.arch},
            "findings": [asdict(finding) for finding in self.result.findings],
            "predictions": [
                {key: getattr(prediction, key) for key in _PREDICTION_KEYS}
                for prediction in self.result.predictions
            ],
            "not_checked": self.result.skipped_checks,
            "skipped": self.result.skip_reason,
        }


def check_archive(
    archive: Path,
    options: LiveCheckOptions | None,
    note: Callable[[str], object],
    env: Mapping[str, str] | None = None,
    version: str | None = None,
    arch: str | None = None,
    allow_random: bool = False,
) -> Report:
    """If `options` is None, apply only the static rules and run no code of the archive."""
    with unpack_temporarily(archive, include_weights=options is not None) as root:
        target = targets.resolve_target(version, arch, targets.read_archive_target(root))
        findings = [
            *run_static_checks(root, target, env or {}, allow_random),
            *_check_records(root),
        ]
        if warning := targets.get_end_of_patch_warning(target):
            problem, _, fix = warning.partition(". ")
            findings.append(Finding("image-end-of-patch", f"{problem}.", fix, is_fault=False))
        if options is None:
            result = CheckResult(skip_reason="--static was given.")
        elif any(finding.is_fault for finding in findings):
            result = CheckResult(skip_reason="fix the faults first.")
        else:
            from inference_kit.tools.check.live import check_endpoint  # needs the [local] extra

            result = check_endpoint(root, target, env or {}, options, note)
    result.findings[:0] = findings
    return Report(target, result)


def _check_records(root: Path) -> Iterator[Finding]:
    messages = [
        f"{model_records.describe_stale_record(f'{name}/{record_name}')} It is ignored."
        for directory, name in find_served_directories(root).items()
        for record_name in model_records.find_stale_records(directory)
    ]
    fix = f"{REPACKAGE_COMMAND} drops a stale record; `tune` or a new export writes a valid one."
    try:
        read_tuning(root, messages.append)
    except UsageError as error:
        yield Finding("invalid-record", str(error), "Correct or remove the file.")
    yield from (Finding("stale-record", message, fix, False) for message in dict.fromkeys(messages))
