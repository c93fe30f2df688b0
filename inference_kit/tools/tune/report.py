"""Formats a search result for the tuning record and for the terminal."""

from typing import Any

from inference_kit.tools import sizing
from inference_kit.tools.hardware import detect_local_machine
from inference_kit.tools.tune.harness import Measurement, Objective
from inference_kit.tools.tune.search import SearchResult
from inference_kit.tools.tuning import ServingSettings

_COLUMN_TITLES = {
    "requests_per_second": "requests/s",
    "p50_ms": "p50 ms",
    "p99_ms": "p99 ms",
    "first_request_ms": "first ms",
    "clients": "clients",
}
_EMBEDDED_SERVER_NOTE = (
    "tensorflow_model_server is not on PATH, so these are timings of the embedded server, which "
    "has a higher cost per call. oneDNN, workers, concurrent calls, threads, no script and the "
    "throughput for auto scaling could not be measured."
)
_NO_SCRIPT_LIMITS = (
    "You would lose request formats other than JSON and CSV, response formats other than JSON, "
    "shape and integer range validation, error lines, the request log and your script's code."
)


def build_record_report(result: SearchResult) -> dict[str, Any]:
    report: dict[str, Any] = {
        "vcpus": detect_local_machine().vcpus,
        "server": "tensorflow_model_server" if result.is_real_server else "embedded",
        "before": _summarize_measurement(result.baseline),
        "after": _summarize_measurement(result.best),
        "tried": {label: _summarize_measurement(value) for label, value in result.candidates},
    }
    if result.bfloat16_deviations:
        report["bfloat16_moved"] = result.bfloat16_deviations
    return report


def format_report(result: SearchResult, objective: Objective) -> list[str]:
    lines = [
        " " * 26 + "".join(f"   {title}" for title in _COLUMN_TITLES.values()),
        *(_format_row(label, measurement) for label, measurement in result.candidates),
        "",
        _format_row("before", result.baseline, is_cold_start=True),
        _format_row("after", result.best, is_cold_start=True),
        "",
        f"Selected: {_describe_choices(result.best.choices)}.",
    ]
    if result.bfloat16_deviations:
        lines.append("Deviation of bfloat16 from float32, on synthetic inputs and the samples:")
        lines += [f"  {line}" for line in result.bfloat16_deviations]
    if not result.is_real_server:
        return [*lines, _EMBEDDED_SERVER_NOTE]
    return [*lines, _describe_no_script(result, objective)]


def _summarize_measurement(measurement: Measurement) -> dict[str, Any]:
    if (load := measurement.load) is None:
        return {"not_used": measurement.rejection_reason}
    values = (
        load.requests_per_second,
        load.latencies.median,
        load.latencies.p99,
        measurement.first_request_ms,
    )
    rounded_values = (round(value, 1) for value in values)
    return dict(zip(_COLUMN_TITLES, (*rounded_values, load.client_count), strict=True))


def _format_row(label: str, measurement: Measurement, is_cold_start: bool = False) -> str:
    if measurement.load is None:
        return f"{label:26}not used: {measurement.rejection_reason}"
    values = _summarize_measurement(measurement)
    if not is_cold_start:
        values["first_request_ms"] = "-"
    cells = (f"{values[key]:>{len(title) + 3}}" for key, title in _COLUMN_TITLES.items())
    return f"{label:26}{''.join(cells)}"


def _describe_choices(choices: ServingSettings) -> str:
    machine = detect_local_machine()
    worker_count = sizing.compute_worker_count(machine, choices)
    parts = [f"{worker_count} worker{'s' * (worker_count > 1)} on {machine.vcpus} vCPUs"]
    if choices.graph == "bfloat16":
        parts.append("bfloat16")
    if choices.max_batch_size:
        parts.append(f"max_batch_size {choices.max_batch_size}")
    if choices.calls_per_vcpu:
        parts.append(f"{sizing.compute_concurrent_calls(machine, choices)} concurrent calls")
    if choices.onednn is not None:
        parts.append(f"oneDNN {'on' if choices.onednn else 'off'}")
    if choices.threads_per_operation:
        parts.append(f"{choices.threads_per_operation} thread per operation")
    return ", ".join(parts)


def _describe_no_script(result: SearchResult, objective: Objective) -> str:
    no_script = result.no_script
    assert no_script and result.best.load
    if no_script.load is None:
        return f"The script is required: {no_script.rejection_reason}."
    speedup = no_script.load.requests_per_second / result.best.load.requests_per_second
    ratio = f"{speedup:.2f} times the throughput"
    if not objective.is_improvement(no_script, result.best):
        return f"Serving with no script is not faster: {ratio}."
    batching_note = " One invalid request would fail its whole batch."
    return (
        f"Serving with no script is faster: {ratio}, excluding the container's JavaScript. "
        f"{_NO_SCRIPT_LIMITS}{batching_note if no_script.choices.max_batch_size else ''} "
        "Run `inference-kit package --no-script` on the tuned archive to build it."
    )
