"""A fake AWS account on loopback: moto, extended with the endpoint lifecycle."""

import logging
import os
import time
from contextlib import contextmanager
from dataclasses import dataclass, field

import boto3
from moto.core.responses import ActionResult
from moto.iam.responses import IamResponse
from moto.moto_api._internal.models import moto_api_backend
from moto.sagemaker.models import FakeEndpointConfig
from moto.sagemaker.responses import SageMakerResponse
from moto.sagemakerruntime.responses import SageMakerRuntimeResponse
from moto.server import ThreadedMotoServer

from tests.aws_services import build_runtime_actions, build_sagemaker_actions

ROLE = "arn:aws:iam::123456789012:role/SageMaker"
REGION = "eu-west-1"
BUCKET = f"sagemaker-{REGION}-123456789012"


def build_dummy_environment(url):
    """Return environment variables that direct boto3 and the SageMaker SDK to `url`."""
    return {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1,localhost",
        "no_proxy": "127.0.0.1,localhost",
    }


def set_dummy_environment(monkeypatch, url):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in build_dummy_environment(url).items():
        monkeypatch.setenv(name, value)


@dataclass
class FakeAwsState:
    """Set `failure` to fail the next endpoint change or job, `denied_actions` to deny calls."""

    failure: str | None = None
    failed_status: str = "InService"  # EndpointStatus after a failed update
    response: tuple = (200, "{}")  # the container's status and body
    requests: list = field(default_factory=list)  # (headers, body) tuples
    invisible_config_calls: int = 0  # calls that do not see a new config yet
    created: dict = field(default_factory=dict)  # (resource type, name) -> Create arguments
    endpoints: dict = field(default_factory=dict)  # name -> extra DescribeEndpoint fields
    creation_times: dict = field(default_factory=dict)  # with the keys of `created`
    deleted_packages: set = field(default_factory=set)  # model package ARNs
    updates: list = field(default_factory=list)  # the arguments of each UpdateEndpoint
    components: dict = field(default_factory=dict)  # endpoint -> an inference component's spec
    denied_actions: set = field(default_factory=set)
    pending_polls: int = 0
    calls: list = field(default_factory=list)
    pending: dict = field(default_factory=dict)
    clients: dict = field(default_factory=dict)

    def client(self, service):
        if service not in self.clients:
            self.clients[service] = boto3.Session().client(service)
            self.clients[service].meta.is_test_client = True  # record_calls ignores it
        return self.clients[service]

    def list_resources(self):
        """Return the account's resources of each type that `deploy` creates."""
        sagemaker, s3 = self.client("sagemaker"), self.client("s3")
        return {
            "endpoints": [e["EndpointName"] for e in sagemaker.list_endpoints()["Endpoints"]],
            "configs": [
                config["EndpointConfigName"]
                for config in sagemaker.list_endpoint_configs()["EndpointConfigs"]
            ],
            "models": [model["ModelName"] for model in sagemaker.list_models()["Models"]],
            "objects": [
                f"s3://{bucket['Name']}/{item['Key']}"
                for bucket in s3.list_buckets()["Buckets"]
                for item in s3.list_objects_v2(Bucket=bucket["Name"]).get("Contents", [])
            ],
        }

    def write_log(self, group, stream, *lines):
        logs = self.client("logs")
        if not logs.describe_log_groups(logGroupNamePrefix=group)["logGroups"]:
            logs.create_log_group(logGroupName=group)
        logs.create_log_stream(logGroupName=group, logStreamName=stream)
        events = [{"timestamp": int(time.time() * 1000), "message": line} for line in lines]
        logs.put_log_events(logGroupName=group, logStreamName=stream, logEvents=events)


@contextmanager
def run_moto_server():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    finally:
        server.stop()


def create_fake_account(monkeypatch, url):
    moto_api_backend.reset()
    set_dummy_environment(monkeypatch, url)
    aws = FakeAwsState()
    for name, action in build_sagemaker_actions(aws).items():
        monkeypatch.setattr(SageMakerResponse, name, action, raising=False)
    for name, action in build_runtime_actions(aws).items():
        monkeypatch.setattr(SageMakerRuntimeResponse, name, action)
    # SDK v3 simulates the role's policy, which moto does not implement. Report no denied action.
    simulation = ActionResult({"EvaluationResults": [], "IsTruncated": False})
    monkeypatch.setattr(IamResponse, "simulate_principal_policy", lambda _: simulation, False)
    monkeypatch.setattr(FakeEndpointConfig, "validate_instance_type", lambda self, name: None)
    return aws
