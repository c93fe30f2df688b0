"""The settings of `deploy`, and their preservation across updates."""

import json

import pytest

from inference_kit.tools.aws import storage
from tests.aws_account import ROLE
from tests.tools.aws.inspection import (
    OLD_IMAGE,
    SHOP_FLAGS,
    create_unmanaged_endpoint,
    describe_live,
    describe_model,
    make_bucket,
    parse_printed_calls,
    read_tags,
)

NAME_FLAGS = ("--name", "shop")
VPC = {"Subnets": ["s-1", "s-2"], "SecurityGroupIds": ["g-1"]}
G5_WITH_VOLUME = {"InstanceType": "ml.g5.xlarge", "VolumeSizeInGB": 50}
WORKERS = "SAGEMAKER_GUNICORN_WORKERS"


@pytest.fixture
def config_file(tmp_path):
    def write_config(content):
        path = tmp_path / "aws.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return "--config", path

    return write_config


def test_flags_are_applied_and_preserved(aws, run_cli, make_archive):
    make_bucket(aws, "mine")
    flags = """--subnet s-1 --subnet s-2 --security-group g-1 --network-isolation --kms-key key
        --tag team=a=b --capture s3://seen/x --env OLD=1 --bucket mine/ml
        --instance-type ml.c5.xlarge --instances 4 --image-uri example.com/mine:1"""
    for argv in ([*SHOP_FLAGS, *flags.split()], NAME_FLAGS):
        exit_code, output = run_cli("deploy", make_archive(image="2.19"), *argv)
        assert exit_code == 0, output
        config, variant, container = describe_live(aws)
        model = describe_model(aws, variant)
        assert (model["VpcConfig"], model["EnableNetworkIsolation"]) == (VPC, True)
        assert (model["ExecutionRoleArn"], container["Image"]) == (ROLE, "example.com/mine:1")
        assert (variant["InstanceType"], variant["InitialInstanceCount"]) == ("ml.c5.xlarge", 4)
        capture = config["DataCaptureConfig"]
        assert capture["DestinationS3Uri"] == "s3://seen/x" and capture["EnableCapture"]
        upload = storage.S3Location.parse(container["ModelDataUrl"])
        assert str(upload).startswith(f"s3://mine/ml/inference-kit/shop/{model['ModelName']}")
        stored = aws.client("s3").head_object(Bucket="mine", Key=upload.key)
        assert config["KmsKeyId"] == capture["KmsKeyId"] == stored["SSEKMSKeyId"] == "key"
        assert container["Environment"]["OLD"] == "1"
        endpoint = aws.client("sagemaker").describe_endpoint(EndpointName="shop")
        config_arn = model["ModelArn"].replace(":model/", ":endpoint-config/")
        for arn in (model["ModelArn"], config_arn, endpoint["EndpointArn"]):
            assert read_tags(aws, arn)["team"] == "a=b"

    flags = "--unset-env OLD --no-network-isolation --subnet s-3,s-4 --tag cost=1 --image 2.19"
    assert run_cli("deploy", *NAME_FLAGS, *flags.split())[0] == 0
    _, variant, updated = describe_live(aws)
    model = describe_model(aws, variant)
    assert (
        model["VpcConfig"] == VPC | {"Subnets": ["s-3", "s-4"]}
        and not model["EnableNetworkIsolation"]
    )
    assert "OLD" not in updated["Environment"] and ":2.19.0-cpu" in updated["Image"]
    assert updated["ModelDataUrl"] == container["ModelDataUrl"]
    assert read_tags(aws, endpoint["EndpointArn"]).items() >= {("team", "a=b"), ("cost", "1")}


def test_default_variables_are_recomputed_and_user_variables_preserved(aws, run_cli, make_archive):
    def deploy_and_count_workers(*flags):
        assert run_cli("deploy", make_archive(), *SHOP_FLAGS, *flags)[0] == 0
        return int(describe_live(aws)[2]["Environment"].get(WORKERS, 1))

    large = deploy_and_count_workers("--instance-type", "ml.c5.9xlarge")
    assert deploy_and_count_workers("--instance-type", "ml.c5.large") < large
    assert (
        deploy_and_count_workers("--instance-type", "ml.c5.9xlarge", "--env", f"{WORKERS}={large}")
        == large
    )
    assert deploy_and_count_workers("--instance-type", "ml.c5.large") == large
    assert deploy_and_count_workers("--unset-env", WORKERS) < large


def test_an_update_without_an_archive_adds_no_variable(aws, run_cli, make_archive):
    make_bucket(aws, "external")
    aws.client("s3").upload_file(str(make_archive()), "external", "model.tar.gz")
    create_unmanaged_endpoint(
        aws, variant={"InstanceType": "ml.c5.9xlarge"}, container={"Environment": {"A": "1"}}
    )
    assert run_cli("deploy", *NAME_FLAGS, "--take-over", "--autoscale", "2:4")[0] == 0
    assert not aws.updates
    assert run_cli("deploy", *NAME_FLAGS, "--take-over", "--env", "B=2")[0] == 0
    assert describe_live(aws)[2]["Environment"] == {"A": "1", "B": "2"}
    assert run_cli("deploy", make_archive(), *NAME_FLAGS)[0] == 0
    assert WORKERS in describe_live(aws)[2]["Environment"]


def test_network_isolation_is_rejected_if_current_archive_needs_pip(aws, run_cli, make_archive):
    assert (
        run_cli("deploy", make_archive(files={"code/requirements.txt": "tqdm"}), *SHOP_FLAGS)[0]
        == 0
    )
    exit_code, output = run_cli("deploy", *NAME_FLAGS, "--network-isolation")
    assert exit_code == 1 and "fails under network isolation" in output and not aws.updates


def test_unmanaged_settings_are_preserved(aws, run_cli, make_archive):
    tags = {"Tags": [{"Key": "team", "Value": "risk"}]}
    guardrails = {
        "RollingUpdatePolicy": {
            "WaitIntervalInSeconds": 5,
            "MaximumBatchSize": {"Type": "INSTANCE_COUNT", "Value": 1},
        }
    }
    create_unmanaged_endpoint(aws, "other")
    size = {"InstanceType": "ml.c5.large", "InitialInstanceCount": 2}
    variants = [
        {"VariantName": "a", "ModelName": "other", **size},
        {"VariantName": "b", "ModelName": "shop", "VolumeSizeInGB": 30, **size},
    ]
    rest = {"KmsKeyId": "key", "MetricsConfig": {"EnableEnhancedMetrics": True}}
    create_unmanaged_endpoint(
        aws,
        model={"VpcConfig": VPC, "EnableNetworkIsolation": True, **tags},
        container={"Environment": {WORKERS: "7"}},
        config={"ProductionVariants": variants, **rest, **tags},
        endpoint={"DeploymentConfig": guardrails},
    )
    aws.endpoints["shop"]["ProductionVariants"][0] |= {
        "DesiredInstanceCount": 6,
        "DesiredWeight": 9.0,
    }
    update = ("deploy", make_archive(image="2.20"), *NAME_FLAGS, "--take-over")
    assert "variants 'a', 'b'. Select one" in run_cli(*update)[1]
    exit_code, output = run_cli(*update, "--variant", "b")
    assert exit_code == 0, output

    (call,) = aws.updates
    config = aws.created["EndpointConfig", release := call["EndpointConfigName"]]
    variants[0] |= {"InitialInstanceCount": 6, "InitialVariantWeight": 9.0, "VolumeSizeInGB": 8}
    variants[1] |= {"ModelName": release, "InitialVariantWeight": 1.0}
    assert config == {"EndpointConfigName": release, "ProductionVariants": variants, **rest}
    assert call["DeploymentConfig"] == guardrails
    model = describe_model(aws, variants[1])
    assert (model["VpcConfig"], model["EnableNetworkIsolation"]) == (VPC, True)
    assert model["PrimaryContainer"]["Environment"][WORKERS] == "7"
    assert ":2.20.0-cpu" in model["PrimaryContainer"]["Image"]
    assert read_tags(aws, model["ModelArn"])["team"] == "risk"
    assert aws.requests[-1][0]["X-Amzn-Sagemaker-Target-Variant"] == "b"


def test_a_pipeline_keeps_its_other_containers(aws, run_cli, make_archive):
    first = {"Image": "example.com/prepare:1", "Environment": {"A": "1"}}
    create_unmanaged_endpoint(aws, model={"Containers": [first, {"Image": OLD_IMAGE}]})
    assert run_cli("deploy", make_archive(), *NAME_FLAGS, "--take-over")[0] == 0
    unchanged, replaced = aws.created["Model", aws.updates[0]["EndpointConfigName"]]["Containers"]
    assert unchanged == first and replaced["Image"] == OLD_IMAGE and "ModelDataUrl" in replaced


def test_model_package_variables_are_preserved(aws, run_cli, make_archive):
    container = {"Image": OLD_IMAGE, "ModelDataUrl": "s3://a/b", "Environment": {"A": "1"}}
    package = aws.client("sagemaker").create_model_package(
        ModelPackageName="p", InferenceSpecification={"Containers": [container]}
    )
    create_unmanaged_endpoint(
        aws, model={"Containers": [{"ModelPackageName": package["ModelPackageArn"]}]}
    )
    exit_code, output = run_cli("deploy", make_archive(), *NAME_FLAGS, "--take-over")
    assert exit_code == 0, output
    assert (
        describe_live(aws)[2]["Environment"]["A"] == "1"
        and "ModelPackageName" not in describe_live(aws)[2]
    )


def test_current_serverless_concurrency_is_preserved(aws, run_cli, make_archive):
    run_cli("deploy", make_archive(), *SHOP_FLAGS, "--serverless")
    size = {"MemorySizeInMB": 3072, "MaxConcurrency": 40, "ProvisionedConcurrency": 3}
    aws.endpoints["shop"]["ProductionVariants"][0]["CurrentServerlessConfig"] = size
    assert run_cli("deploy", make_archive(), *NAME_FLAGS, "--memory-mb", 2048)[0] == 0
    assert describe_live(aws)[1]["ServerlessConfig"] == size | {"MemorySizeInMB": 2048}
    assert run_cli("rollback", "shop")[0] == 0
    assert describe_live(aws)[1]["ServerlessConfig"] == size


def test_data_capture_absent_from_config_is_preserved(aws, run_cli, make_archive):
    create_unmanaged_endpoint(aws)
    summary = {
        "EnableCapture": True,
        "CurrentSamplingPercentage": 5,
        "DestinationS3Uri": "s3://a/b",
    }
    aws.endpoints["shop"]["DataCaptureConfig"] = summary | {
        "KmsKeyId": "",
        "CaptureStatus": "Started",
    }
    assert run_cli("deploy", make_archive(), *NAME_FLAGS, "--take-over")[0] == 0
    capture = describe_live(aws)[0]["DataCaptureConfig"]
    assert (capture["InitialSamplingPercentage"], capture["DestinationS3Uri"]) == (5, "s3://a/b")


def test_dry_run_shows_the_difference(aws, run_cli, make_archive):
    run_cli(
        "deploy", make_archive(), *SHOP_FLAGS, "--env", "A=1", "--env", "B=2", "--kms-key", "key"
    )
    before = aws.list_resources()
    flags = ("--instances", 3, "--unset-env", "A", "--tag", "team=x", "--dry-run")
    exit_code, output = run_cli("deploy", *NAME_FLAGS, *flags)
    assert exit_code == 0 and aws.list_resources() == before and not aws.updates
    assert {line[2:] for line in output.splitlines() if line[2:4] in ("+ ", "- ", "~ ")} == {
        '- Model.PrimaryContainer.Environment.A: "1"',
        "~ EndpointConfig.ProductionVariants.AllTraffic.InitialInstanceCount: 1 -> 3",
        *(f'+ {part}.Tags.team: "x"' for part in ("Model", "EndpointConfig", "Endpoint")),
    }
    assert "sagemaker.update_endpoint" in parse_printed_calls(output)


@pytest.mark.parametrize(
    "flags", [("--instance-type", "ml.m5.huge"), ("--kms-key", "a b"), ("--subnet", "s_1")]
)
def test_a_dry_run_warns_of_a_value_that_the_api_does_not_list(aws, run_cli, make_archive, flags):
    dry_run = (
        "deploy",
        make_archive(),
        *SHOP_FLAGS,
        "--subnet",
        "s-1,s-2",
        "--security-group",
        "g",
        "--dry-run",
    )
    assert "Warning" not in run_cli(*dry_run)[1]
    assert f"cannot be '{flags[1]}'" in run_cli(*dry_run, *flags)[1]


def test_config_file_is_merged_and_flags_override_it(aws, run_cli, make_archive, config_file):
    variant = {"InstanceType": "ml.p3.2xlarge", "InitialInstanceCount": 9, "VolumeSizeInGB": 99}
    file = config_file(
        {
            "CreateModel": {
                "ExecutionRoleArn": ROLE,
                "PrimaryContainer": {"Environment": {"A": "1"}},
            },
            "CreateEndpointConfig": {
                "ProductionVariants": [variant],
                "DataCaptureConfig": {"InitialSamplingPercentage": 5},
            },
        }
    )
    exit_code, output = run_cli(
        "deploy", make_archive(), *NAME_FLAGS, *file, "--instances", 2, "--capture", "s3://a/b"
    )
    assert exit_code == 0, output
    config, created, container = describe_live(aws)
    assert created.items() >= (variant | {"InitialInstanceCount": 2}).items()
    assert config["DataCaptureConfig"]["InitialSamplingPercentage"] == 5
    assert "-gpu-" in container["Image"] and container["Environment"]["A"] == "1"

    file = config_file({"CreateEndpointConfig": {"DataCaptureConfig": None}})
    assert run_cli("deploy", *NAME_FLAGS, *file)[0] == 0
    assert (
        "DataCaptureConfig" not in describe_live(aws)[0]
        and describe_live(aws)[1]["VolumeSizeInGB"] == 99
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "is not JSON"),
        ([], "must be an object"),
        ({"Model": {}}, "It has 'Model'"),
        ({"CreateModel": None}, "Invalid type"),
        ({"CreateModel": {"Vpc": {}}}, 'Unknown parameter in input: "Vpc"'),
        ({"CreateModel": {"EnableNetworkIsolation": "yes"}}, "Invalid type"),
        ({"CreateModel": {"ModelName": "x"}}, "the kit sets 'ModelName'"),
        ({"CreateEndpointConfig": {"ProductionVariants": None}}, "cannot be empty"),
        ({"CreateEndpointConfig": {"DataCaptureConfig": {}}}, "Missing required"),
        (
            {"CreateEndpointConfig": {"ProductionVariants": [G5_WITH_VOLUME]}},
            "--config sets VolumeSizeInGB, which this real-time endpoint on ml.g5.xlarge does not",
        ),
        ({"PutScalingPolicy": {"PolicyType": "StepScaling"}}, "needs --autoscale"),
    ],
)
def test_invalid_config_file_changes_nothing(
    aws, run_cli, make_archive, config_file, content, message
):
    exit_code, output = run_cli("deploy", make_archive(), *SHOP_FLAGS, *config_file(content))
    assert exit_code == 1 and message in output, output
    assert "CreateModel" not in aws.calls and not aws.list_resources()["objects"]
