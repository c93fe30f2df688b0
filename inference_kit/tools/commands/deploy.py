"""`inference-kit deploy`"""

import argparse
import re
from pathlib import Path

from inference_kit.tools.commands import aws_flags
from inference_kit.tools.commands.flags import (
    add_env_argument,
    parse_existing_file,
    parse_positive_integer,
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "An update preserves every setting that is not passed."
    add = parser.add_argument
    add(
        "archives", nargs="*", metavar="ARCHIVE", help="a path or S3 URI (default: the current one)"
    )
    add("--name", required=True, help="of the endpoint; an existing one is updated")
    aws_flags.add_model_arguments(parser)
    add_env_argument(parser)
    add("--unset-env", action="append", default=[], metavar="NAME", help="remove a variable")
    add("--autoscale", type=_parse_limits, metavar="MIN:MAX", help="instance count limits, or off")
    add("--cloudformation", type=Path, metavar="FILE", help="write a template; create nothing")

    group = parser.add_argument_group("endpoint types")
    add, add_type = group.add_argument, group.add_mutually_exclusive_group().add_argument
    for name, summary in {
        "serverless": "no instances; billed by the request",
        "async": "queued requests of up to 1 GB and an hour",
        "multi-model": "serve each ARCHIVE under its file name",
    }.items():
        add_type(f"--{name}", dest="endpoint_type", action="store_const", const=name, help=summary)
    sizes = range(1024, 6145, 1024)
    add("--memory-mb", type=int, choices=sizes, help="serverless (default: 3072)")
    add(
        "--max-concurrency",
        type=parse_positive_integer,
        metavar="N",
        help="serverless (default: 5)",
    )
    add(
        "--async-output", metavar="S3_URI", help="the prefix for responses (default: in the bucket)"
    )

    group = parser.add_argument_group("updates")
    add, add_exclusive = group.add_argument, group.add_mutually_exclusive_group().add_argument
    add_exclusive(
        "--sample", type=parse_existing_file, metavar="FILE", help="the smoke test request"
    )
    add_exclusive("--skip-sample", action="store_true", help="skip the smoke test")
    add(
        "--canary",
        type=_parse_percent,
        metavar="PERCENT",
        help="the share of traffic to shift first",
    )
    add(
        "--alarm",
        action="append",
        default=[],
        metavar="NAME",
        help="roll back on this CloudWatch alarm",
    )
    add(
        "--allow-schema-change",
        action="store_true",
        help="accept changed inputs, outputs or labels",
    )
    add("--variant", metavar="NAME", help="the production variant to update")
    add("--take-over", action="store_true", help="update an endpoint that deploy did not create")


def run(args: argparse.Namespace) -> int:
    from inference_kit.tools.aws.config_file import ENDPOINT_CALLS
    from inference_kit.tools.aws.endpoint.deploy import deploy_endpoint
    from inference_kit.tools.aws.endpoint.template import write_template
    from inference_kit.tools.aws.settings import EndpointSettings

    endpoint = EndpointSettings(
        endpoint_type=args.endpoint_type,
        variant_name=args.variant,
        memory_mb=args.memory_mb,
        max_concurrency=args.max_concurrency,
        async_output=args.async_output,
        scaling_limits=args.autoscale,
        canary_percent=args.canary,
        alarms=args.alarm,
        sample_path=args.sample,
        skip_sample=args.skip_sample,
        take_over=args.take_over,
        allow_schema_change=args.allow_schema_change,
    )
    args.env = [(name, None) for name in args.unset_env] + args.env
    aws = aws_flags.create_aws_client(args)
    model = aws_flags.build_model_settings(args, aws, args.archives, ENDPOINT_CALLS)
    if args.cloudformation:
        write_template(aws, args.name, model, endpoint, args.cloudformation)
        summary = "Nothing was uploaded or created." if args.dry_run else "Nothing was created."
        print(f"Wrote {args.cloudformation}. {summary}")
        return 0
    deploy_endpoint(aws, args.name, model, endpoint)
    if args.dry_run:
        print("Nothing was changed.")
    else:
        print(f"{args.name} is in service in {aws.region}.")
        print(f"To monitor it: inference-kit status {args.name} --region {aws.region}")
    return 0


def _parse_limits(text: str) -> tuple[int, int]:
    if text == "off":
        return 0, 0
    match = re.fullmatch(r"([0-9]{1,5}):([0-9]{1,5})", text)
    if not match or int(match[2]) < max(int(match[1]), 1):
        raise argparse.ArgumentTypeError(f"{text!r} is not MIN:MAX, such as 1:4, or off")
    return int(match[1]), int(match[2])


def _parse_percent(text: str) -> int:
    if (percent := parse_positive_integer(text.removesuffix("%"))) > 50:
        raise argparse.ArgumentTypeError("SageMaker allows a canary of 1 to 50 percent")
    return percent
