"""Creates or updates an endpoint, tests it, and reverts every change on failure or interrupt."""

from functools import partial

from inference_kit.errors import UsageError
from inference_kit.tools.aws import resources, storage
from inference_kit.tools.aws.client import AwsClient
from inference_kit.tools.aws.endpoint import cleanup, guardrails, releases, smoke_test, state
from inference_kit.tools.aws.endpoint.plan import DeploymentPlan, plan_deployment
from inference_kit.tools.aws.endpoint.scaling import apply_scaling
from inference_kit.tools.aws.endpoint.spec import EndpointSpec, read_spec
from inference_kit.tools.aws.endpoint.state import ROLLBACK_FAILED, EndpointState
from inference_kit.tools.aws.endpoint.switching import restore_config, switch_config
from inference_kit.tools.aws.settings import EndpointSettings, ModelSettings


def deploy_endpoint(
    aws: AwsClient, name: str, model: ModelSettings, endpoint: EndpointSettings
) -> None:
    resources.validate_name(name)
    if aws.dry_run:
        aws.enable_reads()
    current = None if aws.is_offline else state.read_state(aws, name)
    old_spec = None
    if current:
        current.check_updatable()
        if not endpoint.take_over:
            _check_managed(current)
        old_spec = read_spec(aws, current, endpoint.variant_name)

    with plan_deployment(aws, name, model, endpoint, old_spec) as plan:
        spec = plan.spec
        samples = smoke_test.prepare_samples(aws, plan, endpoint)
        if old_spec and aws.dry_run:
            changes = spec.format_changes(old_spec) or ["none"]
            aws.report("\n  ".join([f"Changes to {name}:", *changes]))
        needs_release = _needs_release(spec, old_spec, current, model)
        hint = f"Check the endpoint with `inference-kit status {name}`."
        if not current:
            hint += f" `inference-kit delete {name}` deletes all its resources."
        plan.uploads.prepare_bucket()
        with aws.undo_on_failure(partial(_undo_deployment, aws, plan, current), hint):
            plan.uploads.upload_files()
            if needs_release:
                _create_release(aws, plan, current)
            elif current:
                apply_scaling(aws, name, current.scaling, spec.scaling)
            if not aws.dry_run and (needs_release or model.archives):
                for archive_name, sample in samples.items():
                    smoke_test.verify_release(aws, spec, archive_name, sample, bool(current))
            if current and old_spec:
                _update_tags(aws, current, old_spec, spec)
    if current and needs_release:
        try:
            guardrails.save_guardrails(aws, current, {})  # they are in LastDeploymentConfig again
            retained = releases.select_retained_releases(aws, current, plan.release_name)
            cleanup.delete_releases(aws, name, retained)
        except UsageError as error:
            aws.report(f"The update succeeded, but older releases were not removed: {error}")


def _check_managed(current: EndpointState) -> None:
    name = current.name
    if stack := current.tags.get(resources.STACK_TAG):
        raise UsageError(
            f"The endpoint {name} belongs to the stack {stack}. Write its template with "
            "--cloudformation FILE, or pass --take-over to update it and let the stack drift."
        )
    if not state.is_managed_endpoint(name, current.tags, current.config.tags):
        raise UsageError(
            f"The endpoint {name} was not created by `deploy`. Use another --name, or pass "
            "--take-over to replace its archive and keep its other settings."
        )


def _needs_release(
    spec: EndpointSpec,
    old_spec: EndpointSpec | None,
    current: EndpointState | None,
    model: ModelSettings,
) -> bool:
    """Auto scaling and the archives of a multi-model endpoint change without new instances."""
    if old_spec is None or current is None or current.status == ROLLBACK_FAILED:
        return True
    # An archive may have new contents at the same S3 URI.
    if model.archives and not spec.is_multi_model:
        return True
    if spec.endpoint.get("DeploymentConfig") != old_spec.endpoint.get("DeploymentConfig"):
        return True
    return (spec.model, spec.config) != (old_spec.model, old_spec.config)


def _create_release(aws: AwsClient, plan: DeploymentPlan, current: EndpointState | None) -> None:
    spec, name = plan.spec, plan.release_name
    config = spec.build_config_request(name, current.config.name if current else None)
    aws.apply_change("sagemaker", "create_model", ModelName=name, **spec.build_model_request())
    aws.apply_change("sagemaker", "create_endpoint_config", EndpointConfigName=name, **config)
    request = spec.build_endpoint_request(name, is_update=bool(current))
    switch_config(aws, current, request, config, spec.scaling)


def _update_tags(
    aws: AwsClient, current: EndpointState, old_spec: EndpointSpec, spec: EndpointSpec
) -> None:
    if tags := [tag for tag in spec.endpoint["Tags"] if tag not in old_spec.endpoint["Tags"]]:
        arn = current.description["EndpointArn"]
        aws.apply_change("sagemaker", "add_tags", ResourceArn=arn, Tags=tags)


def _undo_deployment(aws: AwsClient, plan: DeploymentPlan, original: EndpointState | None) -> None:
    """Query AWS for each resource, because an interrupted call may have succeeded."""
    name, release_name = plan.spec.name, plan.release_name
    config_params = {"EndpointConfigName": release_name}
    config = aws.find_resource("sagemaker", "describe_endpoint_config", **config_params)
    # SageMaker cannot cancel a creation or an update, so wait until it ends.
    endpoint = state.wait_for_stable_status(aws, name) if config else None
    if original is None:
        if endpoint and endpoint.get("EndpointConfigName", release_name) == release_name:
            cleanup.delete_endpoint(aws, name)
    elif current := state.read_state(aws, name):
        if config and (current.config.name == release_name or current.status == ROLLBACK_FAILED):
            restore_config(aws, current, original.config, original.scaling)
            aws.report(f"{name} runs its previous release again.")
            guardrails.save_guardrails(aws, current, guardrails.read_guardrails(original))
        elif current.config.name == original.config.name:
            apply_scaling(aws, name, current.scaling, original.scaling)
    if config:
        aws.delete_resource("sagemaker", "delete_endpoint_config", **config_params)
    aws.delete_resource("sagemaker", "delete_model", ModelName=release_name)
    for location in plan.uploads.files:
        storage.delete_upload(aws, location)
