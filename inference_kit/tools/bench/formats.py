"""Measures each request format on an archive's endpoint, and on the JSON baseline."""

import json
import shutil
import statistics
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from inference_kit.codecs import media
from inference_kit.container.warm_up import generate_synthetic_requests
from inference_kit.errors import InternalError
from inference_kit.runtime.scope import STAGES
from inference_kit.tensors.signature import Signature
from inference_kit.tfs.saved_model.layout import find_models
from inference_kit.tools.bench.load import LoadTestResult, run_load_test
from inference_kit.tools.bench.timing import Latencies, RawRequest, measure_interleaved
from inference_kit.tools.local.endpoint import Endpoint, run_endpoint
from inference_kit.tools.local.hosting import run_host
from inference_kit.tools.local.processes import create_temporary_directory

JSON_BASELINE = "JSON path"
_STAGE_SAMPLE_COUNT = 7


@dataclass(frozen=True)
class FormatResult:
    latencies: Latencies
    load: LoadTestResult
    stage_ms: Mapping[str, float]  # medians; empty if the script does not log them


@contextmanager
def start_with_json_baseline(root: Path, env: Mapping[str, str]) -> Iterator[tuple[Endpoint, int]]:
    """Yield the endpoint, and the port of json_pair.py in front of the same TF Serving."""
    env = {**env, "INFERENCE_KIT_LOG": "emf"}
    with run_endpoint(root, env=env) as endpoint, create_temporary_directory() as baseline_root:
        (baseline_root / "code").mkdir()
        shutil.copy(Path(__file__).with_name("json_pair.py"), baseline_root / "code/inference.py")
        model_name = next(iter(find_models(root)))
        with run_host(baseline_root, endpoint.servers, model_name, env=env) as host:
            yield endpoint, host.port


def build_requests(signature: Signature, row_count: int) -> dict[str, tuple[bytes, str, str]]:
    """Return the body, Content-Type and Accept for each format that `signature` accepts."""
    bodies, requests = generate_synthetic_requests(signature, row_count), {}
    if "npz" in bodies:
        name = "npy" if "npy" in bodies else "npz"
        requests[f"{name} to JSON"] = requests[JSON_BASELINE] = (*bodies[name], media.JSON)
        requests[f"{name} to npz"] = (*bodies[name], media.NPZ)
    for name in (name for name in bodies if name not in ("npy", "npz")):
        requests[f"{name} to JSON"] = (*bodies[name], media.JSON)
    return requests


def measure_formats(
    endpoint: Endpoint, requests: Mapping[str, RawRequest], seconds: float, client_count: int
) -> tuple[dict[str, FormatResult], dict[str, str]]:
    """Return the results of the accepted requests, and the errors of the rejected ones."""
    results, errors = {}, {}
    for name, request in requests.items():
        try:
            request.send()
        except InternalError as error:
            errors[name] = str(error)
    senders = {name: request.send for name, request in requests.items() if name not in errors}
    for name, latencies in measure_interleaved(senders, seconds).items():
        stage_ms = {} if name == JSON_BASELINE else _measure_stages(endpoint, requests[name])
        load = run_load_test([requests[name]], client_count, seconds)
        results[name] = FormatResult(latencies, load, stage_ms)
    return results, errors


def _measure_stages(endpoint: Endpoint, request: RawRequest) -> dict[str, float]:
    log_offset = len(endpoint.read_logs())
    for _ in range(_STAGE_SAMPLE_COUNT):
        request.send()
    lines = endpoint.read_logs()[log_offset:].splitlines()
    records = [json.loads(line) for line in lines if line.startswith('{"_aws"')]
    if not records:
        return {}
    return {
        stage: statistics.median(record[f"{stage}_ms"] for record in records) for stage in STAGES
    }
