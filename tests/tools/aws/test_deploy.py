"""Successful deployments, and invalid arguments."""

import subprocess
import sys

import boto3
import pytest

from tests.aws_account import BUCKET
from tests.tools.aws.inspection import (
    NO_RESOURCES,
    SHOP_FLAGS,
    describe_live,
    make_bucket,
    parse_printed_calls,
)

CONTAINER_MODULES = (
    *("cykooz_resizer", "falcon", "google_crc32c", "grpc", "isal", "orjson", "PIL", "pybase64"),
    *("simdjson", "simplejpeg", "tensorflow", "uv"),
)
NEW_AMI = "al2023-ami-sagemaker-inference-gpu-4-1"


def test_real_time(aws, run_cli, make_archive):
    path = make_archive()
    exit_code, output = run_cli("deploy", path, *SHOP_FLAGS, "--instances", 3, "--env", "A=b=c")
    assert exit_code == 0, output
    _, variant, container = describe_live(aws)
    assert (variant["InstanceType"], variant["InitialInstanceCount"]) == ("ml.m5.large", 3)
    assert container["Image"] == (
        "763104351884.dkr.ecr.eu-west-1.amazonaws.com/"
        "tensorflow-inference:2.21.0-cpu-py312-amzn2023-sagemaker"
    )
    assert container["Environment"]["A"] == "b=c"
    assert "MALLOC_MMAP_THRESHOLD_" in container["Environment"]
    assert not [name for name in container["Environment"] if "BATCH" in name]
    key = container["ModelDataUrl"].removeprefix(f"s3://{BUCKET}/")
    assert aws.client("s3").get_object(Bucket=BUCKET, Key=key)["Body"].read() == path.read_bytes()


def test_serverless(aws, run_cli, make_archive):
    assert (
        run_cli("deploy", make_archive(), *SHOP_FLAGS, "--serverless", "--memory-mb", 2048)[0] == 0
    )
    variant = describe_live(aws)[1]
    assert variant["ServerlessConfig"] == {"MemorySizeInMB": 2048, "MaxConcurrency": 5}
    assert "InstanceType" not in variant


def test_async_increases_timeouts_unless_overridden(aws, run_cli, make_archive):
    user_variable = "SAGEMAKER_TFS_WAIT_TIME_SECONDS"
    make_bucket(aws, "out")
    flags = ("--async", "--async-output", "s3://out/x", "--env", f"{user_variable}=99")
    assert run_cli("deploy", make_archive(), *SHOP_FLAGS, *flags)[0] == 0
    config, _, container = describe_live(aws)
    assert config["AsyncInferenceConfig"]["OutputConfig"] == {
        "S3OutputPath": "s3://out/x",
        "S3FailurePath": "s3://out/x/failures",
    }
    assert container["Environment"]["SAGEMAKER_NGINX_PROXY_READ_TIMEOUT_SECONDS"] == "3600"
    assert container["Environment"]["SAGEMAKER_GUNICORN_TIMEOUT_SECONDS"] == "3600"
    assert container["Environment"][user_variable] == "99"


def test_multi_model_adds_archives_and_never_replaces_one(aws, run_cli, make_archive):
    a, b = make_archive("a.tar.gz"), make_archive("b.tar.gz")
    assert run_cli("deploy", a, *SHOP_FLAGS, "--multi-model")[0] == 0
    assert run_cli("deploy", a, b, *SHOP_FLAGS, "--multi-model")[0] == 0
    container = describe_live(aws)[2]
    assert container["Mode"] == "MultiModel"
    both = [container["ModelDataUrl"] + name for name in ("a.tar.gz", "b.tar.gz")]
    assert aws.list_resources()["objects"] == both
    assert "CreateEndpoint" in aws.calls and "UpdateEndpoint" not in aws.calls

    assert run_cli("deploy", a, *SHOP_FLAGS, "--multi-model", "--instances", 2)[0] == 0
    assert describe_live(aws)[1]["InitialInstanceCount"] == 2
    assert aws.list_resources()["objects"] == both

    exit_code, output = run_cli(
        "deploy", make_archive("new/a.tar.gz", image="2.21"), *SHOP_FLAGS, "--multi-model"
    )
    assert exit_code == 1 and "new file name" in output
    exit_code, output = run_cli(
        "deploy", make_archive("c.tar.gz", image="2.18"), *SHOP_FLAGS, "--multi-model"
    )
    assert exit_code == 1 and "endpoint's image" in output
    exit_code, output = run_cli("deploy", a, *SHOP_FLAGS, "--async")
    assert exit_code == 1 and "is multi-model, and an update cannot make it async" in output
    assert run_cli("deploy", make_archive("d.tar.gz"), "--name", "shop")[0] == 0
    assert aws.requests[-1][0]["X-Amzn-Sagemaker-Target-Model"] == "d.tar.gz"


def test_serverless_default_memory_is_within_default_quota(aws, run_cli, make_archive):
    assert run_cli("deploy", make_archive(), *SHOP_FLAGS, "--serverless")[0] == 0
    assert describe_live(aws)[1]["ServerlessConfig"]["MemorySizeInMB"] == 3072


def test_model_load_timeout_is_increased(aws, run_cli, make_archive):
    run_cli("deploy", make_archive(), *SHOP_FLAGS)
    assert int(describe_live(aws)[2]["Environment"]["SAGEMAKER_TFS_WAIT_TIME_SECONDS"]) >= 600


def test_eventually_consistent_config_is_retried(aws, run_cli, make_archive):
    for call in ("CreateEndpoint", "UpdateEndpoint"):
        aws.invisible_config_calls = 2
        assert run_cli("deploy", make_archive(), *SHOP_FLAGS)[0] == 0
        assert aws.calls.count(call) == 3


@pytest.mark.parametrize(
    ("flags", "ami"),
    [
        (["ml.g4dn.xlarge"], "al2-ami-sagemaker-inference-gpu-3-1"),
        (["ml.g7e.2xlarge"], None),
        (["ml.g5.xlarge", "--ami-version", "default"], None),
        (["ml.g7e.2xlarge", "--ami-version", NEW_AMI], NEW_AMI),
    ],
)
def test_gpu_host_image(aws, run_cli, make_archive, flags, ami):
    assert run_cli("deploy", make_archive(), *SHOP_FLAGS, "--instance-type", *flags)[0] == 0
    assert describe_live(aws)[1].get("InferenceAmiVersion") == ami
    assert run_cli("deploy", make_archive(), "--name", "shop")[0] == 0
    assert describe_live(aws)[1].get("InferenceAmiVersion") == ami
    assert (
        run_cli("deploy", make_archive(), "--name", "shop", "--instance-type", "ml.m5.large")[0]
        == 0
    )
    assert (
        "InferenceAmiVersion" not in describe_live(aws)[1]
        and "-cpu-" in describe_live(aws)[2]["Image"]
    )


def test_s3_archive_is_neither_copied_nor_deleted(aws, run_cli, make_archive):
    s3 = aws.client("s3")
    s3.create_bucket(Bucket="mine", CreateBucketConfiguration={"LocationConstraint": "eu-west-1"})
    s3.upload_file(str(make_archive(image="2.18")), "mine", "run/model.tar.gz")
    assert run_cli("deploy", "s3://mine/run/model.tar.gz", *SHOP_FLAGS)[0] == 0
    container = describe_live(aws)[2]
    assert container["ModelDataUrl"] == "s3://mine/run/model.tar.gz"
    assert ":2.18.0-" in container["Image"]
    assert run_cli("delete", "shop")[0] == 0
    assert aws.list_resources() == {**NO_RESOURCES, "objects": ["s3://mine/run/model.tar.gz"]}


def test_role_name_and_custom_bucket(aws, run_cli, make_archive):
    role = aws.client("iam").create_role(RoleName="R", Path="/ml/", AssumeRolePolicyDocument="{}")
    constraint = {"LocationConstraint": "eu-west-1"}
    aws.client("s3").create_bucket(Bucket="mine", CreateBucketConfiguration=constraint)
    name = "n" * 63
    assert (
        run_cli("deploy", make_archive(), "--name", name, "--role", "R", "--bucket", "mine/x")[0]
        == 0
    )
    _, variant, container = describe_live(aws, name)
    assert len(variant["ModelName"]) == 63
    assert container["ModelDataUrl"].startswith("s3://mine/x/inference-kit/")
    model = aws.client("sagemaker").describe_model(ModelName=variant["ModelName"])
    assert model["ExecutionRoleArn"] == role["Role"]["Arn"]


@pytest.mark.parametrize(
    ("archive_options", "flags", "image", "instance_type"),
    [
        ({"image": "2.16"}, [], "inference:2.16.1-cpu-py310", "ml.m5.large"),
        ({"image": "2.19", "arch": "arm"}, [], "inference-arm64:2.19.0-cpu", "ml.m6g.large"),
        ({}, ["--instance-type", "ml.c7g.large"], "inference-arm64:2.19.0", "ml.c7g.large"),
        ({}, ["--instance-type", "ml.g5.xlarge"], ":2.21.0-gpu-py312", "ml.g5.xlarge"),
        ({}, ["--image", "2.18"], "inference:2.18.0-cpu", "ml.m5.large"),
        ({}, ["--image-uri", "example.com/mine:1"], "example.com/mine:1", "ml.m5.large"),
    ],
)
def test_dry_run_shows_the_calls_without_credentials(
    aws, run_cli, make_archive, monkeypatch, archive_options, flags, image, instance_type
):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    exit_code, output = run_cli(
        "deploy", make_archive(**archive_options), *SHOP_FLAGS, "--dry-run", *flags
    )
    assert exit_code == 0, output
    upload, model, config, endpoint = parse_printed_calls(output).values()
    assert image in model["PrimaryContainer"]["Image"]
    assert model["PrimaryContainer"]["ModelDataUrl"].endswith(upload["Key"])
    (variant,) = config["ProductionVariants"]
    assert variant["InstanceType"] == instance_type
    assert ("InferenceAmiVersion" in variant) == ("gpu" in image)
    assert endpoint["EndpointConfigName"] == config["EndpointConfigName"]


@pytest.mark.parametrize(
    ("archive_options", "flags", "message"),
    [
        ({"script": "import tensorflow\ndef handler(d, c): pass\n"}, [], "tensorflow"),
        ({"model_path": "export"}, [], "would fail"),
        ({"model_path": "tabular/1"}, ["--multi-model"], "root"),
        ({"image": "2.20"}, ["--instance-type", "ml.c7g.large"], "packaged for x86"),
        ({"image": "2.19", "arch": "arm"}, ["--instance-type", "ml.g4dn.xlarge"], "for arm"),
        ({"image": "2.19", "arch": "arm"}, ["--serverless"], "serverless hosting has an x86"),
        ({}, ["--instance-type", "ml.inf2.xlarge"], "accelerator"),
        ({}, ["--instance-type", "m5.large"], "such as ml.m5.large"),
        ({}, ["--serverless", "--instances", "2"], "no instances"),
        ({}, ["--memory-mb", "1024"], "--serverless"),
        ({}, ["--name", "my_model"], "letters, digits and hyphens"),
        ({}, ["--bucket", "absent"], "no bucket 'absent'"),
        ({}, ["--role", "Absent"], "Absent"),
        ({}, ["--multi-model", "--instance-type", "ml.g5.xlarge"], "only with Triton"),
        ({}, ["--subnet", "subnet-1"], "both --subnet and --security-group"),
        ({}, ["--subnet", "subnet-0a1b2c3d", "--security-group", "sg-0a1b2c3d"], "2 subnets"),
        ({}, ["--subnet", "subnet-1,subnet-1", "--security-group", "sg-1"], "2 subnets"),
        ({}, ["--serverless", "--network-isolation"], "no --network-isolation"),
        ({}, ["--serverless", "--canary", "10"], "no --canary"),
        ({}, ["--serverless", "--autoscale", "1:2"], "no instances"),
        ({}, ["--async", "--capture", "s3://x/y"], "no --capture"),
        ({}, ["--capture", "here"], "s3://bucket/key"),
        ({}, ["--autoscale", "0:2"], "Only an --async endpoint"),
        ({}, ["--autoscale", "1:2", "--instance-type", "ml.t2.large"], "cannot scale"),
        ({}, ["--autoscale", "1:2", "--instances", "3"], "outside the auto scaling"),
        ({}, ["--tag", "inference-kit=x"], "reserved"),
        ({}, ["--tag", "a=b,c"], "only letters"),
        ({}, ["--env", "A=" + "é" * 513], "Environment.A' is 1,026 bytes"),
        ({"files": {"code/requirements.txt": "x"}}, ["--network-isolation"], "pip installs"),
    ],
)
def test_invalid_arguments_create_no_resource(
    aws, run_cli, make_archive, archive_options, flags, message
):
    exit_code, output = run_cli("deploy", make_archive(**archive_options), *SHOP_FLAGS, *flags)
    assert exit_code == 1 and message in output, output
    assert aws.list_resources() == NO_RESOURCES


def test_invalid_archives_bucket_and_region_are_rejected(
    aws, run_cli, make_archive, models, monkeypatch
):
    a, b = make_archive("a.tar.gz", image="2.19"), make_archive("b.tar.gz", image="2.20")
    assert "need --multi-model" in run_cli("deploy", a, b, *SHOP_FLAGS)[1]
    assert "different images" in run_cli("deploy", a, b, *SHOP_FLAGS, "--multi-model")[1]
    duplicate = make_archive("other/a.tar.gz", image="2.19")
    assert "Rename them" in run_cli("deploy", a, duplicate, *SHOP_FLAGS, "--multi-model")[1]
    assert "inference-kit package" in run_cli("deploy", models / "tabular", *SHOP_FLAGS)[1]
    assert "Pass --role" in run_cli("deploy", a, "--name", "shop")[1]
    constraint = {"LocationConstraint": "eu-west-2"}
    boto3.Session().client("s3", "eu-west-2").create_bucket(
        Bucket="far", CreateBucketConfiguration=constraint
    )
    assert "is in eu-west-2" in run_cli("deploy", a, *SHOP_FLAGS, "--bucket", "far")[1]
    assert aws.list_resources() == NO_RESOURCES
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    assert "Pass --region" in run_cli("deploy", a, *SHOP_FLAGS)[1]


@pytest.mark.parametrize("version", ["2.14", "2.16", "2.18"])
def test_archive_for_unpatched_image_is_deployed_with_warning(aws, run_cli, make_archive, version):
    exit_code, output = run_cli("deploy", make_archive(image=version), *SHOP_FLAGS)
    assert exit_code == 0 and f"ended security patches for the {version} x86 image" in output
    assert f"tensorflow-inference:{version}." in describe_live(aws)[2]["Image"]


def test_deploy_needs_only_base_dependencies_and_boto3(aws, make_archive):
    argv = ["deploy", make_archive(script="from inference_kit import handler\n"), *SHOP_FLAGS]
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({CONTAINER_MODULES!r}))\n"
        "from inference_kit.tools.cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", script, *argv, "--skip-check"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0 and "succeeded" in process.stdout, process.stderr
    process = subprocess.run(command[:-1], capture_output=True, text=True)
    assert "Error in model.tar.gz" in process.stdout, process.stdout + process.stderr


def test_skip_check(aws, run_cli, make_archive):
    path = make_archive(script="import only_in_my_image\ndef handler(d, c): pass\n")
    assert run_cli("deploy", path, *SHOP_FLAGS)[0] == 1
    assert run_cli("deploy", path, *SHOP_FLAGS, "--skip-check")[0] == 0
