"""`inference-kit releases`"""

import argparse

from inference_kit.tools.commands import aws_flags


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="of the endpoint")
    aws_flags.add_session_arguments(parser, has_dry_run=False)


def run(args: argparse.Namespace) -> int:
    from inference_kit.tools.aws.endpoint.releases import format_releases

    print(*format_releases(aws_flags.create_aws_client(args), args.name), sep="\n")
    return 0
