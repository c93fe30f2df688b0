"""A deploy that fails or is interrupted, and `delete`."""

import os
import subprocess
import sys

import pytest
from botocore.stub import Stubber

from inference_kit.errors import UsageError
from inference_kit.tools.aws import logs
from inference_kit.tools.aws.client import AwsClient
from inference_kit.tools.aws.storage import Uploader
from tests.aws_account import BUCKET, ROLE
from tests.tools.aws.inspection import (
    NO_RESOURCES,
    SHOP_FLAGS,
    create_unmanaged_endpoint,
    describe_live,
    parse_printed_calls,
)

GROUP = "/aws/sagemaker/Endpoints/shop"


@pytest.mark.parametrize("call", ["create_model", "create_endpoint_config", "create_endpoint"])
def test_denied_call_leaves_no_resource(aws, run_cli, make_archive, call):
    aws.denied_actions.add(call)
    exit_code, output = run_cli("deploy", make_archive(), *SHOP_FLAGS)
    assert exit_code == 1 and f"You may not call {call}." in output
    assert aws.list_resources() == NO_RESOURCES


def test_failure_reports_reason_and_log_tail(aws, run_cli, make_archive, monkeypatch):
    aws.write_log(GROUP, "AllTraffic/i-old", "from an earlier deploy")
    lines = [f"line {number}" for number in range(100)] + ["ImportError: \x1b[2Jno PIL"]
    logged = []

    def sleep_intervals(self, interval_count=1):
        logged.append(aws.write_log(GROUP, "AllTraffic/i-new", *lines))

    monkeypatch.setattr(AwsClient, "sleep_intervals", sleep_intervals)
    aws.failure, aws.pending_polls = "The primary container did not pass the ping health check.", 1
    exit_code, output = run_cli("deploy", make_archive(), *SHOP_FLAGS)
    assert exit_code == 1 and "did not pass the ping health check" in output
    assert "ImportError: ?[2Jno PIL" in output and "line 99" in output
    assert "line 10\n" not in output and "earlier deploy" not in output
    assert aws.list_resources() == NO_RESOURCES


@pytest.mark.parametrize("flags", [(), ("--multi-model",)])
def test_failed_update_leaves_endpoint_unchanged(aws, run_cli, make_archive, flags):
    run_cli("deploy", make_archive("a.tar.gz"), *SHOP_FLAGS, *flags)
    before = aws.list_resources(), describe_live(aws)[1:]
    aws.failure, aws.pending_polls = "No capacity.", 2
    exit_code, output = run_cli(
        "deploy", make_archive("b.tar.gz"), *SHOP_FLAGS, *flags, "--instances", 9
    )
    assert exit_code == 1 and "Updating shop failed: No capacity." in output
    assert (aws.list_resources(), describe_live(aws)[1:]) == before


def test_interrupted_creation_waits_and_removes(aws, run_cli, make_archive, interrupt):
    aws.pending_polls = 3
    interrupt()
    assert run_cli("deploy", make_archive(), *SHOP_FLAGS)[0] == 130
    assert aws.list_resources() == NO_RESOURCES


def test_interrupted_update_is_rolled_back(aws, run_cli, make_archive, interrupt):
    run_cli("deploy", make_archive(), *SHOP_FLAGS)
    before = aws.list_resources(), describe_live(aws)[1:]
    aws.pending_polls = 3
    interrupt()
    assert run_cli("deploy", make_archive(image="2.19"), *SHOP_FLAGS)[0] == 130
    assert (aws.list_resources(), describe_live(aws)[1:]) == before


def test_second_interrupt_aborts_cleanup_and_delete_completes_it(
    aws, run_cli, make_archive, interrupt
):
    aws.pending_polls = 5
    interrupt(times=2)
    exit_code, output = run_cli("deploy", make_archive(), *SHOP_FLAGS)
    assert (
        exit_code == 130
        and "billing may continue" in output
        and "inference-kit delete shop" in output
    )
    assert "is Creating and cannot be updated" in run_cli("deploy", make_archive(), *SHOP_FLAGS)[1]
    assert run_cli("delete", "shop")[0] == 0
    assert aws.list_resources() == NO_RESOURCES


def test_sigterm_cleans_up_too(aws, make_archive):
    aws.pending_polls = 10**6
    argv = [sys.executable, "-m", "inference_kit.tools", "deploy", make_archive(), *SHOP_FLAGS]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, env=os.environ) as process:
        assert any(line.startswith("Waiting") for line in process.stdout)
        aws.pending["shop"][0] = 0
        process.terminate()
        assert process.wait(60) == 143
    assert aws.list_resources() == NO_RESOURCES


def test_unmanaged_endpoint_is_neither_updated_nor_deleted(aws, run_cli, make_archive):
    create_unmanaged_endpoint(aws, "shop")
    before = aws.list_resources()
    assert "--take-over" in run_cli("deploy", make_archive(), *SHOP_FLAGS)[1]
    assert "nothing was removed" in run_cli("delete", "shop")[1]
    assert aws.list_resources() == before

    assert run_cli("deploy", make_archive(), *SHOP_FLAGS, "--take-over")[0] == 0
    assert describe_live(aws)[1]["InstanceType"] == "ml.c5.large"
    assert "shop" in aws.list_resources()["configs"] and "shop" in aws.list_resources()["models"]
    assert run_cli("deploy", make_archive(), *SHOP_FLAGS)[0] == 0


def test_delete_removes_only_managed_resources(aws, run_cli, make_archive):
    create_unmanaged_endpoint(aws, "shop-20240101-000000-0123abcd")
    run_cli("deploy", make_archive(), "--name", "shop-2", "--role", ROLE)
    aws.client("s3").put_object(Bucket=BUCKET, Key="inference-kit/shop/models/own.tar.gz", Body=b"")
    before = aws.list_resources()
    run_cli("deploy", make_archive(), *SHOP_FLAGS, "--multi-model")
    deployed = aws.list_resources()

    calls = parse_printed_calls(run_cli("delete", "shop", "--dry-run")[1])
    assert [name.partition(".delete_")[2] for name in calls] == [
        "endpoint",
        "endpoint_config",
        "object",
        "model",
    ]
    assert aws.list_resources() == deployed
    assert run_cli("delete", "shop") == (0, "Removed shop.\n")
    assert aws.list_resources() == before
    assert "There is no endpoint shop in eu-west-1" in run_cli("delete", "shop")[1]


def test_default_bucket_owner_is_verified(aws):
    client = AwsClient(print)
    uploader = Uploader(client, None)
    with Stubber(client.get_service_client("s3")) as s3, pytest.raises(UsageError, match="403"):
        expected = {"Bucket": BUCKET, "ExpectedBucketOwner": "123456789012"}
        s3.add_client_error("head_bucket", "403", "Forbidden", 403, expected_params=expected)
        uploader.prepare_bucket()


def test_unreadable_log_is_reported_without_raising(aws):
    messages = []
    client = AwsClient(messages.append)
    with Stubber(client.get_service_client("logs")) as stub:
        stub.add_client_error("describe_log_streams", "AccessDeniedException", "Not authorized")
        logs.report_log_tail(client, logs.get_endpoint_log("shop"))
    assert len(messages) == 1 and "Not authorized" in messages[0]
