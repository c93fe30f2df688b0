"""`inference-kit list`"""

import argparse

from inference_kit.tools.commands import aws_flags


def configure(parser: argparse.ArgumentParser) -> None:
    aws_flags.add_session_arguments(parser, has_dry_run=False)


def run(args: argparse.Namespace) -> int:
    from inference_kit.tools.aws.endpoint.status import format_endpoint_list

    print(*format_endpoint_list(aws_flags.create_aws_client(args)), sep="\n")
    return 0
