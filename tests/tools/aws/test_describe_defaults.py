"""Create requests omit the fields of Describe responses that are invalid for the endpoint."""

import pytest

from tests.aws_account import ROLE
from tests.tools.aws.inspection import (
    NO_RESOURCES,
    OLD_IMAGE,
    SHOP_FLAGS,
    create_unmanaged_endpoint,
    describe_live,
)


def test_serverless_update_and_rollback_send_only_serverless_fields(aws, run_cli, make_archive):
    run_cli("deploy", make_archive(), *SHOP_FLAGS, "--serverless")
    first_config = describe_live(aws)[0]
    aws.endpoints["shop"] |= {
        "DataCaptureConfig": {"EnableCapture": False, "DestinationS3Uri": "", "KmsKeyId": ""},
        "LastDeploymentConfig": {"AutoRollbackConfiguration": {"Alarms": []}},
    }
    exit_code, output = run_cli("deploy", "--name", "shop", "--env", "A=1")
    assert exit_code == 0, output
    config, variant, container = describe_live(aws)
    assert config.keys() == {"EndpointConfigName", "ProductionVariants"}
    assert variant == {
        "VariantName": "AllTraffic",
        "ModelName": config["EndpointConfigName"],
        "ServerlessConfig": {"MemorySizeInMB": 3072, "MaxConcurrency": 5},
        "InitialVariantWeight": 1.0,
    }
    assert container.keys() == {"Image", "Mode", "ModelDataUrl", "Environment"}
    assert "DeploymentConfig" not in aws.updates[0]
    assert run_cli("rollback", "shop")[0] == 0 and describe_live(aws)[0] == first_config


@pytest.mark.parametrize(
    ("instance_type", "expected_size"),
    [("ml.g5.xlarge", None), ("ml.m5d.large", None), ("ml.c5.xlarge", 50)],
)
def test_volume_size_is_removed_for_instance_storage(
    aws, run_cli, make_archive, instance_type, expected_size
):
    create_unmanaged_endpoint(aws, variant={"InstanceType": "ml.m5.large", "VolumeSizeInGB": 50})
    flags = ("--take-over", "--instance-type", instance_type)
    exit_code, output = run_cli("deploy", make_archive(), *SHOP_FLAGS, *flags)
    assert exit_code == 0, output
    assert describe_live(aws)[1].get("VolumeSizeInGB") == expected_size
    assert ("Removing VolumeSizeInGB" in output) == (expected_size is None)


@pytest.mark.parametrize("flags", [(), ("--multi-model",), ("--async",)])
def test_update_without_archive_sends_only_model_data_url(aws, run_cli, make_archive, flags):
    run_cli("deploy", make_archive(), *SHOP_FLAGS, *flags)
    uri = describe_live(aws)[2]["ModelDataUrl"]
    assert run_cli("deploy", "--name", "shop")[0] == 0 and not aws.updates
    assert run_cli("deploy", "--name", "shop", "--env", "A=1")[0] == 0
    config, _, container = describe_live(aws)
    assert container["ModelDataUrl"] == uri and "ModelDataSource" not in container
    assert "EnableNetworkIsolation" not in config


def test_deleted_model_package_does_not_block_delete(aws, run_cli, make_archive):
    package_arn = aws.client("sagemaker").create_model_package(
        ModelPackageName="p", InferenceSpecification={"Containers": [{"Image": OLD_IMAGE}]}
    )["ModelPackageArn"]
    create_unmanaged_endpoint(
        aws, "other", model={"Containers": [{"ModelPackageName": package_arn}]}
    )
    aws.deleted_packages.add(package_arn)
    run_cli("deploy", make_archive(), *SHOP_FLAGS)
    assert run_cli("delete", "shop") == (0, "Removed shop.\n")
    other = {resource_type: ["other"] for resource_type in ("endpoints", "configs", "models")}
    assert aws.list_resources() == NO_RESOURCES | other

    assert run_cli("status", "other")[0] == 0
    argv = ("deploy", make_archive(), "--name", "other", "--role", ROLE, "--take-over")
    assert "model package of other no longer exists" in run_cli(*argv)[1]
