"""`inference-kit check ARCHIVE`"""

import argparse
import json
import math
from pathlib import Path

from inference_kit.errors import UsageError
from inference_kit.tools import targets
from inference_kit.tools.commands.flags import add_env_argument, parse_existing_file, print_note
from inference_kit.tools.commands.script_flags import add_arch_argument


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "archive", metavar="ARCHIVE", type=Path, help="a model.tar.gz, or its unpacked directory"
    )
    parser.add_argument(
        "--image",
        help=f"a version such as 2.19 (default: the archive's, "
        f"else {targets.get_target().version}); "
        "with --docker, also any image name",
    )
    add_arch_argument(parser)
    add_env_argument(parser)
    for flag, value_type, metavar, description in [
        ("--sample", parse_existing_file, "FILE", "a real request to send"),
        ("--expect", parse_existing_file, "FILE", "the expected response to the sample"),
        ("--tolerance", float, "T", "the absolute and relative tolerance for --expect"),
        ("--reference", Path, "DIR", "a Hugging Face model directory to compare with"),
    ]:
        parser.add_argument(flag, type=value_type, metavar=metavar, help=description)
    for flag, description in [
        ("--docker", "run the prediction in AWS's image"),
        ("--static", "apply only the static rules, and run no code of the archive"),
        ("--no-compare", "do not compare values, for a script that changes them on purpose"),
        ("--allow-random", "random operations at inference are intended"),
        ("--json", "print the result as JSON"),
    ]:
        parser.add_argument(flag, action="store_true", help=description)


def run(args: argparse.Namespace) -> int:
    from inference_kit.tools.check import Finding
    from inference_kit.tools.check.live_types import CheckResult, LiveCheckOptions
    from inference_kit.tools.check.report import Report, check_archive

    if args.expect and (args.static or args.no_compare):
        raise UsageError("--expect cannot be combined with --static or --no-compare.")
    if args.reference and (args.expect or args.static or args.no_compare):
        raise UsageError("--reference cannot be combined with --expect, --static or --no-compare.")
    if args.tolerance is not None and not (args.expect and 0 <= args.tolerance < math.inf):
        raise UsageError(
            f"--tolerance is {args.tolerance}; expected a finite number >= 0, with --expect."
        )
    version, image_name = (
        targets.parse_image_argument(args.image) if args.docker else (args.image, None)
    )
    compare = not args.no_compare
    options = LiveCheckOptions(
        args.sample, args.expect, args.tolerance, compare, args.docker, image_name, args.reference
    )
    try:
        report = check_archive(
            args.archive,
            None if args.static else options,
            print_note,
            dict(args.env),
            version,
            args.arch,
            args.allow_random,
        )
    except UsageError as error:
        if not args.json:
            raise
        report = Report(None, CheckResult([Finding("cannot-check", str(error), "See `problem`.")]))
    print(json.dumps(report.to_json(), indent=2) if args.json else "\n".join(report.format_lines()))
    return int(report.fault_count > 0)
