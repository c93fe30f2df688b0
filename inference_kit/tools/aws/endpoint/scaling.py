"""Reads and updates an endpoint's auto scaling."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from inference_kit.tools.aws.arguments import AUTO_SCALING, extract_arguments
from inference_kit.tools.aws.client import AccessDeniedError, Arguments, AwsClient

INSTANCE_COUNT_DIMENSION = "sagemaker:variant:DesiredInstanceCount"
_TARGET_ID_FIELDS = ("ServiceNamespace", "ResourceId", "ScalableDimension")


@dataclass
class VariantScaling:
    """The auto scaling of one variant, as the arguments of the calls that configure it."""

    variant_name: str
    dimension: str = INSTANCE_COUNT_DIMENSION
    target: Arguments = field(default_factory=dict)
    policies: dict[str, Arguments] = field(default_factory=dict)
    schedules: dict[str, Arguments] = field(default_factory=dict)
    # The alarms of step policies. AlarmActions holds policy names, because the ARNs change.
    alarms: dict[str, Arguments] = field(default_factory=dict)

    def get_target_id(self, endpoint_name: str) -> Arguments:
        values = ("sagemaker", _get_resource_id(endpoint_name, self.variant_name), self.dimension)
        return dict(zip(_TARGET_ID_FIELDS, values, strict=True))


def get_backlog_alarm_name(endpoint_name: str) -> str:
    """Return the name of the alarm that scales an async endpoint out from zero instances."""
    return f"inference-kit-{endpoint_name}-has-backlog"


def read_scaling(aws: AwsClient, name: str, variant_names: Sequence[str]) -> list[VariantScaling]:
    ids = [_get_resource_id(name, variant_name) for variant_name in variant_names]
    operation = (AUTO_SCALING, "describe_scalable_targets", "ScalableTargets")
    try:
        targets = list(aws.list_items(*operation, ServiceNamespace="sagemaker", ResourceIds=ids))
    except AccessDeniedError as error:
        aws.report(f"Assuming that {name} has no auto scaling. {error}")
        return []
    return [_read_variant_scaling(aws, name, target) for target in targets]


def apply_scaling(
    aws: AwsClient, name: str, current: Sequence[VariantScaling], desired: Sequence[VariantScaling]
) -> None:
    """Make only the calls that are necessary to change `current` into `desired`."""
    old_by_key = {(scaling.variant_name, scaling.dimension): scaling for scaling in current}
    new_by_key = {(scaling.variant_name, scaling.dimension): scaling for scaling in desired}
    alarm_name = get_backlog_alarm_name(name)
    had_alarm = any(alarm_name in scaling.alarms for scaling in current)
    if had_alarm and all(alarm_name not in scaling.alarms for scaling in desired):
        aws.delete_resource("cloudwatch", "delete_alarms", AlarmNames=[alarm_name])
    for scaling in (old_by_key[key] for key in old_by_key if key not in new_by_key):
        delete = partial(aws.delete_resource, AUTO_SCALING, **scaling.get_target_id(name))
        for policy_name in scaling.policies:
            delete("delete_scaling_policy", PolicyName=policy_name)
        delete("deregister_scalable_target")  # also deletes the scheduled actions
    for key, scaling in new_by_key.items():
        _update_variant_scaling(aws, name, old_by_key.get(key, VariantScaling(*key)), scaling)


def _update_variant_scaling(
    aws: AwsClient, endpoint_name: str, old: VariantScaling, new: VariantScaling
) -> None:
    target_id = new.get_target_id(endpoint_name)
    if new.target != old.target:
        target = dict(new.target)
        if old.target:
            target.pop("Tags", None)  # AWS rejects Tags for an existing target
        aws.apply_change(AUTO_SCALING, "register_scalable_target", **target_id, **target)
    for name in old.policies.keys() - new.policies.keys():
        aws.delete_resource(AUTO_SCALING, "delete_scaling_policy", **target_id, PolicyName=name)
    if (new.policies, new.alarms) != (old.policies, old.alarms):
        arn_by_name = {}
        for name, policy in new.policies.items():
            response = aws.apply_change(AUTO_SCALING, "put_scaling_policy", **target_id, **policy)
            arn_by_name[name] = response.get("PolicyARN", f"(the ARN of {name})")
        for alarm in new.alarms.values():
            actions = [arn_by_name.get(name, name) for name in alarm.get("AlarmActions", [])]
            aws.apply_change("cloudwatch", "put_metric_alarm", **alarm | {"AlarmActions": actions})
    for name, schedule in new.schedules.items():
        if schedule != old.schedules.get(name):
            aws.apply_change(AUTO_SCALING, "put_scheduled_action", **target_id, **schedule)


def _read_variant_scaling(aws: AwsClient, endpoint_name: str, target: Arguments) -> VariantScaling:
    def build_request(operation: str, response: Arguments) -> Arguments:
        request = extract_arguments(aws, operation, response)
        # SageMaker targets always use the service-linked role; RoleARN would need iam:PassRole.
        return {key: request[key] for key in request if key not in (*_TARGET_ID_FIELDS, "RoleARN")}

    scaling = VariantScaling(target["ResourceId"].rpartition("/")[2], target["ScalableDimension"])
    scaling.target = build_request("RegisterScalableTarget", target)
    list_items = partial(aws.list_items, AUTO_SCALING, **scaling.get_target_id(endpoint_name))
    for action in list_items("describe_scheduled_actions", "ScheduledActions"):
        scaling.schedules[action["ScheduledActionName"]] = build_request(
            "PutScheduledAction", action
        )
    name_by_arn, alarm_names = {}, {get_backlog_alarm_name(endpoint_name)}
    for policy in list_items("describe_scaling_policies", "ScalingPolicies"):
        scaling.policies[policy["PolicyName"]] = build_request("PutScalingPolicy", policy)
        if policy["PolicyType"] == "StepScaling":  # AWS manages the alarms of other policy types
            name_by_arn[policy["PolicyARN"]] = policy["PolicyName"]
            alarm_names.update(alarm["AlarmName"] for alarm in policy.get("Alarms", []))
    if name_by_arn:
        operation = ("cloudwatch", "describe_alarms", "MetricAlarms")
        for alarm in aws.list_items(*operation, AlarmNames=sorted(alarm_names)):
            alarm["AlarmActions"] = [
                name_by_arn.get(arn, arn) for arn in alarm.get("AlarmActions", [])
            ]
            scaling.alarms[alarm["AlarmName"]] = build_request("PutMetricAlarm", alarm)
    return scaling


def _get_resource_id(endpoint_name: str, variant_name: str) -> str:
    return f"endpoint/{endpoint_name}/variant/{variant_name}"
