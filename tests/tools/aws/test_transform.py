"""`transform` with S3 paths."""

import gzip
import json
import random
import re
import signal

import pandas as pd
import pytest

from inference_kit.codecs.table.job_header import decode_job_header
from tests.aws_account import ROLE
from tests.tools.aws.inspection import NO_RESOURCES, make_bucket, parse_printed_calls


@pytest.fixture
def transform(aws, run_cli, make_archive):
    s3 = aws.client("s3")
    s3.create_bucket(Bucket="data", CreateBucketConfiguration={"LocationConstraint": "eu-west-1"})

    def run_transform(
        keys, source="s3://data/in", *flags, output="s3://data/out", **archive_options
    ):
        for key in keys:
            s3.put_object(Bucket="data", Key=key, Body=b"" if "_SUCCESS" in key else b"1\n")
        result = run_cli(
            "transform", make_archive(**archive_options), source, output, "--role", ROLE, *flags
        )
        assert aws.list_resources() == {
            **NO_RESOURCES,
            "objects": sorted(f"s3://data/{key}" for key in keys),
        }
        return result

    return run_transform


def describe_job(aws):
    sagemaker = aws.client("sagemaker")
    (job,) = sagemaker.list_transform_jobs()["TransformJobSummaries"]
    return sagemaker.describe_transform_job(TransformJobName=job["TransformJobName"])


@pytest.mark.parametrize(
    ("names", "content_type", "compression", "split", "accept", "assemble"),
    [
        ("a.csv b.CSV _SUCCESS", "text/csv", "None", "Line", "text/csv", "Line"),
        ("a.jsonl.gz", "application/jsonlines", "Gzip", "Line", "application/jsonlines", "Line"),
        (
            "a.tfrecord",
            "application/x-tfrecord",
            "None",
            "TFRecord",
            "application/jsonlines",
            "Line",
        ),
        ("a.jpg x/b.png", "application/x-image", "None", "None", "application/json", "None"),
        ("a.npy", "application/x-npy", "None", "None", "application/json", "None"),
    ],
)
def test_job_request_depends_on_input_format(
    aws, transform, names, content_type, compression, split, accept, assemble
):
    exit_code, output = transform([f"in/{name}" for name in names.split()] + ["in2/other.txt"])
    assert exit_code == 0, output
    job = describe_job(aws)
    assert job["TransformInput"] == {
        "DataSource": {"S3DataSource": {"S3DataType": "S3Prefix", "S3Uri": "s3://data/in/"}},
        "ContentType": content_type,
        "CompressionType": compression,
        "SplitType": split,
    }
    expected = {"S3OutputPath": "s3://data/out/", "Accept": accept, "AssembleWith": assemble}
    assert job["TransformOutput"] == expected
    assert job["BatchStrategy"] == ("SingleRecord" if split == "None" else "MultiRecord")
    assert job["MaxPayloadInMB"] * job["MaxConcurrentTransforms"] <= 100


def test_no_more_instances_than_files(aws, transform):
    assert (
        "Using 2 of 5" in transform(["in/a.csv", "in/b.csv"], "s3://data/in", "--instances", 5)[1]
    )
    assert describe_job(aws)["TransformResources"]["InstanceCount"] == 2


def test_dry_run(aws, transform, monkeypatch):
    flags = ("--dry-run", "--columns", "a,b", "--error-lines", "--instance-type", "ml.g5.xlarge")
    exit_code, output = transform([], "s3://data/in/a.csv", *flags)
    assert exit_code == 0, output
    calls = parse_printed_calls(output)
    container = calls["sagemaker.create_model"]["PrimaryContainer"]
    assert "-gpu-" in container["Image"]
    assert container["Environment"].items() >= {
        ("INFERENCE_KIT_COLUMNS", "a,b"),
        ("INFERENCE_KIT_ERROR_LINES", "true"),
        ("SAGEMAKER_GUNICORN_TIMEOUT_SECONDS", "3600"),
    }
    assert calls["sagemaker.create_transform_job"]["TransformInput"]["SplitType"] == "Line"
    assert not aws.client("sagemaker").list_transform_jobs()["TransformJobSummaries"]


def test_dry_run_lists_input_prefix(transform):
    exit_code, output = transform(["in/a.jsonl"], "s3://data/in", "--dry-run")
    assert exit_code == 0, output
    job = parse_printed_calls(output)["sagemaker.create_transform_job"]
    assert job["TransformInput"]["ContentType"] == "application/jsonlines"


@pytest.mark.parametrize(
    ("keys", "source", "destination", "message"),
    [
        ([], "s3://data/in", "s3://data/out", "no input"),
        (["in/a.csv", "out/a.csv.out"], "s3://data/in", "s3://data/out", "already holds results"),
        (["in/a.csv"], "s3://data/in", "s3://data/in/out", "inside the input"),
        (["a.csv", "a.csv.old"], "s3://data/a.csv", "s3://data/out", "also read 'a.csv.old'"),
        (["in/a.csv", "in/b.npy"], "s3://data/in", "s3://data/out", "one format"),
        (["in/a.csv"], "s3://data/in", "here", "both"),
    ],
)
def test_invalid_input_and_output_are_rejected(aws, transform, keys, source, destination, message):
    exit_code, output = transform(keys, source, output=destination)
    assert exit_code == 1 and message in output, output
    assert "CreateModel" not in aws.calls


def test_arm_archive_is_rejected(transform):
    assert "--arch x86" in transform(["in/a.csv"], image="2.19", arch="arm")[1]


def test_failed_job_reports_failure_reason(aws, transform):
    aws.failure = "ClientError: See job logs for more information"
    exit_code, output = transform(["in/a.csv"])
    assert exit_code == 1 and aws.failure in output and "/aws/sagemaker/TransformJobs" in output


def test_interrupt_stops_the_job(aws, transform, interrupt):
    aws.pending_polls = 5
    interrupt()
    assert transform(["in/a.csv"])[0] == 130
    assert "StopTransformJob" in aws.calls


def test_sighup_does_not_stop_job(aws, start_job, interrupt):
    interrupt(before=lambda: signal.raise_signal(signal.SIGHUP))
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup it is ignored
    try:
        job, _ = start_job()
    finally:
        signal.signal(signal.SIGHUP, before)
    assert "StopTransformJob" not in aws.calls and aws.list_resources()["models"] == [job]


def test_settings(aws, run_cli, make_archive, tmp_path):
    config = tmp_path / "aws.json"
    extra = {"DataProcessing": {"JoinSource": "Input"}, "TransformResources": {"InstanceCount": 3}}
    config.write_text(json.dumps({"CreateTransformJob": extra, "UpdateEndpoint": {}}))
    job = (
        "transform",
        make_archive(),
        "s3://data/a.csv",
        "s3://data/out",
        "--role",
        ROLE,
        "--dry-run",
    )
    flags = "--subnet s1,s2 --security-group g --network-isolation --kms-key k --tag a=b"
    output = run_cli(*job, *flags.split(), "--capture", "s3://data/seen", "--config", config)[1]
    upload, model, request = parse_printed_calls(output).values()
    assert upload["ExtraArgs"]["SSEKMSKeyId"] == "k"
    assert model["VpcConfig"] == {"Subnets": ["s1", "s2"], "SecurityGroupIds": ["g"]}
    assert model["EnableNetworkIsolation"] is True
    assert all({"Key": "a", "Value": "b"} in call["Tags"] for call in (model, request))
    assert request["TransformOutput"]["KmsKeyId"] == "k"
    assert request["TransformResources"].items() >= {("VolumeKmsKeyId", "k"), ("InstanceCount", 3)}
    assert request["DataCaptureConfig"] == {"DestinationS3Uri": "s3://data/seen", "KmsKeyId": "k"}
    assert request["DataProcessing"] == {"JoinSource": "Input"}

    output = run_cli(*job, "--kms-key", "k", "--instance-type", "ml.g4dn.xlarge")[1]
    instances = parse_printed_calls(output)["sagemaker.create_transform_job"]["TransformResources"]
    assert "VolumeKmsKeyId" not in instances and "535" in instances["TransformAmiVersion"]


def test_long_variable_is_set_on_job(aws, run_cli, make_archive):
    job = (
        "transform",
        make_archive(),
        "s3://data/a.csv",
        "s3://data/out",
        "--role",
        ROLE,
        "--dry-run",
    )
    columns = ",".join(f"column_{number}" for number in range(200))
    _, model, request = parse_printed_calls(run_cli(*job, "--columns", columns)[1]).values()
    assert request["Environment"] == {"INFERENCE_KIT_COLUMNS": columns}
    assert "INFERENCE_KIT_COLUMNS" not in model["PrimaryContainer"]["Environment"]
    exit_code, output = run_cli(*job, "--columns", columns.replace("column", "c" * 60))
    assert exit_code == 1 and "the limit is 10,240" in output


@pytest.fixture
def start_job(aws, run_cli, make_archive):
    """A function that starts a job that never ends, and returns its name and the output."""
    make_bucket(aws, "data")
    aws.client("s3").put_object(Bucket="data", Key="in/a.csv", Body=b"1\n")

    def run_transform(*flags):
        aws.pending_polls = 1000
        output = run_cli(
            "transform", make_archive(), "s3://data/in", "s3://data/out", "--role", ROLE, *flags
        )
        return re.search(r"inference-kit-batch-\S{24}", output[1])[0], output[1]

    return run_transform


def test_no_wait_detaches_from_job(aws, run_cli, start_job):
    job, _ = start_job("--no-wait")
    assert f"{job} is InProgress" in run_cli("status", job)[1]
    aws.write_log("/aws/sagemaker/TransformJobs", f"{job}/i-1", "mine")
    aws.write_log("/aws/sagemaker/TransformJobs", "other/i-1", "not mine")
    assert run_cli("logs", job)[1].endswith(f"{job}/i-1 mine\n")
    second, _ = start_job("--no-wait")
    assert aws.list_resources()["models"] == [job, second] and "StopTransformJob" not in aws.calls
    assert run_cli("delete", second)[0] == 0 and "StopTransformJob" in aws.calls
    assert aws.list_resources()["models"] == [job] and len(aws.list_resources()["objects"]) == 2


def test_next_job_deletes_resources_of_ended_job(aws, run_cli, make_archive, start_job):
    start_job("--no-wait")
    aws.pending_polls = 0
    assert (
        run_cli("transform", make_archive(), "s3://data/in", "s3://data/out", "--role", ROLE)[0]
        == 0
    )
    assert aws.list_resources() == {**NO_RESOURCES, "objects": ["s3://data/in/a.csv"]}


def test_expired_credentials_do_not_stop_a_job(aws, start_job):
    aws.denied_actions.add("describe_transform_job")
    job, output = start_job()
    assert "The job continues" in output and aws.list_resources()["models"] == [job]


@pytest.fixture
def run_job(aws, run_cli, make_archive):
    """A function that starts a job on `inputs`, and returns its environment and the output."""
    make_bucket(aws, "data")

    def run_transform(inputs, *flags, **archive_options):
        for name, body in inputs.items():
            aws.client("s3").put_object(Bucket="data", Key=f"in/{name}", Body=body)
        argv = ["s3://data/in", "s3://data/out", "--role", ROLE, "--no-wait", *flags]
        path = make_archive(script="from inference_kit import handler\n", **archive_options)
        exit_code, output = run_cli("transform", path, *argv, "--skip-check")
        if exit_code:
            assert "CreateModel" not in aws.calls
            return None, output
        job = describe_job(aws)
        model_env = aws.created["Model", job["ModelName"]]["PrimaryContainer"]["Environment"]
        return model_env | (job.get("Environment") or {}), output

    return run_transform


def test_job_environment_has_header_and_flags(run_job):
    numbers = random.Random(0).choices(range(10**6), k=100_000)
    table = "id;height;weight\n" + "".join(f"{number};1,5;{number}\n" for number in numbers)
    files = {"a.csv.gz": gzip.compress(table.encode(), 1)}
    env, output = run_job(files, "--keep", "id", model="one_input_per_column")
    assert env, output
    assert (env["INFERENCE_KIT_KEEP"], env["INFERENCE_KIT_DECIMAL"]) == ("id", ",")
    assert decode_job_header(env["INFERENCE_KIT_TABLE_SAMPLE"]).strip() == "id;height;weight"


@pytest.mark.parametrize("model", ["echo_string", "echo_float32"])
@pytest.mark.parametrize(
    "table",
    [
        "Ann Lee,ann@example.com,NA\nBob Ray,bob@example.com,37",
        "Ann Lee,555-0100,,\nBob Ray,555-0199,41,7",
    ],
)
def test_job_environment_has_no_record(run_job, model, table):
    env, output = run_job({"a.csv": table}, model=model)
    if env is None:
        assert "--no-header" in output
        env, output = run_job({}, "--no-header", model=model)
    assert not decode_job_header(env.pop("INFERENCE_KIT_TABLE_SAMPLE", "")).strip()
    assert "Ann" not in json.dumps(env)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_file_with_other_columns_stops_the_job(run_job, suffix):
    frames = {
        "1": pd.DataFrame({"a": [1], "b": [2]}),
        "2": pd.DataFrame({"B_cm": [2], "A_cm": [1]}),
    }
    files = {
        f"{name}.{suffix}": getattr(frame, f"to_{suffix}")(index=False)
        for name, frame in frames.items()
    }
    requirements = {"code/requirements.txt": "pyarrow"}
    env, output = run_job(files, model="echo_float32", files=requirements)
    assert (
        env is None
        and f"1 of 2 input files are invalid; no job started.\n'in/2.{suffix}'" in output
    )


def test_parquet_job_requires_pyarrow_in_archive(transform):
    exit_code, output = transform(["in/a.parquet"])
    assert exit_code == 1 and "--parquet" in output
