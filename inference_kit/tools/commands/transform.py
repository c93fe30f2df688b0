"""`inference-kit transform`"""

import argparse
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from inference_kit.tools.commands import aws_flags, table_flags
from inference_kit.tools.commands.flags import add_env_argument, parse_positive_integer

if TYPE_CHECKING:
    from inference_kit.tools.batch.rules import JobFlags

_MAX_PRINTED_FAILURES = 10


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("archive", metavar="ARCHIVE", help="a model.tar.gz; for a local job, any MODEL")
    add("input", metavar="INPUT", help="a file or directory, local or in S3")
    add("output", metavar="OUTPUT", help="the directory for each input's NAME.out")
    add("--content-type", metavar="TYPE", help="default: inferred from the file names")
    add(
        "--accept",
        metavar="TYPE",
        help="default: the input's type for CSV and Parquet, else JSON lines or JSON",
    )
    add("--single-record", action="store_true", help="send one record in each request")
    add(
        "--payload-mb",
        type=parse_positive_integer,
        metavar="N",
        help="the max request size (default: 6)",
    )
    add(
        "--concurrency",
        type=parse_positive_integer,
        metavar="N",
        help="requests in flight (default: by vCPUs)",
    )
    add("--resume", action="store_true", help="local jobs: skip the inputs that have an output")
    add_env_argument(parser)
    table_flags.add_table_arguments(parser)
    on_sagemaker = parser.add_argument_group("jobs on SageMaker")
    aws_flags.add_model_arguments(on_sagemaker)
    on_sagemaker.add_argument(
        "--no-wait", action="store_true", help="exit once the job has started"
    )


def run(args: argparse.Namespace) -> int:
    from inference_kit.errors import UsageError
    from inference_kit.tools.batch.rules import JobFlags

    args.env += [
        table_flags.format_variable(*option)
        for option in table_flags.get_table_options(args).items()
    ]
    flags = JobFlags(
        args.content_type, args.accept, args.payload_mb, args.concurrency, args.single_record
    )
    in_s3 = args.input.startswith("s3://")
    if in_s3 != args.output.startswith("s3://"):
        raise UsageError(
            "INPUT and OUTPUT must both be in S3, for a job on SageMaker, or both be local."
        )
    if in_s3 and args.resume:
        raise UsageError("--resume is for local jobs. Give this job a new OUTPUT prefix.")
    if not in_s3 and args.archive.startswith("s3://"):
        raise UsageError(f"A local job needs a local archive. Download {args.archive} first.")
    return _run_on_sagemaker(args, flags) if in_s3 else _run_locally(args, flags)


def _run_on_sagemaker(args: argparse.Namespace, flags: "JobFlags") -> int:
    from inference_kit.tools.aws import jobs
    from inference_kit.tools.aws.config_file import JOB_CALLS
    from inference_kit.tools.aws.storage import S3Location
    from inference_kit.tools.aws.transform import start_job

    account = aws_flags.create_aws_client(args)
    settings = aws_flags.build_model_settings(args, account, [args.archive], JOB_CALLS)
    locations = S3Location.parse(args.input), S3Location.parse(args.output)
    job = start_job(account, settings, *locations, flags)
    if args.dry_run:
        print("Nothing was changed.")
    elif args.no_wait:
        print(f"Started {job}. Its results will be in {args.output}")
        print(f"To follow it: inference-kit status {job} --region {account.region}")
    else:
        jobs.wait_for_job(account, job)
        print(f"The results are in {args.output}")
    return 0


def _run_locally(args: argparse.Namespace, flags: "JobFlags") -> int:
    from inference_kit.tools.archive.staging import stage_model
    from inference_kit.tools.batch import archive_compatibility, local
    from inference_kit.tools.batch.rules import derive_job_rules
    from inference_kit.tools.batch.table_files import inspect_table_files
    from inference_kit.tools.codegen.settings import ScriptSettings

    paths = local.map_output_paths(Path(args.input), Path(args.output))
    rules = derive_job_rules({str(path): path.stat().st_size for path in paths}, flags)
    pending = local.select_pending_files(paths, args.resume)
    if args.dry_run or not pending:
        for source, output in pending.items():
            print(f"{source} ({rules.content_type}) -> {output} ({rules.accept})")
        print("Nothing was changed.")
        return 0
    env, result, seconds = dict(args.env), local.JobResult(), 0.0
    with stage_model(Path(args.archive), ScriptSettings(parquet=rules.uses_parquet)) as root:
        archive_compatibility.validate_job_options(root, env)
        files = ((str(path), path.open("rb")) for path in paths if os.access(path, os.R_OK))
        inspection = inspect_table_files(root, files, rules, env)
        errors = {path: inspection.errors.get(str(path)) for path in pending}
        if valid := {path: output for path, output in pending.items() if not errors[path]}:
            with local.start_batch_endpoint(root, rules, env | inspection.environment) as client:
                start_time = time.perf_counter()
                result = local.run_job(client, valid, rules)
                seconds = time.perf_counter() - start_time
    failures = [f"{path}: {error}" for path, error in errors.items() if error] + result.failures
    for failure in failures[:_MAX_PRINTED_FAILURES]:
        print(f"inference-kit: {failure}", file=sys.stderr)
    summary = "Done" if rules.split == "None" else f"{result.record_count:,} records"
    print(
        f"{summary} in {seconds:.1f} s; "
        f"{result.file_count:,} of {len(pending):,} files written to {args.output}"
    )
    return 1 if failures else 0
