"""`inference-kit logs`"""

import argparse
import time

from inference_kit.tools.commands import aws_flags
from inference_kit.tools.commands.flags import parse_positive_integer

_LINE_COUNT = 100


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="NAME", help="of the endpoint, or of a batch job")
    add("-f", "--follow", action="store_true", help="keep printing new lines, until Ctrl-C")
    add(
        "--minutes",
        type=parse_positive_integer,
        metavar="N",
        help=f"time window (default: the last {_LINE_COUNT} lines)",
    )
    add(
        "--filter",
        default="",
        metavar="PATTERN",
        help="a CloudWatch Logs filter pattern; searches the last 24 hours without --minutes",
    )
    add("--health-checks", action="store_true", help="also show successful GET /ping requests")
    aws_flags.add_session_arguments(parser, has_dry_run=False)


def run(args: argparse.Namespace) -> int:
    from inference_kit.errors import UsageError
    from inference_kit.tools.aws import jobs, logs, resources
    from inference_kit.tools.aws.client import ResourceNotFoundError

    resources.validate_name(args.name)
    aws = aws_flags.create_aws_client(args)
    query = (logs.get_job_log if jobs.is_job_name(args.name) else logs.get_endpoint_log)(args.name)
    query = query._replace(filter_pattern=args.filter, show_health_checks=args.health_checks)
    if args.minutes:
        start_ms = int(time.time() - 60 * args.minutes) * 1000
        lines = logs.read_lines_since(aws, query, start_ms, args.follow)
    else:
        lines = logs.tail_log(aws, query, _LINE_COUNT, args.follow)
    try:
        for line in lines:
            timestamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(line.time_ms // 1000))
            print(timestamp, line.stream, line.text, flush=args.follow)
    except ResourceNotFoundError:
        raise UsageError(
            f"{args.name} has no log in {aws.region}. Check the name and --region, and that "
            "the execution role may write logs."
        ) from None
    return 0
