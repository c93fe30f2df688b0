"""`deploy --cloudformation`."""

import json

import pytest
from cfnlint.api import lint

from tests.aws_account import BUCKET, REGION
from tests.tools.aws.inspection import (
    NO_RESOURCES,
    SHOP_FLAGS,
    create_unmanaged_endpoint,
    parse_printed_calls,
)

ALL_FLAGS = """--subnet subnet-0123abcd,subnet-4567abcd --security-group sg-0123abcd
    --network-isolation
    --kms-key alias/key --tag team=a --autoscale 2:4 --capture s3://seen/x --canary 50
    --alarm errors --instance-type ml.g5.xlarge"""


@pytest.mark.parametrize(
    "flags", [ALL_FLAGS, "--serverless", "--async --autoscale 0:2", "--multi-model"]
)
def test_template_matches_api_calls_and_passes_cfn_lint(
    aws, run_cli, make_archive, tmp_path, flags
):
    argv, file = ("deploy", make_archive(), *SHOP_FLAGS, *flags.split()), tmp_path / "stack.json"
    exit_code, output = run_cli(*argv, "--cloudformation", file)
    assert exit_code == 0, output
    assert not lint(file.read_text(), [REGION])
    properties = {
        key: resource["Properties"]
        for key, resource in json.loads(file.read_text())["Resources"].items()
    }
    container, resources = properties["Model"]["PrimaryContainer"], aws.list_resources()
    assert resources | {"objects": []} == NO_RESOURCES
    assert resources["objects"][0].startswith(container.pop("ModelDataUrl"))

    calls = parse_printed_calls(run_cli(*argv, "--dry-run")[1])
    model, config = calls["sagemaker.create_model"], calls["sagemaker.create_endpoint_config"]
    del model["ModelName"], model["PrimaryContainer"]["ModelDataUrl"], config["EndpointConfigName"]
    config["ProductionVariants"][0]["ModelName"] = {"Fn::GetAtt": ["Model", "ModelName"]}
    assert (properties["Model"], properties["EndpointConfig"]) == (model, config)
    for key in ("EndpointName", "Tags", "DeploymentConfig"):
        assert properties["Endpoint"].get(key) == calls["sagemaker.create_endpoint"].get(key)
    assert properties.get("ScalableTarget", {}).items() <= (
        calls.get("application-autoscaling.register_scalable_target", {}).items()
    )
    assert ("ScalingPolicy1" in properties) == ("autoscale" in flags)


def test_dry_run_is_offline_and_escapes_user_text(
    aws, run_cli, make_archive, tmp_path, monkeypatch
):
    monkeypatch.setattr("botocore.endpoint.Endpoint.make_request", pytest.fail)
    file = tmp_path / "stack.json"
    argv = ("deploy", make_archive(), "--name", "shop", "--role", "R", "--cloudformation", file)
    assert run_cli(*argv, "--dry-run", "--async", "--env", "A=x${HOME}")[0] == 0
    assert not lint(file.read_text(), [REGION])
    model = json.loads(file.read_text())["Resources"]["Model"]["Properties"]
    assert model["ExecutionRoleArn"] == {"Fn::Sub": "arn:aws:iam::${AWS::AccountId}:role/R"}
    url = model["PrimaryContainer"]["ModelDataUrl"]["Fn::Sub"]
    assert url.replace("${AWS::AccountId}", "123456789012").startswith(f"s3://{BUCKET}/")
    assert model["PrimaryContainer"]["Environment"]["A"] == {"Fn::Join": ["", ["x$", "{HOME}"]]}
    assert "a secret" in run_cli(*argv, "--dry-run", "--env", "A={{resolve:ssm:x}}")[1]


def test_only_an_unedited_template_is_replaced(run_cli, make_archive, tmp_path):
    file = tmp_path / "stack.json"
    argv = ("deploy", make_archive(), *SHOP_FLAGS, "--cloudformation", file)
    run_cli(*argv)
    first = file.read_text()
    assert run_cli(*argv)[0] == 0 and file.read_text() == first
    file.write_text(edited := first.replace("ml.m5.large", "ml.c5.large"))
    assert run_cli(*argv)[0] == 1 and file.read_text() == edited


def test_stack_endpoint_is_neither_updated_nor_deleted(aws, run_cli, make_archive):
    tags = {"inference-kit": "shop", "aws:cloudformation:stack-name": "prod"}
    create_unmanaged_endpoint(
        aws, endpoint={"Tags": [{"Key": k, "Value": v} for k, v in tags.items()]}
    )
    before = aws.list_resources()
    for argv in (["deploy", make_archive(), *SHOP_FLAGS], ["delete", "shop"]):
        assert "belongs to the stack prod" in run_cli(*argv)[1]
    assert aws.list_resources() == before
