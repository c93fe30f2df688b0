"""`inference-kit rollback`"""

import argparse

from inference_kit.tools.commands import aws_flags


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="of the endpoint")
    parser.add_argument(
        "--to", metavar="RELEASE", help="a name that `releases` shows (default: the previous one)"
    )
    aws_flags.add_session_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from inference_kit.tools.aws.endpoint.rollback import roll_back_endpoint

    release = roll_back_endpoint(aws_flags.create_aws_client(args), args.name, args.to)
    print("Nothing was changed." if args.dry_run else f"{args.name} runs {release} again.")
    return 0
