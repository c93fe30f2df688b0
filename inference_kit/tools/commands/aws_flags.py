"""Arguments shared by the commands that call AWS."""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from inference_kit.tools.commands.flags import parse_existing_file, parse_positive_integer

if TYPE_CHECKING:
    from inference_kit.tools.aws.client import AwsClient
    from inference_kit.tools.aws.settings import ModelSettings


def add_session_arguments(parser: argparse._ActionsContainer, has_dry_run: bool = True) -> None:
    parser.add_argument("--region", help="default: the region in your AWS configuration")
    parser.add_argument("--profile", help="a profile of your AWS configuration")
    if has_dry_run:
        parser.add_argument("--dry-run", action="store_true", help="print the changes; apply none")


def add_model_arguments(parser: argparse._ActionsContainer) -> None:
    add = parser.add_argument
    add("--role", help="the name or ARN of the model's IAM execution role")
    add("--instance-type", metavar="TYPE", help="default: ml.m5.large")
    add("--instances", type=parse_positive_integer, metavar="N", help="default: 1")
    add("--bucket", help="BUCKET[/PREFIX] for uploads (default: sagemaker-REGION-ACCOUNT)")
    add("--image", metavar="VERSION", help="default: the archive's image, else the latest")
    add("--image-uri", metavar="URI", help="a custom copy or extension of AWS's image")
    add("--skip-check", action="store_true", help="do not run the static rules of `check`")
    add("--ami-version", metavar="AMI", help="the host AMI, or `default` for SageMaker's default")
    for flag in ("--subnet", "--security-group"):
        add(flag, type=_parse_ids, action="extend", default=[], metavar="ID", help="repeatable")
    add("--network-isolation", action=argparse.BooleanOptionalAction, help="block network access")
    add("--kms-key", metavar="KEY", help="encrypts the upload, the volume and the outputs")
    add("--tag", type=_parse_tag, action="append", default=[], metavar="K=V", help="repeatable")
    add("--capture", metavar="S3_URI", help="the S3 prefix for data capture")
    add(
        "--config",
        type=parse_existing_file,
        metavar="FILE",
        help="JSON with any other API arguments",
    )
    add_session_arguments(parser)


def create_aws_client(args: argparse.Namespace) -> "AwsClient":
    from inference_kit.tools.aws.client import AwsClient

    return AwsClient(_print_message, args.region, args.profile, getattr(args, "dry_run", False))


def build_model_settings(
    args: argparse.Namespace, aws: "AwsClient", archives: Sequence[str], calls: Sequence[str]
) -> "ModelSettings":
    """`calls` lists the keys of the config file that the command uses."""
    from inference_kit.tools.aws.config_file import read_config_file
    from inference_kit.tools.aws.settings import ModelSettings

    return ModelSettings(
        archives,
        role=args.role,
        bucket=args.bucket,
        image_version=args.image,
        image_uri=args.image_uri,
        env=dict(args.env),
        skip_check=args.skip_check,
        instance_type=args.instance_type,
        instance_count=args.instances,
        ami_version=args.ami_version,
        subnets=args.subnet,
        security_groups=args.security_group,
        network_isolation=args.network_isolation,
        kms_key=args.kms_key,
        tags=dict(args.tag),
        capture_uri=args.capture,
        patches=read_config_file(aws, args.config, calls) if args.config else {},
    )


def _parse_ids(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def _parse_tag(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value


def _print_message(line: str) -> None:
    with suppress(OSError):  # a closed terminal must not abort a cleanup
        print(line, flush=True)
