"""A greedy search: each candidate changes one setting of the best configuration so far."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from inference_kit.errors import KitError
from inference_kit.tfs.saved_model.reader import LAYER_NORM_OPERATIONS, read_operation_names
from inference_kit.tools import sizing
from inference_kit.tools.archive.script import read_script
from inference_kit.tools.files import list_files, stage_files
from inference_kit.tools.hardware import detect_local_machine
from inference_kit.tools.local.tfs import BINARY
from inference_kit.tools.optimize.rewriting import RewriteError, rewrite_model
from inference_kit.tools.tune.harness import Harness, Measurement
from inference_kit.tools.tune.no_script import measure_without_script
from inference_kit.tools.tuning import (
    BFLOAT16,
    ServingSettings,
    list_version_directories,
    supports_dynamic_batching,
)

STEP_COUNT = 8  # calls of `report_progress`
_BATCH_SIZES = (8, 32, 256)


@dataclass
class SearchResult:
    baseline: Measurement
    best: Measurement
    candidates: list[tuple[str, Measurement]] = field(default_factory=list)
    bfloat16_deviations: list[str] = field(default_factory=list)
    no_script: Measurement | None = None
    is_real_server: bool = True  # the embedded server's timings are not TF Serving's


class Search:
    def __init__(self, harness: Harness, temporary_directory: Path) -> None:
        self._harness, self._temporary_directory = harness, temporary_directory
        self._root = harness.roots[harness.initial_choices.graph]
        self._machine = detect_local_machine()
        placeholder = Measurement(harness.initial_choices)
        self._result = SearchResult(placeholder, placeholder)

    def find_best_choices(
        self, bfloat16: bool, report_progress: Callable[[str], object]
    ) -> SearchResult:
        harness, result = self._harness, self._result
        report_progress("measuring the baseline")
        result.best = harness.measure_baseline()
        result.candidates.append(("defaults", result.best))
        result.is_real_server = harness.get_server(self._best_choices).implementation == BINARY
        is_float32 = self._best_choices.graph != BFLOAT16
        for name, try_step, is_applicable in [
            ("bfloat16", self._try_bfloat16, bfloat16 and is_float32),
            ("batch sizes", self._try_batch_sizes, True),
            ("oneDNN", self._try_onednn, result.is_real_server),
            ("workers and calls", self._try_concurrency, result.is_real_server),
            ("threads", self._try_single_thread, result.is_real_server and self._machine.vcpus > 1),
        ]:
            report_progress(f"trying {name}")
            if is_applicable:
                try_step()
        report_progress("confirming the result")
        self._confirm_best_choices()
        report_progress("trying no script")
        if result.is_real_server:
            result.no_script = measure_without_script(harness, self._best_choices)
        return result

    @property
    def _best_choices(self) -> ServingSettings:
        return self._result.best.choices

    def _try_choices(self, label: str, choices: ServingSettings) -> None:
        if choices != self._best_choices:
            self._add_candidate(label, self._harness.measure_choices(choices))

    def _add_candidate(self, label: str, measurement: Measurement) -> None:
        self._result.candidates.append((label, measurement))
        if self._harness.objective.is_improvement(measurement, self._result.best):
            self._result.best = measurement

    def _reject_candidate(self, label: str, reason: str) -> None:
        self._add_candidate(label, Measurement(self._best_choices, rejection_reason=reason))

    def _try_bfloat16(self) -> None:
        harness, root = self._harness, self._temporary_directory / BFLOAT16 / "model"
        try:
            if not self._machine.has_bfloat16:
                raise RewriteError("this machine's processor does not support it")
            stage_files(list_files(self._root, include_hidden=True), root)
            directory = root / harness.samples[0].version_directory.relative_to(self._root)
            deviations = rewrite_model(directory, bfloat16=True)
            harness.roots[BFLOAT16] = root
            choices = replace(self._best_choices, graph=BFLOAT16, onednn=True)
            measurement = harness.measure_choices(choices)
            if measurement.load:
                deviations += harness.describe_deviations(measurement.load)
        except (KitError, ValueError) as error:
            self._reject_candidate("bfloat16", str(error))
        else:
            self._result.bfloat16_deviations = deviations
            self._add_candidate("bfloat16", measurement)

    def _try_batch_sizes(self) -> None:
        if reason := self._find_batching_incompatibility():
            self._reject_candidate("dynamic batching", reason)
            return
        for size in _BATCH_SIZES:
            # A batch of 256 rows is worth its memory only if rows are small.
            if size <= 32 or all(len(sample.body) < 1 << 16 for sample in self._harness.samples):
                choices = replace(self._best_choices, max_batch_size=size)
                self._try_choices(f"max_batch_size: {size}", choices)

    def _find_batching_incompatibility(self) -> str | None:
        script = read_script(self._root)
        if not script.uses_kit:
            return "the script does not use inference_kit"
        if "max_batch_size" in script.options:
            return "the script sets max_batch_size"
        if not self._harness.samples[0].signature.has_batch_axis:
            return "an input or output has no variable batch axis"
        # One environment variable applies to every model in the archive.
        if not supports_dynamic_batching(list_version_directories(self._root)):
            return (
                "the graph does not prove that rows are independent and calls have no effects; "
                "if they are independent, set max_batch_size in inference.py"
            )
        return None

    def _try_onednn(self) -> None:
        if self._best_choices.graph == BFLOAT16:  # bfloat16 kernels are oneDNN's
            return
        self._try_choices("oneDNN: off", replace(self._best_choices, onednn=False))
        # The samples do not cover every signature, so do not enable a fusion that is known to
        # change results; see sizing.DEFAULT_CHOICES.
        directories = list_version_directories(self._root)
        if not any(
            read_operation_names(directory) >= LAYER_NORM_OPERATIONS for directory in directories
        ):
            self._try_choices("oneDNN: on", replace(self._best_choices, onednn=True))

    def _try_concurrency(self) -> None:
        worker_counts = {sizing.compute_worker_count(self._machine, self._best_choices)}
        for workers_per_vcpu in (1, 0.25):
            choices = replace(self._best_choices, workers_per_vcpu=workers_per_vcpu)
            if (count := sizing.compute_worker_count(self._machine, choices)) not in worker_counts:
                worker_counts.add(count)
                self._try_choices(f"workers: {count}", choices)
        call_counts = set()
        for calls_per_vcpu in (0.5, 1, 2):
            choices = replace(self._best_choices, calls_per_vcpu=calls_per_vcpu)
            if (
                count := sizing.compute_concurrent_calls(self._machine, choices)
            ) not in call_counts:
                call_counts.add(count)
                self._try_choices(f"concurrent calls: {count}", choices)

    def _try_single_thread(self) -> None:
        choices = replace(self._best_choices, threads_per_operation=1)
        self._try_choices("threads per operation: 1", choices)

    def _confirm_best_choices(self) -> None:
        """Measure both again from a cold start: the best of many measurements is biased upward."""
        harness, result = self._harness, self._result
        harness.stop_servers()
        confirmed = result.baseline = harness.measure_baseline()
        if self._best_choices != harness.initial_choices:
            harness.stop_servers()
            confirmed = harness.measure_choices(self._best_choices)
        is_faster = harness.objective.is_improvement(confirmed, result.baseline, 1)
        result.best = confirmed if is_faster else result.baseline
