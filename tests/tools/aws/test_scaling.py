"""`--autoscale`, and auto scaling through an update."""

import json

import pytest

from inference_kit.tools import environment
from tests.tools.aws.inspection import (
    SHOP_FLAGS,
    create_unmanaged_endpoint,
    describe_live,
    read_scaling,
)

TRACKING = "TargetTrackingScalingPolicyConfiguration"


def read_tracking_target(aws):
    """Return the metric and the TargetValue of the single target tracking policy."""
    (tracking,) = [
        policy[TRACKING] for policy in read_scaling(aws)[1].values() if TRACKING in policy
    ]
    metric = tracking.get("CustomizedMetricSpecification", {}).get("MetricName")
    metric = metric or tracking["PredefinedMetricSpecification"]["PredefinedMetricType"]
    return metric, tracking["TargetValue"]


def list_alarms(aws):
    alarms = aws.client("cloudwatch").describe_alarms()["MetricAlarms"]
    return [alarm for alarm in alarms if not alarm["AlarmName"].startswith("TargetTracking")]


def test_target_value_follows_instance_type_through_rollback(aws, run_cli, make_archive):
    exit_code, output = run_cli(
        "deploy", make_archive(), *SHOP_FLAGS, "--autoscale", "2:6", "--tag", "a=b"
    )
    assert exit_code == 0, output
    assert read_scaling(aws)[0] == [(2, 6)] and describe_live(aws)[1]["InitialInstanceCount"] == 2
    assert read_tracking_target(aws) == ("CPUUtilization", 100)
    assert (
        run_cli("deploy", make_archive(), *SHOP_FLAGS, "--instance-type", "ml.c5.2xlarge")[0] == 0
    )
    assert read_scaling(aws)[0] == [(2, 6)] and read_tracking_target(aws) == ("CPUUtilization", 400)
    assert run_cli("rollback", "shop")[0] == 0
    assert read_scaling(aws)[0] == [(2, 6)] and read_tracking_target(aws) == ("CPUUtilization", 100)


def test_limits_change_without_a_new_release(aws, run_cli, make_archive):
    run_cli("deploy", make_archive(), *SHOP_FLAGS)
    assert run_cli("deploy", "--name", "shop", "--autoscale", "1:9")[0] == 0
    assert read_scaling(aws)[0] == [(1, 9)]
    assert run_cli("deploy", "--name", "shop", "--autoscale", "off")[0] == 0
    assert read_scaling(aws) == ([], {}) and not aws.updates


def test_target_value_uses_measured_throughput(aws, run_cli, make_archive, monkeypatch):
    monkeypatch.setattr(
        environment, "estimate_requests_per_second", lambda root, instance_type: 20.0
    )
    assert run_cli("deploy", make_archive(), *SHOP_FLAGS, "--autoscale", "1:4")[0] == 0
    assert read_tracking_target(aws) == ("SageMakerVariantInvocationsPerInstance", 600)


def test_target_value_from_config_file_is_preserved(aws, run_cli, make_archive, tmp_path):
    metric = {"PredefinedMetricType": "SageMakerVariantInvocationsPerInstance"}
    tracking = {"TargetValue": 70, "PredefinedMetricSpecification": metric}
    (file := tmp_path / "aws.json").write_text(
        json.dumps({"PutScalingPolicy": {TRACKING: tracking}})
    )
    run_cli("deploy", make_archive(), *SHOP_FLAGS, "--autoscale", "1:4")
    for flags in (["--config", file], ["--autoscale", "1:8", "--instance-type", "ml.c5.xlarge"]):
        assert run_cli("deploy", make_archive(), *SHOP_FLAGS, *flags)[0] == 0
        assert read_tracking_target(aws) == ("SageMakerVariantInvocationsPerInstance", 70)


def test_async_scales_to_and_from_zero(aws, run_cli, make_archive):
    for flags in (["--async", "--autoscale", "0:3"], ["--instance-type", "ml.c5.xlarge"]):
        exit_code, output = run_cli("deploy", make_archive(), *SHOP_FLAGS, *flags)
        assert exit_code == 0, output
        limits, policies = read_scaling(aws)
        assert limits == [(0, 3)] and read_tracking_target(aws) == (
            "ApproximateBacklogSizePerInstance",
            5,
        )
        (alarm,) = list_alarms(aws)
        assert alarm["MetricName"] == "HasBacklogWithoutCapacity"
        assert alarm["AlarmActions"] == [policies["inference-kit-from-zero"]["PolicyARN"]]
        assert describe_live(aws)[1]["InitialInstanceCount"] == 1
        aws.endpoints["shop"]["ProductionVariants"][0]["DesiredInstanceCount"] = 0
    assert run_cli("delete", "shop")[0] == 0
    assert read_scaling(aws) == ([], {}) and not list_alarms(aws)


@pytest.mark.parametrize("outcome", ["succeeds", "fails", "fails its sample"])
def test_unmanaged_scaling_is_preserved_across_instance_types(aws, run_cli, make_archive, outcome):
    create_unmanaged_endpoint(aws)
    client = aws.client("application-autoscaling")
    target_id = {
        "ServiceNamespace": "sagemaker",
        "ResourceId": "endpoint/shop/variant/v",
        "ScalableDimension": "sagemaker:variant:DesiredInstanceCount",
    }
    client.register_scalable_target(**target_id, MinCapacity=2, MaxCapacity=5)
    metric = {"PredefinedMetricType": "SageMakerVariantInvocationsPerInstance"}
    tracking = {TRACKING: {"TargetValue": 70, "PredefinedMetricSpecification": metric}}
    client.put_scaling_policy(
        **target_id, PolicyName="p", PolicyType="TargetTrackingScaling", **tracking
    )
    night = {"Schedule": "cron(0 22 * * ? *)", "ScalableTargetAction": {"MaxCapacity": 2}}
    client.put_scheduled_action(**target_id, ScheduledActionName="night", **night)

    aws.failure = "No capacity." if outcome == "fails" else None
    aws.response = (500, "") if outcome == "fails its sample" else aws.response
    flags = ("--take-over", "--instance-type", "ml.m5.xlarge")
    exit_code, output = run_cli("deploy", make_archive(), *SHOP_FLAGS, *flags)
    assert exit_code == (outcome != "succeeds") and "cleanup stopped" not in output, output
    assert describe_live(aws)[1]["VariantName"] == "v"
    assert describe_live(aws)[1]["InstanceType"] == ("ml.c5.large" if exit_code else "ml.m5.xlarge")
    assert read_scaling(aws)[0] == [(2, 5)] and read_tracking_target(aws)[1] == 70
    (action,) = client.describe_scheduled_actions(**target_id)["ScheduledActions"]
    assert action["Schedule"] == night["Schedule"]
