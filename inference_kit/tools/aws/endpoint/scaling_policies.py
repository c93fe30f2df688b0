"""Converts `--autoscale` to a scalable target and its policies."""

from dataclasses import replace

from inference_kit.errors import UsageError
from inference_kit.tools.aws.arguments import merge_patch
from inference_kit.tools.aws.client import Arguments
from inference_kit.tools.aws.endpoint.scaling import (
    INSTANCE_COUNT_DIMENSION,
    VariantScaling,
    get_backlog_alarm_name,
)
from inference_kit.tools.aws.endpoint.spec import EndpointSpec
from inference_kit.tools.aws.settings import ModelSettings
from inference_kit.tools.hardware import parse_instance_type

_DEFAULT_POLICY = "inference-kit"  # recomputed by each deployment
_CUSTOM_POLICY = "inference-kit-custom"  # replaces it once the config file has patched it
_SCALE_FROM_ZERO_POLICY = "inference-kit-from-zero"
_TARGET_UTILIZATION = 0.5  # AWS's recommended safety factor
_TARGET_BACKLOG = 5.0  # queued requests per instance
_BACKLOG_METRIC = "ApproximateBacklogSizePerInstance"
_TRACKING_KEY = "TargetTrackingScalingPolicyConfiguration"


def set_scaling(
    spec: EndpointSpec,
    limits: tuple[int, int] | None,
    settings: ModelSettings,
    requests_per_second: float | None,
) -> None:
    """Apply `--autoscale` and the config file. User-defined policies do not change."""
    key = (spec.variant_name, INSTANCE_COUNT_DIMENSION)
    scaling = {(entry.variant_name, entry.dimension): entry for entry in spec.scaling}.get(key)
    target_patch = settings.patches.get("RegisterScalableTarget", {})
    policy_patch = settings.patches.get("PutScalingPolicy", {})
    if limits == (0, 0):
        spec.scaling = [entry for entry in spec.scaling if entry is not scaling]
        return
    if scaling is None:
        if not (limits or target_patch or policy_patch):
            return
        tags = {tag["Key"]: tag["Value"] for tag in spec.endpoint["Tags"]}
        scaling = VariantScaling(*key, target={"Tags": tags} if tags else {})
        spec.scaling.append(scaling)
    scaling.target = merge_patch(scaling.target, target_patch)
    if limits:
        scaling.target |= {"MinCapacity": limits[0], "MaxCapacity": limits[1]}
    _clamp_instance_count(spec, scaling.target, settings.instance_count)

    policies, is_async = scaling.policies, spec.endpoint_type == "async"
    default = _build_default_policy(
        spec.name, spec.variant_name, str(spec.instance_type), is_async, requests_per_second
    )
    if _DEFAULT_POLICY in policies or (limits and not policies):
        policies[_DEFAULT_POLICY] = default
    if policy_patch:
        policies.pop(_DEFAULT_POLICY, None)
        policies[_CUSTOM_POLICY] = _patch_policy(
            policies.get(_CUSTOM_POLICY, default), policy_patch
        )
    has_step_policy = any(policy["PolicyType"] == "StepScaling" for policy in policies.values())
    if limits and limits[0] == 0 and not has_step_policy:
        _add_scale_from_zero_policy(spec.name, scaling)


def rescale_default_policy(
    endpoint_name: str, scaling: VariantScaling, old_type: str | None, new_type: str | None
) -> VariantScaling:
    """Return `scaling` with the default policy's TargetValue for the instance type `new_type`."""
    tracking = scaling.policies.get(_DEFAULT_POLICY, {}).get(_TRACKING_KEY, {})
    metric_name = tracking.get("CustomizedMetricSpecification", {}).get("MetricName")
    if not tracking or old_type == new_type or metric_name == _BACKLOG_METRIC:
        return scaling
    rate = None
    if "PredefinedMetricSpecification" in tracking and not parse_instance_type(new_type).gpus:
        vcpu_ratio = parse_instance_type(new_type).vcpus / parse_instance_type(old_type).vcpus
        rate = tracking["TargetValue"] / (60 * _TARGET_UTILIZATION) * vcpu_ratio
    policy = _build_default_policy(endpoint_name, scaling.variant_name, str(new_type), False, rate)
    return replace(scaling, policies=scaling.policies | {_DEFAULT_POLICY: policy})


def _clamp_instance_count(spec: EndpointSpec, target: Arguments, requested: int | None) -> None:
    """Clamp InitialInstanceCount to the limits. Raise if `requested` is outside them."""
    if not {"MinCapacity", "MaxCapacity"} <= target.keys():
        raise UsageError("The config file's auto scaling needs --autoscale MIN:MAX.")
    min_count, max_count = target["MinCapacity"], target["MaxCapacity"]
    if min_count == 0 and spec.endpoint_type != "async":
        raise UsageError("Only an --async endpoint scales to zero. Start --autoscale at 1.")
    if (spec.instance_type or "ml.t").startswith("ml.t"):
        hosting = spec.instance_type or "a serverless endpoint"
        raise UsageError(f"SageMaker cannot scale the instances of {hosting}. Use another type.")
    if requested and not min_count <= requested <= max_count:
        raise UsageError(
            f"--instances {requested} is outside the auto scaling limits {min_count}:{max_count}."
        )
    count = max(spec.variant["InitialInstanceCount"], min_count)
    spec.variant["InitialInstanceCount"] = max(min(count, max_count), 1)


def _build_default_policy(
    endpoint_name: str, variant_name: str, instance_type: str, is_async: bool, rate: float | None
) -> Arguments:
    """`rate` is one instance's throughput in requests per second, if it was measured."""
    tracking: Arguments
    if is_async:
        metric = _build_metric("AWS/SageMaker", _BACKLOG_METRIC, endpoint_name)
        tracking = {"TargetValue": _TARGET_BACKLOG, "CustomizedMetricSpecification": metric}
    elif rate:
        metric = {"PredefinedMetricType": "SageMakerVariantInvocationsPerInstance"}
        per_minute = round(rate * 60 * _TARGET_UTILIZATION, 1)
        tracking = {"TargetValue": per_minute, "PredefinedMetricSpecification": metric}
    else:
        machine = parse_instance_type(instance_type)
        metric_name = "GPUUtilization" if machine.gpus else "CPUUtilization"
        metric = _build_metric("/aws/sagemaker/Endpoints", metric_name, endpoint_name, variant_name)
        # Both metrics are the sum of the percentages of all GPUs or vCPUs.
        percent = 100 * (machine.gpus or machine.vcpus) * _TARGET_UTILIZATION
        tracking = {"TargetValue": percent, "CustomizedMetricSpecification": metric}
    policy = {"PolicyName": _DEFAULT_POLICY, "PolicyType": "TargetTrackingScaling"}
    return {**policy, _TRACKING_KEY: tracking}


def _patch_policy(policy: Arguments, patch: Arguments) -> Arguments:
    """A policy has one type and one metric, so a type or metric in `patch` replaces the old one."""
    if patch.get("PolicyType", policy["PolicyType"]) != policy["PolicyType"]:
        policy = {}
    metric_keys = ("PredefinedMetricSpecification", "CustomizedMetricSpecification")
    if any(key in (patch.get(_TRACKING_KEY) or {}) for key in metric_keys):
        policy = merge_patch(policy, {_TRACKING_KEY: dict.fromkeys(metric_keys)})
    return merge_patch(policy, patch) | {"PolicyName": _CUSTOM_POLICY}


def _add_scale_from_zero_policy(endpoint_name: str, scaling: VariantScaling) -> None:
    """Target tracking alone starts the first instance only above _TARGET_BACKLOG requests."""
    scaling.policies[_SCALE_FROM_ZERO_POLICY] = {
        "PolicyName": _SCALE_FROM_ZERO_POLICY,
        "PolicyType": "StepScaling",
        "StepScalingPolicyConfiguration": {
            "AdjustmentType": "ChangeInCapacity",
            "MetricAggregationType": "Average",
            "Cooldown": 300,
            "StepAdjustments": [{"MetricIntervalLowerBound": 0, "ScalingAdjustment": 1}],
        },
    }
    alarm_name = get_backlog_alarm_name(endpoint_name)
    scaling.alarms[alarm_name] = {
        "AlarmName": alarm_name,
        **_build_metric("AWS/SageMaker", "HasBacklogWithoutCapacity", endpoint_name),
        "Period": 60,
        "EvaluationPeriods": 1,
        "Threshold": 1,
        "ComparisonOperator": "GreaterThanOrEqualToThreshold",
        "TreatMissingData": "missing",
        "AlarmActions": [_SCALE_FROM_ZERO_POLICY],
    }


def _build_metric(
    namespace: str, metric_name: str, endpoint_name: str, variant_name: str | None = None
) -> Arguments:
    dimensions = {"EndpointName": endpoint_name, "VariantName": variant_name}
    return {
        "Namespace": namespace,
        "MetricName": metric_name,
        "Dimensions": [{"Name": key, "Value": value} for key, value in dimensions.items() if value],
        "Statistic": "Average",
    }
