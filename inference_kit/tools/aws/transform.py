"""Starts a batch transform job on SageMaker."""

from inference_kit.errors import UsageError, format_value
from inference_kit.tools.aws import archives, jobs, resources, storage
from inference_kit.tools.aws.arguments import merge_patch, validate_arguments
from inference_kit.tools.aws.client import Arguments, AwsClient
from inference_kit.tools.aws.instances import (
    DEFAULT_INSTANCE_TYPES,
    get_default_ami,
    has_instance_storage,
)
from inference_kit.tools.aws.settings import ModelSettings
from inference_kit.tools.aws.storage import S3Location, Uploader
from inference_kit.tools.batch import archive_compatibility
from inference_kit.tools.batch.rules import JobFlags, JobRules, derive_job_rules
from inference_kit.tools.batch.table_files import inspect_table_files
from inference_kit.tools.environment import (
    ENDPOINT_NAME_VARIABLE,
    MAX_INVOCATION_SECONDS,
    build_container_environment,
)

_MAX_MODEL_VARIABLE_BYTES = 1024  # a longer value is set on the job, whose limit is 10,240


def start_job(
    aws: AwsClient,
    settings: ModelSettings,
    source: S3Location,
    output: S3Location,
    options: JobFlags,
) -> str:
    """Create the model and the job, and return the job's name."""
    resource_patch = settings.patches.get("CreateTransformJob", {}).get("TransformResources") or {}
    instance_type = settings.instance_type or resource_patch.get("InstanceType")
    instance_type = instance_type or DEFAULT_INSTANCE_TYPES["x86"]
    instance_count = settings.instance_count or resource_patch.get("InstanceCount") or 1
    model = settings.patch_model(aws, {})
    container = settings.patch_container({})

    source, sizes = _list_inputs(aws, source, options)
    output /= ""
    rules = derive_job_rules(sizes, options, instance_type)
    user_env: dict[str, str] = container["Environment"]
    _validate_output_prefix(aws, source, output)
    if instance_count > len(sizes) and not aws.dry_run:
        aws.report(f"Using {len(sizes)} of {instance_count} instances: files are not split.")
        instance_count = len(sizes)
    job_name = resources.make_unique_name(jobs.JOB_PREFIX)
    request = _build_job_request(job_name, source, output, rules)
    request = _apply_settings(request, settings, instance_type, instance_count)

    with archives.open_archive(
        aws, settings.archives[0], settings.image_version, instance_type
    ) as archive:
        if archive.target.arch != "x86":
            raise UsageError("Batch transform has no arm instances. Package with --arch x86.")
        archive_compatibility.validate_job_options(archive.root, user_env)
        archive_compatibility.validate_parquet_support(archive.root, rules)
        if not aws.dry_run:
            files = (
                (key, storage.open_object(aws, S3Location(source.bucket, key), sizes[key]))
                for key in sorted(sizes)
            )
            inspection = inspect_table_files(archive.root, files, rules, user_env)
            if errors := [
                f"{format_value(key)}: {text}" for key, text in inspection.errors.items()
            ]:
                summary = f"{len(errors)} of {len(sizes)} input files are invalid; no job started."
                raise UsageError("\n".join([summary, *errors[:3]]))
            user_env |= inspection.environment
        image = archives.resolve_image_uri(
            archive.target, aws.region, instance_type, settings.custom_image
        )
        archives.report_end_of_patch(aws, image, archive.target.arch)
        env = {ENDPOINT_NAME_VARIABLE: jobs.JOB_PREFIX} | build_container_environment(
            user_env, long_calls=True, root=archive.root, instance_type=instance_type
        )
        if not settings.skip_check:
            is_isolated = model.get("EnableNetworkIsolation", False)
            archives.check_archive(aws, archive, env, is_network_isolated=is_isolated)
        for name in [name for name in env if len(env[name].encode()) > _MAX_MODEL_VARIABLE_BYTES]:
            request = merge_patch(request, {"Environment": {name: env.pop(name)}})
        uploader = Uploader(aws, settings.bucket, settings.kms_key)
        upload = None if archive.is_in_s3 else uploader.prefix / job_name / "model.tar.gz"
        model["PrimaryContainer"] = container | {
            "Image": image,
            "ModelDataUrl": str(upload or archive.source),
            "Environment": env,
        }
        model = {"ModelName": job_name, **resources.add_managed_tags(model, jobs.JOB_PREFIX)}
        validate_arguments(aws, "CreateModel", model)
        validate_arguments(aws, "CreateTransformJob", request)

        def delete_resources() -> None:
            jobs.delete_job(aws, job_name)
            if upload:
                storage.delete_upload(aws, upload)

        if not aws.dry_run:
            jobs.clean_up_ended_jobs(aws)
        with aws.undo_on_failure(delete_resources, f"Run: inference-kit delete {job_name}"):
            if upload:
                uploader.prepare_bucket()
                uploader.upload_file(archive.path, upload)
            aws.apply_change("sagemaker", "create_model", **model)
            aws.apply_change("sagemaker", "create_transform_job", **request)
    return job_name


def _list_inputs(
    aws: AwsClient, source: S3Location, options: JobFlags
) -> tuple[S3Location, dict[str, int]]:
    """Return the S3 prefix and the size of each input. The directory `data` becomes `data/`."""
    is_file = "." in source.key.rpartition("/")[2]
    if aws.dry_run and (is_file or options.content_type):  # this case needs no credentials
        return (source if is_file else source / ""), {str(source): 1}
    sizes = storage.list_object_sizes(aws, source)
    if source.key.endswith("/") or source.key not in sizes:
        source /= ""
    elif other_keys := sizes.keys() - {source.key}:
        raise UsageError(
            f"SageMaker treats {source} as a prefix and would also read "
            f"{format_value(min(other_keys))}. Move the input to a separate directory."
        )
    # Empty objects are directory markers, or flags such as _SUCCESS.
    sizes = {key: size for key, size in sizes.items() if size and key.startswith(source.key)}
    if not sizes:
        raise UsageError(f"There is no input at {source}.")
    return source, sizes


def _validate_output_prefix(aws: AwsClient, source: S3Location, output: S3Location) -> None:
    if str(output).startswith(str(source)):
        raise UsageError(f"OUTPUT {output} is inside the input prefix. Use another prefix.")
    for key in {} if aws.dry_run else storage.list_object_sizes(aws, output):
        if key.endswith(".out"):
            raise UsageError(
                f"OUTPUT {output} already holds results, such as {format_value(key)}, which the "
                "job could overwrite. Use another prefix."
            )


def _build_job_request(
    name: str, source: S3Location, output: S3Location, rules: JobRules
) -> Arguments:
    return {
        "TransformJobName": name,
        "ModelName": name,
        "BatchStrategy": "SingleRecord" if rules.single_record else "MultiRecord",
        "MaxPayloadInMB": rules.payload_mb,
        "MaxConcurrentTransforms": rules.concurrency,
        "ModelClientConfig": {"InvocationsTimeoutInSeconds": MAX_INVOCATION_SECONDS},
        "TransformInput": {
            "DataSource": {"S3DataSource": {"S3DataType": "S3Prefix", "S3Uri": str(source)}},
            "ContentType": rules.content_type,
            "CompressionType": "Gzip" if rules.gzip else "None",
            "SplitType": rules.split,
        },
        "TransformOutput": {
            "S3OutputPath": str(output),
            "Accept": rules.accept,
            "AssembleWith": "Line" if rules.assemble_lines else "None",
        },
    }


def _apply_settings(
    request: Arguments, settings: ModelSettings, instance_type: str, instance_count: int
) -> Arguments:
    """Apply the config file to `request`, then the flags."""
    default_ami = {"TransformAmiVersion": get_default_ami(instance_type, is_batch=True)}
    request = merge_patch(request, {"TransformResources": default_ami})
    instances: Arguments = {"InstanceType": instance_type, "InstanceCount": instance_count}
    if ami := settings.ami_version:
        instances["TransformAmiVersion"] = None if ami == "default" else ami
    encryption = {"KmsKeyId": settings.kms_key} if settings.kms_key else {}
    if encryption and not has_instance_storage(instance_type):  # hardware encrypts that storage
        instances["VolumeKmsKeyId"] = settings.kms_key
    patch = {"TransformResources": instances, "TransformOutput": encryption}
    if settings.capture_uri:
        patch["DataCaptureConfig"] = {"DestinationS3Uri": settings.capture_uri, **encryption}
    request = merge_patch(settings.patch_arguments("CreateTransformJob", request), patch)
    return resources.add_managed_tags(request, jobs.JOB_PREFIX)
