"""The policies in docs/iam/. The `kit` fixture checks every command against the deployer's."""

import re
from pathlib import Path

from botocore import xform_name

from inference_kit import Client
from inference_kit.tools import aws as package
from tests.aws_account import ROLE
from tests.tools.aws.calls import is_action_granted, is_call_allowed, read_statements, record_calls
from tests.tools.aws.inspection import describe_live, make_bucket

# Permissions that other calls imply, or that the client or s3transfer uses.
INDIRECT = r"""kms:.*|s3:(Get|Put)Object|s3:ListBucket|s3:AbortMultipartUpload|iam:PassRole
    |iam:CreateServiceLinkedRole|.*:TagResource|.*:UpdateEndpointWeightsAndCapacities|.*:Invoke.*"""


def test_deployer_policy_has_no_unused_action():
    source = "".join(path.read_text() for path in Path(package.__file__).parent.rglob("*.py"))
    for action in (
        action for statement in read_statements("deployer") for action in statement["Action"]
    ):
        called = f'"{xform_name(action.partition(":")[2])}"' in source
        assert called or re.fullmatch(INDIRECT, action, re.X), action


def test_the_caller_and_the_role_can_use_an_async_endpoint(aws, run_cli, make_archive):
    make_bucket(aws, "my-bucket")
    assert run_cli("deploy", make_archive(), "--name", "churn", "--role", ROLE, "--async")[0] == 0
    with record_calls() as calls:
        Client("churn").invoke(b"1", "text/csv")
        Client("churn", async_input="s3://my-bucket/requests").predict([1])
    assert len({call.action for call in calls}) == 5
    assert all(is_call_allowed("caller", call) for call in calls)

    config, _, container = describe_live(aws, "churn")
    request = calls[2].params["InputLocation"]
    response = config["AsyncInferenceConfig"]["OutputConfig"]["S3OutputPath"] + "/1.out"
    for action, url in (("Get", container["ModelDataUrl"]), ("Get", request), ("Put", response)):
        assert is_action_granted(
            "role", f"s3:{action}Object", url.replace("s3://", "arn:aws:s3:::")
        )
