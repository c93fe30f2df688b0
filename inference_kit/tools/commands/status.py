"""`inference-kit status`"""

import argparse

from inference_kit.tools.commands import aws_flags
from inference_kit.tools.commands.flags import parse_positive_integer


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="NAME", help="of the endpoint, or of a batch job")
    add("--minutes", type=_parse_minutes, default=60, metavar="N", help="time window (default: 60)")
    aws_flags.add_session_arguments(parser, has_dry_run=False)


def run(args: argparse.Namespace) -> int:
    from inference_kit.tools.aws import jobs
    from inference_kit.tools.aws.endpoint import status

    aws = aws_flags.create_aws_client(args)
    if jobs.is_job_name(args.name):
        lines = jobs.format_job_status(aws, args.name)
    else:
        lines = status.format_endpoint_status(aws, args.name, args.minutes)
    for line in lines:
        print(line)
    return 0


def _parse_minutes(text: str) -> int:
    if (minutes := parse_positive_integer(text)) >= 15 * 24 * 60:
        raise argparse.ArgumentTypeError("CloudWatch retains one-minute metrics for only 15 days")
    return minutes
