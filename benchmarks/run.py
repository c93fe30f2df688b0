"""Measures the kit beside its peers, and prints tables in Markdown. Needs Linux."""

import argparse
import os
from pathlib import Path

from benchmarks import chart, latency, throughput, throughput_workloads
from benchmarks.stack import Stack
from benchmarks.workloads import build_workloads
from inference_kit.tools.commands.flags import add_env_argument, parse_positive_number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    flag = parser.add_argument
    flag("table", nargs="?", choices=["throughput", "latency"], help="default: both")
    flag("--only", nargs="+", default=[""], metavar="TEXT", help="workloads with this in the name")
    flag("--arms", nargs="+", choices=throughput.ARMS, help="the arms of the throughput table")
    flag("--reuse-tuning", action="store_true", help="keep the last run's graphs and tuning")
    flag("--scale", type=parse_positive_number, default=1, help="multiplies each request's size")
    flag("--seconds", type=parse_positive_number, help="for each figure (throughput 4, latency 2)")
    flag("--no-pair", action="store_true", help="skip the latency table's slowest arm")
    flag("--chart", type=Path, help="write the latency ratios as an SVG")
    flag("--cache", type=Path, default=Path("build/bench"), help="for models (build/bench)")
    flag(
        "--container",
        default=os.environ.get("BENCH_CONTAINER"),
        metavar="LAUNCHER",
        help="runs AWS's container code, as LAUNCHER DIRECTORY PORT [NAME=VALUE ...]",
    )
    add_env_argument(parser)
    args = parser.parse_args()
    stack = Stack(args.cache, args.container, dict(args.env))

    def select_workloads(candidates: list, table: str) -> list:
        patterns = [text.lower() for text in args.only if args.table in (None, table)]
        return [item for item in candidates if any(text in item.name.lower() for text in patterns)]

    throughput_cases = select_workloads(
        throughput_workloads.build_workloads(args.scale), "throughput"
    )
    latency_cases = select_workloads(build_workloads(args.scale), "latency")
    if not throughput_cases and not latency_cases:
        parser.error("--only matches no workload")
    if throughput_cases:
        arms = args.arms or throughput.DEFAULT_ARMS
        throughput.run_throughput_benchmark(
            stack, throughput_cases, arms, args.seconds or 4, args.reuse_tuning
        )
    if latency_cases:
        ratios = latency.run_latency_benchmark(
            stack, latency_cases, args.seconds or 2, not args.no_pair
        )
        if args.chart:
            args.chart.write_text(chart.render_svg(ratios))


if __name__ == "__main__":
    main()
