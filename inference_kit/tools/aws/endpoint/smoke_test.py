"""Sends each archive's sample request to the endpoint after a deployment."""

from inference_kit.client import Client
from inference_kit.errors import BadRequest, DeadlineExceeded, KitError, Unavailable, UsageError
from inference_kit.tools.archive.sample import Sample, build_sample_request
from inference_kit.tools.aws.client import AwsClient, is_access_denied
from inference_kit.tools.aws.endpoint.plan import DeploymentPlan
from inference_kit.tools.aws.endpoint.spec import EndpointSpec
from inference_kit.tools.aws.settings import EndpointSettings

_MAX_ATTEMPTS = 6  # a serverless or multi-model endpoint may still be loading the model
_ASYNC_TIMEOUT_SECONDS = 900


def prepare_samples(
    aws: AwsClient, plan: DeploymentPlan, settings: EndpointSettings
) -> dict[str, Sample]:
    """Return the sample of each archive by file name. Raise early for an unusable `--sample`."""
    samples, env = {}, plan.spec.container["Environment"]
    for archive in () if settings.skip_sample else plan.archives:
        try:
            samples[archive.path.name] = build_sample_request(
                archive.root, env, settings.sample_path
            )
        except KitError as error:
            if settings.sample_path:
                raise
            aws.report(f"Warning: {archive.path.name} will not be tested. {error}")
    if settings.sample_path and not samples:
        raise UsageError("--sample requires ARCHIVE on this endpoint.")
    return samples


def verify_release(
    aws: AwsClient, spec: EndpointSpec, archive_name: str, sample: Sample, is_update: bool
) -> None:
    """Raise if the sample request fails, or warn if the failure is inconclusive."""
    description = "The sample request" if sample.file else "A synthetic request"
    try:
        _send_sample(aws, spec, archive_name, sample)
    except KitError as error:
        is_queued = spec.endpoint_type == "async" and isinstance(error, DeadlineExceeded)
        # A new endpoint has no callers yet, so a synthetic request does not justify deleting it.
        is_inconclusive = not (sample.file or is_update)
        is_inconclusive |= sample.may_be_invalid and isinstance(error, BadRequest)
        if is_access_denied(error.__cause__) or is_queued:
            aws.report(f"Warning: {archive_name} is deployed but not tested. {error}")
        elif is_inconclusive:
            aws.report(
                f"Warning: {archive_name} is deployed, but failed a synthetic request. {error}\n"
                "Test it with `inference-kit invoke`, and pass a real request as --sample."
            )
        else:
            lines = [f"{description} for {archive_name} failed: {error}"]
            if not sample.file:
                lines += ["If the model needs real data, pass --sample FILE or --skip-sample."]
            if spec.endpoint_type == "multi-model":
                lines += ["Give a corrected archive a new file name: instances cache by name."]
            raise UsageError("\n".join(lines)) from error
    else:
        aws.report(f"{description} for {archive_name} succeeded.")


def _send_sample(aws: AwsClient, spec: EndpointSpec, archive_name: str, sample: Sample) -> None:
    is_async = spec.endpoint_type == "async"
    client = Client(
        spec.name,
        session=aws.session,
        model=sample.model if sample.needs_model_name else None,
        target_model=archive_name if spec.endpoint_type == "multi-model" else None,
        variant=spec.variant_name if len(spec.config["ProductionVariants"]) > 1 else None,
        # The execution role can read the archive's prefix.
        async_input=spec.container["ModelDataUrl"].rpartition("/")[0] if is_async else None,
        timeout=_ASYNC_TIMEOUT_SECONDS if is_async else None,
    )
    for remaining_attempts in reversed(range(_MAX_ATTEMPTS)):
        try:
            client.invoke(sample.body, sample.content_type)
            return
        except Unavailable:
            if not remaining_attempts:
                raise
            aws.sleep_intervals(3)
