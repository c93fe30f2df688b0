"""How a job splits its input and assembles its output, locally and on SageMaker."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from inference_kit.codecs import media
from inference_kit.codecs.media import CSV, JSON, JSON_LINES, PARQUET, TFEXAMPLE, TFRECORD, TSV
from inference_kit.errors import UsageError, format_names, format_value
from inference_kit.tools.environment import compute_job_concurrency

MB = 1 << 20
MAX_IN_FLIGHT_MB = 100  # SageMaker's limit on MaxPayloadInMB times MaxConcurrentTransforms
LINE_TYPES = (CSV, TSV, JSON_LINES)


@dataclass(frozen=True)
class JobFlags:
    """The command's flags. A value of None is derived from the input files."""

    content_type: str | None = None
    accept: str | None = None
    payload_mb: int | None = None
    concurrency: int | None = None
    single_record: bool = False


@dataclass(frozen=True)
class JobRules:
    content_type: str
    accept: str
    split: str  # SageMaker's SplitType
    gzip: bool
    single_record: bool
    payload_mb: int
    concurrency: int

    @property
    def assemble_lines(self) -> bool:
        return self.split != "None" or media.parse_media_type(self.accept).name in LINE_TYPES

    @property
    def uses_parquet(self) -> bool:
        return PARQUET in (
            media.parse_media_type(self.content_type).name,
            media.parse_media_type(self.accept).name,
        )

    def make_platform_variables(self) -> dict[str, str]:
        """Return the environment variables that SageMaker sets in the job's container."""
        return {
            "SAGEMAKER_BATCH": "true",
            "SAGEMAKER_MAX_PAYLOAD_IN_MB": str(self.payload_mb),
            "SAGEMAKER_BATCH_STRATEGY": "SINGLE_RECORD" if self.single_record else "MULTI_RECORD",
            "SAGEMAKER_MAX_CONCURRENT_TRANSFORMS": str(self.concurrency),
        }


def derive_job_rules(
    sizes: Mapping[str, int], flags: JobFlags, instance_type: str | None = None
) -> JobRules:
    """`sizes` has the size in bytes of each input file, by name."""
    gzip, *others = {name.lower().endswith(".gz") for name in sizes}
    if others:
        raise UsageError("Only some input files are gzipped. Run a separate job for those.")
    content_type = flags.content_type or _detect_content_type(sizes, gzip)
    media_type = media.parse_media_type(content_type).name
    split = "Line" if media_type in LINE_TYPES else "TFRecord" if media_type == TFRECORD else "None"
    default = {CSV: CSV, PARQUET: PARQUET}.get(media_type, JSON if split == "None" else JSON_LINES)
    accept = flags.accept or default
    if media.parse_media_type(accept).name == PARQUET:  # Parquet responses cannot be concatenated
        split = "None"
    if split == "TFRecord" and flags.single_record:
        content_type = TFEXAMPLE  # SageMaker removes a single record's framing

    joinable = (*LINE_TYPES, JSON) if flags.single_record else LINE_TYPES
    if split != "None" and media.parse_media_type(accept).name not in joinable:
        raise UsageError(
            f"The input is split into chunks, and {format_value(accept)} responses cannot be "
            f"joined in one file. Use --accept {JSON_LINES} or {CSV}."
        )

    payload_mb = flags.payload_mb or 6
    if split == "None":
        largest = max(sizes, key=sizes.__getitem__)
        required_mb = math.ceil(sizes[largest] / MB)
        payload_mb = flags.payload_mb or min(max(payload_mb, required_mb), MAX_IN_FLIGHT_MB)
        if required_mb > payload_mb:
            hint = (
                "Raise --payload-mb"
                if required_mb <= MAX_IN_FLIGHT_MB
                else "Divide it into several files"
            )
            raise UsageError(
                f"{format_value(largest)} has {required_mb} MB and is sent as one request, whose "
                f"limit is {payload_mb} MB. {hint}."
            )
    default_concurrency = compute_job_concurrency(instance_type)
    concurrency = flags.concurrency or max(
        1, min(default_concurrency, MAX_IN_FLIGHT_MB // payload_mb)
    )
    if payload_mb * concurrency > MAX_IN_FLIGHT_MB:
        raise UsageError(
            f"--payload-mb={payload_mb} times --concurrency={concurrency} must be "
            f"{MAX_IN_FLIGHT_MB} at most."
        )
    single_record = flags.single_record or split == "None"
    return JobRules(content_type, accept, split, gzip, single_record, payload_mb, concurrency)


def _detect_content_type(names: Mapping[str, int], gzip: bool) -> str:
    name_by_type = {media.detect_by_file_name(name[:-3] if gzip else name): name for name in names}
    if unknown := name_by_type.get(media.BINARY):
        raise UsageError(
            f"Cannot infer the format of {format_value(unknown)} from its name. Pass "
            "--content-type."
        )
    if len(name_by_type) > 1:
        raise UsageError(
            "A job has one format, but the input has several: "
            f"{format_names(name_by_type.values())}. Put each format in a separate directory."
        )
    return next(iter(name_by_type))
