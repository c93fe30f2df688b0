"""`inference-kit tune ARCHIVE --sample FILE... -o tuned.tar.gz`"""

import argparse
from pathlib import Path

from inference_kit.tools.commands.flags import (
    add_env_argument,
    parse_positive_integer,
    parse_positive_number,
)


def configure(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("archive", type=Path, metavar="ARCHIVE", help="from `package`; never modified")
    add_argument(
        "--sample",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="typical requests (default: the archive's stored sample, else a synthetic request)",
    )
    add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("tuned.tar.gz"),
        metavar="FILE",
        help="the tuned archive (default: tuned.tar.gz)",
    )
    add_argument("--max-latency-ms", type=parse_positive_number, metavar="N", help="the p99 limit")
    add_argument("--bfloat16", action="store_true", help="also try bfloat16; it changes outputs")
    clients_help = "concurrent clients (default: 4 per vCPU, at least 32)"
    add_argument("--clients", type=parse_positive_integer, metavar="N", help=clients_help)
    add_argument(
        "--seconds", type=parse_positive_number, default=3, help="per measurement (default: 3)"
    )
    add_env_argument(parser)


def run(args: argparse.Namespace) -> int:
    from tqdm import tqdm

    from inference_kit.tools.hardware import detect_local_machine
    from inference_kit.tools.tune.harness import Objective
    from inference_kit.tools.tune.run import STEP_COUNT, tune_archive

    client_count = args.clients or max(32, 4 * detect_local_machine().vcpus)
    objective = Objective(client_count, args.seconds, args.max_latency_ms)
    layout = "{desc:32}{bar} {n}/{total} [{elapsed}]"
    with tqdm(total=STEP_COUNT, bar_format=layout, leave=False, disable=None, mininterval=0) as bar:

        def report_progress(step: str) -> None:
            bar.set_description_str(step)
            bar.update()

        lines = tune_archive(
            args.archive,
            args.output,
            args.sample,
            dict(args.env),
            objective,
            args.bfloat16,
            report_progress,
        )
    print(*lines, f"Wrote {args.output}.", sep="\n")
    return 0
