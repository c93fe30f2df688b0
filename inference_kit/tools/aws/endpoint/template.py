"""Writes an endpoint's spec as a CloudFormation template."""

import hashlib
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from inference_kit.errors import UsageError, format_value
from inference_kit.tools.aws import resources
from inference_kit.tools.aws.arguments import merge_patch
from inference_kit.tools.aws.client import ACCOUNT_ID_PLACEHOLDER, Arguments, AwsClient
from inference_kit.tools.aws.endpoint.plan import plan_deployment
from inference_kit.tools.aws.endpoint.scaling import VariantScaling
from inference_kit.tools.aws.endpoint.spec import EndpointSpec
from inference_kit.tools.aws.settings import EndpointSettings, ModelSettings
from inference_kit.tools.files import replace_atomically

_DIGEST_KEY = "InferenceKitDigest"  # a hash of the rest of the template, to detect edits
_PLACEHOLDER_PATTERN = re.compile(
    rf"^(arn:[a-z-]+:iam::|s3://sagemaker-[a-z0-9-]+-){ACCOUNT_ID_PLACEHOLDER}(?=[:/])"
)


def write_template(
    aws: AwsClient, name: str, model: ModelSettings, endpoint: EndpointSettings, path: Path
) -> None:
    """Upload the archives and write the template. An existing endpoint is not read."""
    resources.validate_name(name)
    if not model.archives:
        raise UsageError("--cloudformation requires ARCHIVE.")
    _check_unmodified(path)
    # One resource covers CreateEndpoint and UpdateEndpoint, and flags override both patches.
    update_patch = dict(model.patches.get("UpdateEndpoint", {}))
    if "DeploymentConfig" in update_patch:
        create_patch = {"DeploymentConfig": update_patch.pop("DeploymentConfig")}
        model = replace(model, patches=merge_patch(model.patches, {"CreateEndpoint": create_patch}))
    with plan_deployment(aws, name, model, endpoint, is_template=True) as plan:
        template = _build_template(plan.spec, update_patch)
        plan.uploads.prepare_bucket()
        plan.uploads.upload_files()
    template["Metadata"] = {_DIGEST_KEY: _hash_template(template)}
    with replace_atomically(path) as file:
        file.write(json.dumps(template, indent=2).encode() + b"\n")


def _build_template(spec: EndpointSpec, update_patch: Arguments) -> Arguments:
    """The model and config are unnamed, because CloudFormation cannot replace named resources."""
    endpoint = spec.build_endpoint_request(_refer_to_name("EndpointConfig"), is_update=False)
    if spec.scaling:  # otherwise each update resets the instance count to InitialInstanceCount
        endpoint["RetainAllVariantProperties"] = True
        endpoint["ExcludeRetainedVariantProperties"] = [
            {"VariantPropertyType": "DataCaptureConfig"}
        ]
    properties = {
        "Model": spec.build_model_request(),
        "EndpointConfig": spec.build_config_request(_refer_to_name("Model")),
        "Endpoint": merge_patch(endpoint, update_patch),
    }
    stack = {name: _build_resource(f"SageMaker::{name}", properties[name]) for name in properties}
    for scaling in spec.scaling:
        stack |= _build_scaling_resources(spec.name, scaling)
    return {
        "AWSTemplateFormatVersion": "2010-09-09",
        "Description": f"The SageMaker endpoint {spec.name}, written by inference-kit",
        "Resources": stack,
        "Outputs": {"EndpointName": {"Value": _refer_to_name("Endpoint")}},
    }


def _build_scaling_resources(endpoint_name: str, scaling: VariantScaling) -> Arguments:
    target = scaling.get_target_id(endpoint_name) | scaling.target
    target.pop("Tags", None)
    stack = {"ScalableTarget": _build_resource("ApplicationAutoScaling::ScalableTarget", target)}
    stack["ScalableTarget"]["DependsOn"] = "Endpoint"
    ids = {name: f"ScalingPolicy{number}" for number, name in enumerate(scaling.policies, 1)}
    for name, policy in scaling.policies.items():
        policy = policy | {"ScalingTargetId": {"Ref": "ScalableTarget"}}
        stack[ids[name]] = _build_resource("ApplicationAutoScaling::ScalingPolicy", policy)
    for number, alarm in enumerate(scaling.alarms.values(), 1):
        alarm = alarm | {"AlarmActions": [{"Ref": ids[name]} for name in alarm["AlarmActions"]]}
        stack[f"Alarm{number}"] = _build_resource("CloudWatch::Alarm", alarm)
    return stack


def _build_resource(resource_type: str, properties: Arguments) -> Arguments:
    return {"Type": f"AWS::{resource_type}", "Properties": _escape_strings(properties)}


def _refer_to_name(logical_id: str) -> Arguments:
    return {"Fn::GetAtt": [logical_id, f"{logical_id}Name"]}


def _escape_strings(value: Any) -> Any:
    """Encode each string so that CloudFormation does not substitute any part of it."""
    if isinstance(value, dict):
        return {key: _escape_strings(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape_strings(item) for item in value]
    if not isinstance(value, str):
        return value
    if "{{resolve:" in value:
        raise UsageError(
            f"CloudFormation would replace {format_value(value)} with a parameter or a secret. "
            "Omit it, and add it to the template manually if that is intended."
        )
    if _PLACEHOLDER_PATTERN.match(value):
        escaped = value.replace("${", "${!")
        return {"Fn::Sub": _PLACEHOLDER_PATTERN.sub(r"\1${AWS::AccountId}", escaped)}
    # cfn-lint reports ${...} outside Fn::Sub as an error.
    return {"Fn::Join": ["", re.split(r"(?<=\$)(?=\{)", value)]} if "${" in value else value


def _check_unmodified(path: Path) -> None:
    if not path.exists():
        return
    try:
        template = json.loads(path.read_bytes())
        is_unmodified = template.pop("Metadata") == {_DIGEST_KEY: _hash_template(template)}
    except (ValueError, LookupError, TypeError, AttributeError):
        is_unmodified = False
    if not is_unmodified:
        raise UsageError(
            f"{path} exists, and is not an unmodified template from `deploy`. Move or delete it."
        )


def _hash_template(template: Arguments) -> str:
    return hashlib.sha256(json.dumps(template, sort_keys=True).encode()).hexdigest()[:16]
