"""Serves an archive with one configuration after another, and measures each under load."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from inference_kit.errors import KitError, UsageError
from inference_kit.tensors.dtypes import Array
from inference_kit.tools import sizing
from inference_kit.tools.archive.sample import Sample
from inference_kit.tools.bench.load import LoadTestResult, run_load_test
from inference_kit.tools.bench.responses import parse_response_arrays
from inference_kit.tools.bench.timing import RawRequest, measure_milliseconds
from inference_kit.tools.comparison import compare_outputs, describe_deviation
from inference_kit.tools.environment import build_local_environment
from inference_kit.tools.hardware import detect_local_machine
from inference_kit.tools.local.hosting import run_host
from inference_kit.tools.local.tfs import Tfs, serve_models
from inference_kit.tools.tuning import BFLOAT16, ServingSettings, TuningRecord

_MAX_SERVER_COUNT = 2  # the best configuration and the current one
_LATENCY_ATTEMPTS = 4
_MIN_SPEEDUP = 1.03  # a smaller one is noise


@dataclass(frozen=True)
class Measurement:
    """Has either `load` or `rejection_reason`."""

    choices: ServingSettings
    load: LoadTestResult | None = None
    first_request_ms: float = 0
    rejection_reason: str | None = None


@dataclass(frozen=True)
class Objective:
    max_client_count: int
    seconds: float  # per measurement
    max_latency_ms: float | None = None  # p99

    def is_met_by(self, load: LoadTestResult) -> bool:
        return self.max_latency_ms is None or load.latencies.p99 <= self.max_latency_ms

    def is_improvement(
        self, candidate: Measurement, baseline: Measurement, min_speedup: float = _MIN_SPEEDUP
    ) -> bool:
        if candidate.load is None or baseline.load is None:
            return candidate.load is not None
        if self.is_met_by(candidate.load) and self.is_met_by(baseline.load):
            return (
                candidate.load.requests_per_second > min_speedup * baseline.load.requests_per_second
            )
        return candidate.load.latencies.p99 < baseline.load.latencies.p99


class Harness(ExitStack):
    def __init__(
        self,
        root: Path,
        initial_choices: ServingSettings,
        samples: Sequence[Sample],
        env: Mapping[str, str],
        objective: Objective,
    ) -> None:
        super().__init__()
        self.roots = {initial_choices.graph: root}  # an unpacked archive per graph variant
        self.initial_choices, self.samples = initial_choices, samples
        self.env, self.objective = env, objective
        self._expected_outputs: dict[int, dict[str, Array]] = {}  # by sample index
        self._servers: dict[object, tuple[Tfs, ExitStack]] = {}
        self.callback(self.stop_servers)

    @property
    def is_deterministic(self) -> bool:
        return len(self._expected_outputs) == len(self.samples)

    def measure_baseline(self) -> Measurement:
        """Measure the initial choices, and store the responses that all candidates must match."""
        with self._start_workers(self.initial_choices) as requests:
            first_request_ms = measure_milliseconds(lambda: self._send_sample(0, requests[0]))
            for index, request in enumerate(requests):
                self._expected_outputs[index] = self._send_sample(index, request)
            baseline = self.measure_requests(self.initial_choices, requests)
        if baseline.load is None:
            raise UsageError(f"In the baseline, {baseline.rejection_reason}. Reduce --clients.")
        for index in self._find_mismatches(baseline.load):  # such as a response with a timestamp
            del self._expected_outputs[index]
        return replace(baseline, first_request_ms=first_request_ms)

    def measure_choices(self, choices: ServingSettings) -> Measurement:
        try:
            with self._start_workers(choices) as requests:
                return self.verify_responses(self.measure_requests(choices, requests))
        except KitError as error:
            return Measurement(choices, rejection_reason=str(error))

    def measure_requests(
        self, choices: ServingSettings, requests: Sequence[RawRequest]
    ) -> Measurement:
        """Measure with the largest client count that meets the latency limit."""
        first_request_ms, objective = measure_milliseconds(requests[0].send), self.objective
        run_load_test(requests, objective.max_client_count, objective.seconds / 3)  # warm-up
        load = run_load_test(requests, objective.max_client_count, objective.seconds)
        for remaining_attempts in reversed(range(_LATENCY_ATTEMPTS)):
            if load.error_count or load.client_count == 1 or objective.is_met_by(load):
                break
            # At saturation, latency is proportional to the client count.
            ratio = 0.9 * (objective.max_latency_ms or 0) / load.latencies.p99
            client_count = max(1, int(load.client_count * ratio)) if remaining_attempts else 1
            load = run_load_test(requests, client_count, objective.seconds)
        if load.error_count:
            reason = f"{load.error_count} requests failed under load"
            return Measurement(choices, rejection_reason=reason)
        return Measurement(choices, load, first_request_ms)

    def verify_responses(self, measurement: Measurement) -> Measurement:
        """Reject `measurement` if its responses under load differ from the baseline's."""
        if measurement.load and not self.is_lower_precision(measurement.choices):
            for mismatch in self._find_mismatches(measurement.load).values():
                reason = f"a response differs from the baseline: {mismatch}"
                return Measurement(measurement.choices, rejection_reason=reason)
        return measurement

    def describe_deviations(self, load: LoadTestResult) -> Iterator[str]:
        """Describe how far the responses in `load` deviate from the baseline's."""
        for index, expected in self._expected_outputs.items():
            actual = parse_response_arrays(load.responses[index])
            for name, array in expected.items():
                if name not in actual or actual[name].shape != array.shape:
                    deviation = "the number of values changed"
                else:
                    deviation = describe_deviation(actual[name], array)
                yield f"{name or 'response'!r} of sample {index + 1}: {deviation}"

    def is_lower_precision(self, choices: ServingSettings) -> bool:
        return choices.graph == BFLOAT16 != self.initial_choices.graph

    def get_server(self, choices: ServingSettings, has_script: bool = True) -> Tfs:
        """Return a running TF Serving for `choices`, from a least-recently-used cache."""
        server_choices = replace(choices, max_batch_size=None) if has_script else choices
        variables = sizing.build_no_script_variables(detect_local_machine(), server_choices)
        key = choices.graph, frozenset(variables.items())
        if key not in self._servers:
            while len(self._servers) >= _MAX_SERVER_COUNT:
                self._servers.pop(next(iter(self._servers)))[1].close()
            env, stack = build_local_environment({**variables, **self.env}), ExitStack()
            server = stack.enter_context(serve_models(self.roots[choices.graph], env))
            self._servers[key] = server, stack
        self._servers[key] = self._servers.pop(key)
        return self._servers[key][0]

    def stop_servers(self) -> None:
        while self._servers:
            self._servers.popitem()[1][1].close()

    def _send_sample(self, index: int, request: RawRequest) -> dict[str, Array]:
        try:
            return parse_response_arrays(request.send())
        except KitError as error:
            name = self.samples[index].file or "a synthetic request; pass a real one as --sample"
            raise UsageError(f"The endpoint rejected {name}. {error}") from None

    def _find_mismatches(self, load: LoadTestResult) -> dict[int, str]:
        return {
            index: mismatch
            for index, expected in self._expected_outputs.items()
            if (mismatch := compare_outputs(parse_response_arrays(load.responses[index]), expected))
        }

    @contextmanager
    def _start_workers(self, choices: ServingSettings) -> Iterator[list[RawRequest]]:
        root, server = self.roots[choices.graph], self.get_server(choices)
        env = build_local_environment(self.env, root=root, tuning=TuningRecord(choices))
        with run_host(root, [server], self.samples[0].model, env=env) as host:
            yield [
                RawRequest(host.port, sample.body, sample.content_type) for sample in self.samples
            ]
