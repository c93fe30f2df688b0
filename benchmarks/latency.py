"""The time of one request from one caller, for each arm."""

import json
import re
import statistics
from contextlib import ExitStack

import numpy as np

from benchmarks import markdown
from benchmarks.markdown import format_ms
from benchmarks.models import export_models
from benchmarks.stack import ARMS, Server, Stack
from benchmarks.workloads import Workload, assert_equal_responses
from inference_kit.codecs import media
from inference_kit.runtime.scope import STAGES
from inference_kit.tools import targets
from inference_kit.tools.archive.staging import stage_model
from inference_kit.tools.bench.timing import measure_interleaved
from inference_kit.tools.codegen.settings import ScriptSettings
from inference_kit.tools.files import list_files, stage_files
from inference_kit.tools.local.processes import create_temporary_directory

KIT, GRPC, PAIR, FLOOR, REST = "Kit", "AWS gRPC", "JSON pair", "Floor", "No script"
PEERS = {GRPC: "aws_grpc.py", PAIR: "json_pair.py", REST: None, FLOOR: "floor.py"}
ROW = json.dumps({"instances": [[0.5] * 30]}).encode()


def run_latency_benchmark(
    stack: Stack, workloads: list[Workload], seconds: float, include_pair: bool
) -> dict[str, float]:
    """Prints the tables, and returns each workload's ratio."""
    models = export_models(
        stack.cache, sorted({"tabular", *(workload.model for workload in workloads)})
    )
    with ExitStack() as resources:
        temporary_directory = resources.enter_context(create_temporary_directory())
        for name, directory in models.items():
            stage_files(list_files(directory), temporary_directory / "models" / name)
        stage_files({"inference.py": ARMS / "kit.py"}, temporary_directory / "code")
        target = targets.get_target() if stack.launcher else None
        root = resources.enter_context(
            stage_model(
                temporary_directory / "models", ScriptSettings(temporary_directory / "code"), target
            )
        )
        arms = {KIT: resources.enter_context(stack.serve_directory(root, {}))}
        for arm, script in PEERS.items():
            if include_pair or arm != PAIR:
                arms[arm] = resources.enter_context(stack.serve_peer(models, script, {}))

        print(f"{stack.description}. Median ms (p99); the worker's peak MiB (above idle).\n")
        markdown.print_header("Workload", KIT, *PEERS, "Ratio", "Target", "Kit MiB", "gRPC MiB")
        results = {
            workload.name: _measure_workload(arms, workload, seconds) for workload in workloads
        }
    print("\nThe kit's median ms in each stage, from its log\n")
    markdown.print_header("Workload", *STAGES)
    for name, (_, medians) in results.items():
        markdown.print_row(name, *(f"{ms:.2f}" for ms in medians))
    ratios = {workload.name: results[workload.name][0] for workload in workloads if workload.target}
    if len(ratios) >= 9:
        first, every = list(ratios.values())[:9], ratios.values()
        means = [statistics.geometric_mean(values) for values in (first, every)]
        print("\nGeometric mean: {:.1f}x over the first nine, {:.1f}x over all\n".format(*means))
    return ratios


def _measure_workload(
    arms: dict[str, Server], workload: Workload, seconds: float
) -> tuple[float, np.ndarray]:
    """Prints one row. Returns the ratio, and the kit's median time in each stage."""
    unsupported_arms = [PAIR] * (not workload.works_over_rest) + [REST] * (
        not workload.works_without_script
    )
    request = (workload.model, workload.body(), workload.content_type, workload.accept)
    posts = {
        arm: arms[arm].build_request(*request, named=True)
        for arm in arms
        if arm not in unsupported_arms
    }
    idle = {}
    for arm in (KIT, GRPC):
        arms[arm].restart_worker()
        arms[arm].build_request("tabular", ROW, media.JSON, media.JSON, named=True).send()
        arms[arm].reset_peak_memory()  # of its warm-up
        idle[arm] = arms[arm].read_memory_mib("VmRSS")
    assert_equal_responses(
        workload, {arm: post.send() for arm, post in posts.items() if arm != FLOOR}
    )
    times = measure_interleaved({arm: post.send for arm, post in posts.items()}, seconds)
    peaks = {arm: arms[arm].read_memory_mib("VmHWM") for arm in idle}
    ratio = min(times[arm].median for arm in (GRPC, PAIR) if arm in times) / times[KIT].median
    markdown.print_row(
        workload.name,
        *(
            f"{format_ms(times[arm].median)} ({format_ms(times[arm].p99)})" if arm in times else "-"
            for arm in (KIT, *PEERS)
        ),
        f"{ratio:.1f}x",
        f"{workload.target:g}x{' missed' * (ratio < workload.target)}" if workload.target else "-",
        *(f"{peaks[arm]:.0f} (+{max(peaks[arm] - idle[arm], 0):.0f})" for arm in idle),
    )
    lines = re.findall(r"read_ms=.*", arms[KIT].services[-1].read_logs())[-len(times[KIT].ms) :]
    stages = [[float(re.search(rf"{s}_ms=(\S+)", line)[1]) for s in STAGES] for line in lines]
    return ratio, np.median(stages, 0)
