"""Measures predictions per second from one instance, on real models, for each arm."""

import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from benchmarks import markdown
from benchmarks.archives import Archives
from benchmarks.models import export_models, get_source_path
from benchmarks.pipelines import measure_pipeline
from benchmarks.stack import Server, Stack
from benchmarks.throughput_workloads import ThroughputWorkload
from benchmarks.workloads import assert_equal_responses
from inference_kit.codecs import media
from inference_kit.tools.archive.staging import stage_model
from inference_kit.tools.bench.load import run_load_test
from inference_kit.tools.bench.timing import RawRequest
from inference_kit.tools.environment import build_local_environment
from inference_kit.tools.local.processes import create_temporary_directory

ROUND_COUNT = 3
WRK = shutil.which("wrk")


@dataclass(frozen=True)
class Arm:
    label: str
    script: str | None = None  # a peer's script, in arms/
    env: dict[str, str] | None = None  # a peer's variables; the kit's depend on its archive
    json_only: bool = False


@dataclass
class Measurement:
    row_count: int = 0
    seconds: float = 0
    worker_cpu_ms: float = 0
    total_cpu_ms: float = 0

    @property
    def rows_per_second(self) -> float:
        return self.row_count / self.seconds


def _build_peer_env(worker_count: int = 1, max_batch_size: int = 0) -> dict[str, str]:
    """Return oneDNN and the malloc settings of `deploy`, which help any script."""
    env = {"TF_ENABLE_ONEDNN_OPTS": "1", "SAGEMAKER_GUNICORN_WORKERS": str(worker_count)}
    if max_batch_size:
        env["SAGEMAKER_TFS_ENABLE_BATCHING"] = "true"
        env["SAGEMAKER_TFS_MAX_BATCH_SIZE"] = str(max_batch_size)
        env["SAGEMAKER_TFS_MAX_ENQUEUED_BATCHES"] = "1000"
    return build_local_environment(env)


ARMS = {
    "no-script": Arm("No script", None, _build_peer_env(), json_only=True),
    "no-script-batching": Arm("No script, batching", None, _build_peer_env(1, 32), json_only=True),
    "grpc": Arm("AWS gRPC", "aws_grpc.py", _build_peer_env()),
    "grpc-workers": Arm("AWS gRPC, 4 workers", "aws_grpc.py", _build_peer_env(4)),
    "grpc-batching": Arm("AWS gRPC, 6 workers, batching", "aws_grpc.py", _build_peer_env(6, 3)),
    "pytorch": Arm("PyTorch pipeline, no server"),
    "kit": Arm("Kit, untuned"),
    "tuned": Arm("Kit, after `tune`"),
    "bfloat16": Arm("Kit, after `tune --bfloat16`"),
}
DEFAULT_ARMS = [name for name in ARMS if name not in ("grpc", "tuned", "bfloat16")]


def run_throughput_benchmark(
    stack: Stack, workloads: list[ThroughputWorkload], arms: list[str], seconds: float, reuse: bool
) -> None:
    results: dict[str, dict[str, Measurement]] = {arm: {} for arm in arms}
    model_names = dict.fromkeys(workload.model for workload in workloads)
    for model, directory in export_models(stack.cache, model_names).items():
        selected = [workload for workload in workloads if workload.model == model]
        source = get_source_path(stack.cache, model)
        archives = Archives(source, selected, stack.cache / "archives" / model, reuse)
        supported_arms = [arm for arm in arms if _supports_workload(arm, selected[0])]
        with ExitStack() as resources:
            servers = {
                arm: resources.enter_context(_serve_arm(stack, arm, directory, archives))
                for arm in supported_arms
                if arm != "pytorch"
            }
            for workload in selected:
                for arm, result in _measure_workload(servers, workload, source, seconds).items():
                    results[arm][workload.name] = result
                    print(f"{workload.name}: {arm}: {result.rows_per_second:.1f}", file=sys.stderr)
        if "pytorch" in supported_arms:
            cases = [workload.build_requests() for workload in selected]
            for workload, ms in zip(selected, measure_pipeline(source, cases, 1)[0], strict=True):
                results["pytorch"][workload.name] = Measurement(
                    workload.rows_per_request, ms / 1000
                )
    _print_tables(stack, workloads, results)


def _supports_workload(arm: str, workload: ThroughputWorkload) -> bool:
    if workload.is_text:  # TF Serving's own batching fails requests of different lengths
        return not arm.endswith("-batching")
    return arm != "pytorch" and not (workload.is_image and ARMS[arm].json_only)


@contextmanager
def _serve_arm(stack: Stack, arm: str, directory: Path, archives: Archives) -> Iterator[Server]:
    if (env := ARMS[arm].env) is not None:
        with stack.serve_peer({directory.name: directory}, ARMS[arm].script, env) as server:
            yield server
        return
    with (
        stage_model(archives.get_archive(arm)) as root,
        stack.serve_directory(root, build_local_environment({}, root=root)) as server,
    ):
        yield server


def _measure_workload(
    servers: dict[str, Server], workload: ThroughputWorkload, source: Path, seconds: float
) -> dict[str, Measurement]:
    """Load one arm at a time, in rounds, so that changes in machine speed affect all arms alike."""
    requests = {arm: _build_requests(servers[arm], arm, workload, source) for arm in servers}
    exact_arms = [arm for arm in servers if arm != "bfloat16"]
    assert_equal_responses(workload, {arm: requests[arm][0].send() for arm in exact_arms})
    connection_count = workload.connection_count
    for arm in servers:  # every worker gets its first requests
        run_load_test(requests[arm][:1], min(connection_count, 12), seconds / 10)
    results = {arm: Measurement() for arm in servers}
    run_load = _run_wrk if WRK and workload.use_wrk else _run_python_client
    for round_index, (arm, server) in product(range(ROUND_COUNT), servers.items()):
        subset, result = requests[arm][round_index::ROUND_COUNT] or requests[arm], results[arm]
        worker_before, total_before = server.read_cpu_ms()
        request_count, per_second = run_load(subset, connection_count, seconds / ROUND_COUNT)
        worker_after, total_after = server.read_cpu_ms()
        result.row_count += request_count * workload.rows_per_request
        result.seconds += request_count / per_second
        result.worker_cpu_ms += worker_after - worker_before
        result.total_cpu_ms += total_after - total_before
    return results


def _build_requests(
    server: Server, arm: str, workload: ThroughputWorkload, source: Path
) -> list[RawRequest]:
    is_peer = ARMS[arm].env is not None
    model, named = workload.model if is_peer else "model", bool(ARMS[arm].script)
    return [
        server.build_request(model, body, workload.content_type, media.JSON, named)
        for body in workload.build_bodies(source if is_peer else None)
    ]


def _run_python_client(
    posts: list[RawRequest], connection_count: int, seconds: float
) -> tuple[int, float]:
    load = run_load_test(posts, connection_count, seconds, keep_alive=True)
    assert not load.error_count, f"{load.error_count} requests failed"
    return len(load.latencies.ms), load.requests_per_second


def _run_wrk(posts: list[RawRequest], connection_count: int, seconds: float) -> tuple[int, float]:
    [post] = posts
    with create_temporary_directory() as directory:
        (directory / "body").write_bytes(post.body)
        (directory / "post.lua").write_text(
            'wrk.method = "POST"; wrk.body = io.open("body", "rb"):read("*a")'
        )
        command = [WRK, "-t1", f"-c{connection_count}", f"-d{max(1, round(seconds))}"]
        command += ["--timeout=60", "-s", "post.lua", "-H", f"Content-Type: {post.content_type}"]
        command += ["-H", f"X-Amzn-SageMaker-Custom-Attributes: {post.attributes}"]
        command += ["-H", f"Accept: {post.accept}", f"http://127.0.0.1:{post.port}{post.path}"]
        text = subprocess.check_output(command, cwd=directory, text=True)
    post.send()  # waits for the requests that wrk left in flight
    assert "Non-2xx" not in text and "Socket errors" not in text, text
    request_count = int(re.search(r"(\d+) requests in", text)[1])
    return max(1, request_count), float(re.search(r"Requests/sec: *(\S+)", text)[1])


def _format_cpu_time(result: Measurement) -> str:
    python_share = result.worker_cpu_ms / result.total_cpu_ms
    return f"{markdown.format_ms(result.total_cpu_ms / result.row_count)}; {python_share:.0%}"


def _print_tables(
    stack: Stack, workloads: list[ThroughputWorkload], results: dict[str, dict[str, Measurement]]
) -> None:
    peer_arms = [arm for arm in results if ARMS[arm].env is not None]
    kit_arms = [arm for arm in results if arm not in (*peer_arms, "pytorch")]
    print(f"\n{stack.description}. Predictions per second.\n")
    markdown.print_header(
        "Workload",
        *(ARMS[arm].label for arm in results),
        *(f"{ARMS[arm].label}: ratio to the best peer" for arm in kit_arms),
        *(f"{ARMS[arm].label}: CPU ms per row; Python's share" for arm in kit_arms),
    )
    for workload in workloads:
        row = {arm: results[arm][workload.name] for arm in results if workload.name in results[arm]}
        best_peer = max((row[arm].rows_per_second for arm in peer_arms if arm in row), default=0)
        kits = [row[arm] for arm in kit_arms]
        markdown.print_row(
            workload.name,
            *(f"{row[arm].rows_per_second:.0f}" if arm in row else "-" for arm in results),
            *(f"{kit.rows_per_second / best_peer:.2f}x" if best_peer else "-" for kit in kits),
            *map(_format_cpu_time, kits),
        )
    print()
