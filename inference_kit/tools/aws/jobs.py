"""Monitors a batch transform job, and deletes its model and upload after it ends."""

import signal
from collections.abc import Iterator
from contextlib import suppress

from inference_kit.errors import UsageError
from inference_kit.tools.aws import logs, resources, storage
from inference_kit.tools.aws.client import Arguments, AwsClient
from inference_kit.tools.aws.storage import S3Location

JOB_PREFIX = "inference-kit-batch"  # of the name that a job and its model share
_ACTIVE_STATUSES = ("InProgress", "Stopping")


def is_job_name(name: str) -> bool:
    return resources.is_generated_name(name, JOB_PREFIX)


def format_job_status(aws: AwsClient, job_name: str) -> Iterator[str]:
    job = aws.call_api("sagemaker", "describe_transform_job", TransformJobName=job_name)
    yield f"{job_name} is {job['TransformJobStatus']} in {aws.region}"
    if reason := job.get("FailureReason"):
        yield f"Failure: {reason}"
    yield f"Results: {job['TransformOutput']['S3OutputPath']}"


def wait_for_job(aws: AwsClient, job_name: str) -> None:
    """Wait until the job ends, then clean up. Only SIGINT or SIGTERM stops the job."""
    aws.report(f"Waiting for the job {job_name}")
    try:
        while (
            not (job := _find_job(aws, job_name)) or job["TransformJobStatus"] in _ACTIVE_STATUSES
        ):
            aws.sleep_intervals()
    except UsageError as error:  # expired credentials, or a network failure
        raise UsageError(
            f"{error}\nThe job continues. Monitor it with: inference-kit status {job_name}"
        ) from error
    except KeyboardInterrupt as interrupt:
        if interrupt.args and signal.Signals(interrupt.args[0]).name == "SIGHUP":
            raise  # closing the terminal must not cancel a long job
        aws.report(f"Stopping the job. If this fails, run: inference-kit delete {job_name}")
        delete_job(aws, job_name)
        raise
    _delete_job_model(aws, job_name)
    if (status := job["TransformJobStatus"]) != "Completed":
        logs.report_log_tail(aws, logs.get_job_log(job_name))
        reason = job.get("FailureReason", "SageMaker returned no FailureReason.")
        raise UsageError(f"The job {job_name} ended as {status}: {reason}")


def delete_job(aws: AwsClient, job_name: str) -> bool:
    """Stop the job, and delete its model and upload. Return whether the job or model existed."""
    job = _find_job(aws, job_name)
    if job and job["TransformJobStatus"] == "InProgress":
        aws.apply_change("sagemaker", "stop_transform_job", TransformJobName=job_name)
    return _delete_job_model(aws, job_name) or bool(job)


def clean_up_ended_jobs(aws: AwsClient) -> None:
    """Delete the models and uploads of detached jobs that have ended. Ignore API errors."""
    with suppress(UsageError):
        for job_name in resources.list_managed_resources(aws, "Model", JOB_PREFIX):
            job = _find_job(aws, job_name)
            if job and job["TransformJobStatus"] not in _ACTIVE_STATUSES:
                _delete_job_model(aws, job_name)


def _find_job(aws: AwsClient, job_name: str) -> Arguments | None:
    return aws.find_resource("sagemaker", "describe_transform_job", TransformJobName=job_name)


def _delete_job_model(aws: AwsClient, job_name: str) -> bool:
    if not (model := aws.find_resource("sagemaker", "describe_model", ModelName=job_name)):
        return False
    uri = model["PrimaryContainer"]["ModelDataUrl"]
    if uri.endswith(f"/inference-kit/{job_name}/model.tar.gz"):
        storage.delete_upload(aws, S3Location.parse(uri))
    aws.delete_resource("sagemaker", "delete_model", ModelName=job_name)
    return True
