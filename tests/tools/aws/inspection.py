"""Creates fixtures in the fake account, and reads the results of a command or a dry run."""

import json
import re
from copy import deepcopy

import boto3
from botocore.validate import validate_parameters

from tests.aws_account import REGION, ROLE

NO_RESOURCES = {"endpoints": [], "configs": [], "models": [], "objects": []}
SHOP_FLAGS = ("--name", "shop", "--role", ROLE)
OLD_IMAGE = f"763104351884.dkr.ecr.{REGION}.amazonaws.com/tensorflow-inference:2.11-cpu"


def describe_live(aws, name="shop"):
    """Return the Create arguments of the endpoint's current config, variant and container."""
    config_name = aws.client("sagemaker").describe_endpoint(EndpointName=name)["EndpointConfigName"]
    config = deepcopy(aws.created["EndpointConfig", config_name])
    (variant,) = config["ProductionVariants"]
    return config, variant, deepcopy(aws.created["Model", variant["ModelName"]]["PrimaryContainer"])


def describe_model(aws, variant):
    return aws.client("sagemaker").describe_model(ModelName=variant["ModelName"])


def read_tags(aws, arn):
    tags = aws.client("sagemaker").list_tags(ResourceArn=arn)["Tags"]
    return {tag["Key"]: tag["Value"] for tag in tags}


def read_scaling(aws):
    """Return the limits of the account's scalable targets, and the policies by name."""
    client = aws.client("application-autoscaling")
    targets = client.describe_scalable_targets(ServiceNamespace="sagemaker")["ScalableTargets"]
    policies = client.describe_scaling_policies(ServiceNamespace="sagemaker")["ScalingPolicies"]
    limits = [(target["MinCapacity"], target["MaxCapacity"]) for target in targets]
    return limits, {policy["PolicyName"]: policy for policy in policies}


def make_bucket(aws, name):
    where = {"LocationConstraint": REGION}
    aws.client("s3").create_bucket(Bucket=name, CreateBucketConfiguration=where)


def create_unmanaged_endpoint(
    aws, name="shop", model=(), config=(), variant=(), endpoint=(), container=()
):
    """Create an endpoint without the kit. Each keyword extends the arguments of that resource."""
    sagemaker = aws.client("sagemaker")
    container = {
        "Image": OLD_IMAGE,
        "ModelDataUrl": "s3://external/model.tar.gz",
        **dict(container),
    }
    model = dict(model)
    model |= {} if "Containers" in model else {"PrimaryContainer": container}
    sagemaker.create_model(ModelName=name, ExecutionRoleArn=ROLE, **model)
    size = {"InstanceType": "ml.c5.large", "InitialInstanceCount": 2}
    variants = [{"VariantName": "v", "ModelName": name, **size, **dict(variant)}]
    config = {"ProductionVariants": variants, **dict(config)}
    sagemaker.create_endpoint_config(EndpointConfigName=name, **config)
    sagemaker.create_endpoint(EndpointName=name, EndpointConfigName=name, **dict(endpoint))
    sagemaker.describe_endpoint(EndpointName=name)


def parse_printed_calls(text):
    """Return the calls of a dry run, validated against the service model."""
    calls = {
        name: json.loads(params)
        for name, params in re.findall(r"^([\w-]+\.\w+) (\{.*?^\})", text, re.S | re.M)
    }
    client = boto3.Session().client("sagemaker")
    for name, params in calls.items():
        if name.startswith("sagemaker."):
            operation = client.meta.method_to_api_mapping[name.partition(".")[2]]
            shape = client.meta.service_model.operation_model(operation).input_shape
            validate_parameters(params, shape)
    return calls
