"""`inference-kit delete`"""

import argparse

from inference_kit.tools.commands import aws_flags


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="of the endpoint, or of a batch job")
    aws_flags.add_session_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from inference_kit.errors import UsageError
    from inference_kit.tools.aws import jobs
    from inference_kit.tools.aws.endpoint import cleanup

    aws = aws_flags.create_aws_client(args)
    if not jobs.is_job_name(args.name):
        cleanup.delete_deployment(aws, args.name)
    elif not jobs.delete_job(aws, args.name):
        raise UsageError(f"There is no job {args.name} in {aws.region}. Check --region.")
    print("Nothing was changed." if args.dry_run else f"Removed {args.name}.")
    return 0
