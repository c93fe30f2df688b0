"""Deletes endpoints and old releases, except resources that another endpoint or model uses."""

import re
from collections.abc import Collection, Iterator

from inference_kit.errors import UsageError
from inference_kit.tools.aws import resources, storage
from inference_kit.tools.aws.client import Arguments, AwsClient
from inference_kit.tools.aws.endpoint import state
from inference_kit.tools.aws.endpoint.scaling import apply_scaling, read_scaling
from inference_kit.tools.aws.storage import S3Location


def delete_deployment(aws: AwsClient, name: str) -> None:
    """Delete the endpoint, and the configs, models and uploads of all its releases."""
    resources.validate_name(name)
    if endpoint := state.find_endpoint(aws, name):
        tags = resources.read_tags(aws, endpoint["EndpointArn"])
        if stack := tags.get(resources.STACK_TAG):
            raise UsageError(f"The endpoint {name} belongs to the stack {stack}. Delete the stack.")
        if not resources.is_managed_resource(tags, name):
            raise UsageError(
                f"The endpoint {name} was not created by `inference-kit deploy`, so nothing was "
                "removed. To delete it anyway: "
                f"aws sagemaker delete-endpoint --endpoint-name {name}"
            )
        delete_endpoint(aws, name)
    if not delete_releases(aws, name, retained_configs=[]) and not endpoint:
        raise state.make_not_found_error(aws, name)


def delete_endpoint(aws: AwsClient, name: str) -> None:
    read_endpoint = state.find_endpoint if aws.dry_run else state.wait_for_stable_status
    if not (endpoint := read_endpoint(aws, name)):
        return
    if variants := [variant["VariantName"] for variant in endpoint.get("ProductionVariants", [])]:
        apply_scaling(aws, name, read_scaling(aws, name, variants), [])
    aws.delete_resource("sagemaker", "delete_endpoint", EndpointName=name)
    if not aws.dry_run and (endpoint := state.wait_for_stable_status(aws, name)):
        raise UsageError(f"SageMaker could not delete {name}: {endpoint.get('FailureReason')}")


def delete_releases(aws: AwsClient, name: str, retained_configs: Collection[str]) -> bool:
    """Delete the endpoint's other managed configs, with their models and uploads.

    Return whether any existed, including those that stay because they are in use.
    """
    configs = set(resources.list_managed_resources(aws, "EndpointConfig", name))
    configs -= set(retained_configs)
    models = set(resources.list_managed_resources(aws, "Model", name))
    models -= set(_list_config_models(aws, retained_configs))
    if not (configs or models):
        return False
    shared_configs, shared_models, shared_uris = _find_shared_resources(aws, name)
    for shared_name in sorted((configs & shared_configs) | (models & shared_models)):
        aws.report(f"Keeping {shared_name}, which another endpoint uses.")
    models -= shared_models
    uploads = {upload for model in models for upload in _list_uploads(aws, model, name)}
    used_uris = (*shared_uris, *_list_other_model_uris(aws, models)) if uploads else ()

    for config in sorted(configs - shared_configs):
        aws.delete_resource("sagemaker", "delete_endpoint_config", EndpointConfigName=config)
    # Delete the uploads before the models, which are the only record of their URIs.
    for upload in sorted(uploads):
        if not str(upload).startswith(used_uris):  # a multi-model endpoint uses a prefix
            storage.delete_upload(aws, upload)
        elif not retained_configs:
            aws.report(f"Keeping {upload}, which another model uses.")
    for model in sorted(models):
        aws.delete_resource("sagemaker", "delete_model", ModelName=model)
    return True


def _list_config_models(aws: AwsClient, config_names: Collection[str]) -> Iterator[str]:
    for config_name in config_names:
        if config := state.read_config(aws, config_name):
            yield from config.model_names


def _find_shared_resources(aws: AwsClient, name: str) -> tuple[set[str], set[str], set[str]]:
    """Return the configs, models and inference component archives of all other endpoints."""
    configs, models, uris = set[str](), set[str](), set[str]()
    for summary in aws.list_items("sagemaker", "list_endpoints", "Endpoints"):
        if (other_name := summary["EndpointName"]) == name:
            continue
        endpoint = state.find_endpoint(aws, other_name) or {}
        stages = (endpoint, endpoint.get("PendingDeploymentSummary", {}))
        config_names = {stage.get("EndpointConfigName", "") for stage in stages} - {""}
        configs |= config_names
        models.update(model_names := list(_list_config_models(aws, config_names)))
        for component in () if model_names else _list_inference_components(aws, other_name):
            models.add(component.get("ModelName", ""))
            uris.add(component.get("Container", {}).get("ArtifactUrl", ""))
    return configs, models, uris - {""}


def _list_inference_components(aws: AwsClient, endpoint_name: str) -> Iterator[Arguments]:
    operation = ("sagemaker", "list_inference_components", "InferenceComponents")
    for summary in aws.list_items(*operation, EndpointNameEquals=endpoint_name):
        params = {"InferenceComponentName": summary["InferenceComponentName"]}
        component = aws.find_resource("sagemaker", "describe_inference_component", **params) or {}
        yield component.get("Specification", {})


def _list_model_uris(aws: AwsClient, model_name: str) -> Iterator[str]:
    if model := state.find_model(aws, model_name):
        for container in state.resolve_containers(aws, model):
            sources = container.get("AdditionalModelDataSources", [])
            yield from (source["S3DataSource"]["S3Uri"] for source in sources)
            yield from filter(None, [state.get_model_data_uri(container)])


def _list_other_model_uris(aws: AwsClient, excluded_models: Collection[str]) -> Iterator[str]:
    for summary in aws.list_items("sagemaker", "list_models", "Models"):
        if summary["ModelName"] not in excluded_models:
            yield from _list_model_uris(aws, summary["ModelName"])


def _list_uploads(aws: AwsClient, model_name: str, endpoint_name: str) -> Iterator[S3Location]:
    """Yield the model's objects that are under the upload prefix of `endpoint_name`."""
    suffix = rf"[^/]+{resources.NAME_SUFFIX_PATTERN}/model\.tar\.gz|models/"
    for uri in _list_model_uris(aws, model_name):
        if re.fullmatch(rf".*/inference-kit/{endpoint_name}/({suffix})", uri):
            yield from storage.list_archives(aws, uri)
