"""SageMaker behaviour that moto lacks, according to AWS's API reference and developer guide."""

import json
import re
import time
from copy import deepcopy

from moto.applicationautoscaling.models import applicationautoscaling_backends
from moto.core.exceptions import JsonRESTError
from moto.core.responses import ActionResult, EmptyResult
from moto.s3.models import s3_backends
from moto.sagemaker.responses import SageMakerResponse

MOTO_ACTIONS = dict(vars(SageMakerResponse))
DISPATCH = SageMakerResponse.call_action


def raise_api_error(message, code="ValidationException"):
    raise JsonRESTError(code, message)


def add_service_defaults(resource_type, arguments):
    """Return the Describe response for the Create `arguments`, with defaults that moto omits."""
    response = {"EnableNetworkIsolation": False} | deepcopy(arguments)
    if resource_type == "Model":
        response["DeploymentRecommendation"] = {"RecommendationStatus": "COMPLETED"}
    container = response.get("PrimaryContainer", {})
    if "ModelDataUrl" in container:
        container.setdefault("Mode", "SingleModel")
        source = {"S3Uri": container["ModelDataUrl"], "S3DataType": "S3Object"}
        container["ModelDataSource"] = {"S3DataSource": source | {"CompressionType": "Gzip"}}
    for variant in response.get("ProductionVariants", []):
        variant.setdefault("InitialVariantWeight", 1.0)
        if "ServerlessConfig" in variant:
            variant |= {"VolumeSizeInGB": 5, "InitialInstanceCount": 0, "EnableSSMAccess": False}
            variant["ServerlessConfig"].setdefault("ProvisionedConcurrency", 0)
        else:
            variant.setdefault("VolumeSizeInGB", 8)
    return response


def validate_create_request(arguments):
    """Reject the field combinations that SageMaker rejects."""
    if {"ModelDataUrl", "ModelDataSource"} <= arguments.get("PrimaryContainer", {}).keys():
        raise_api_error("ModelDataUrl and ModelDataSource are mutually exclusive.")
    for variant in arguments.get("ProductionVariants", []):
        has_no_volume = "ServerlessConfig" in variant or re.match(
            r"ml\.(g[56]|\w*d)", variant.get("InstanceType", "")
        )
        if has_no_volume and "VolumeSizeInGB" in variant:
            raise_api_error("VolumeSizeInGB is not supported for this variant.")


def build_sagemaker_actions(aws):
    """Return methods for moto's SageMakerResponse. `aws` is the test's FakeAwsState."""

    def get_variants(config):
        variants = aws.created["EndpointConfig", config]["ProductionVariants"]
        return {variant["VariantName"]: variant for variant in variants}

    def build_recording_actions(resource_type, action):
        """Record the Create arguments, because moto drops unknown fields."""

        def create_resource(self):
            validate_create_request(json.loads(self.body))
            response = MOTO_ACTIONS[f"create_{action}"](self)
            arguments = json.loads(self.body)
            arguments.pop("Tags", None)
            aws.created[resource_type, arguments[f"{resource_type}Name"]] = arguments
            aws.creation_times[resource_type, arguments[f"{resource_type}Name"]] = time.time()
            return response

        def describe_resource(self):
            description = MOTO_ACTIONS[f"describe_{action}"](self).result
            key, arn_key = (
                (resource_type, self._get_param(f"{resource_type}Name")),
                f"{resource_type}Arn",
            )
            fields = {arn_key: description[arn_key], "CreationTime": aws.creation_times[key]}
            return ActionResult(add_service_defaults(resource_type, aws.created[key]) | fields)

        return {f"create_{action}": create_resource, f"describe_{action}": describe_resource}

    def describe_model_package(self):
        name = self._get_param("ModelPackageName")
        if name in aws.deleted_packages:
            raise_api_error(f"ModelPackage {name} does not exist.")
        return MOTO_ACTIONS["describe_model_package"](self)

    def find_config(self):
        config = self._get_param("EndpointConfigName")
        aws.invisible_config_calls -= 1
        if aws.invisible_config_calls >= 0 or config not in self.sagemaker_backend.endpoint_configs:
            raise_api_error(f'Could not find endpoint configuration "{config}".')
        return config

    def start_transition(self, status):
        name = self._get_param("EndpointName")
        endpoint = aws.endpoints[name]
        endpoint["EndpointStatus"] = status
        endpoint["LastDeploymentConfig"] = json.loads(self.body).get("DeploymentConfig")
        aws.pending[name] = [aws.pending_polls, self._get_param("EndpointConfigName"), aws.failure]
        aws.failure = None
        return ActionResult({"EndpointArn": self.sagemaker_backend.endpoints[name].arn})

    def create_endpoint(self):
        config = find_config(self)
        MOTO_ACTIONS["create_endpoint"](self)
        aws.endpoints[self._get_param("EndpointName")] = {"EndpointConfigName": config}
        return start_transition(self, "Creating")

    def update_endpoint(self):
        name, config = self._get_param("EndpointName"), find_config(self)
        old, new = get_variants(aws.endpoints[name]["EndpointConfigName"]), get_variants(config)
        scaling = applicationautoscaling_backends[self.current_account][self.region]
        for target in scaling.describe_scalable_targets("sagemaker", None, None):
            _, endpoint, _, variant = target.resource_id.split("/")
            types = [variants.get(variant, {}).get("InstanceType") for variants in (old, new)]
            if endpoint == name and (variant not in new or types[0] != types[1]):
                raise_api_error(
                    f"The variant {variant} must be deregistered from auto scaling first."
                )
        aws.updates.append(json.loads(self.body))
        return start_transition(self, "Updating")

    def finish_transition(name):
        endpoint, (_, config, failure) = aws.endpoints[name], aws.pending.pop(name)
        failed = "Failed" if endpoint["EndpointStatus"] == "Creating" else aws.failed_status
        endpoint |= {"EndpointStatus": failed if failure else "InService", "FailureReason": failure}
        if not failure:
            endpoint["EndpointConfigName"] = config
            endpoint["ProductionVariants"] = [
                {
                    "VariantName": variant["VariantName"],
                    "DesiredWeight": variant.get("InitialVariantWeight", 1.0),
                    "CurrentInstanceCount": variant.get("InitialInstanceCount"),
                    "DesiredInstanceCount": variant.get("InitialInstanceCount"),
                    "CurrentServerlessConfig": variant.get("ServerlessConfig"),
                }
                for variant in get_variants(config).values()
            ]

    def describe_endpoint(self):
        name = self._get_param("EndpointName")
        description = self.sagemaker_backend.describe_endpoint(name)
        if name in aws.pending:
            aws.pending[name][0] -= 1
            if aws.pending[name][0] < 0:
                finish_transition(name)
        fields = {key: description[key] for key in ("EndpointName", "EndpointArn", "CreationTime")}
        fields["LastModifiedTime"] = fields["CreationTime"]
        return ActionResult(fields | aws.endpoints[name])

    def delete_endpoint_config(self):
        endpoints = [aws.endpoints[name] for name in self.sagemaker_backend.endpoints]
        if self._get_param("EndpointConfigName") in [e["EndpointConfigName"] for e in endpoints]:
            raise_api_error("A config that is in use must not be deleted.")
        return MOTO_ACTIONS["delete_endpoint_config"](self)

    def describe_transform_job(self):
        name = self._get_param("TransformJobName")
        description = self.sagemaker_backend.describe_transform_job(name)
        aws.pending_polls -= 1
        final_status = "Failed" if aws.failure else "Completed"
        status = "InProgress" if aws.pending_polls >= 0 else final_status
        return ActionResult(
            {**description, "TransformJobStatus": status, "FailureReason": aws.failure}
        )

    def list_inference_components(self):
        name = self._get_param("EndpointNameEquals")
        summaries = [{"InferenceComponentName": name}] if name in aws.components else []
        return ActionResult({"InferenceComponents": summaries})

    def describe_inference_component(self):
        description = aws.components[self._get_param("InferenceComponentName")]
        return ActionResult({"Specification": description})

    def add_precondition_checks(name, action):
        def handle_call(self):
            if name in aws.denied_actions:
                raise_api_error(f"You may not call {name}.", "AccessDeniedException")
            if name in ("delete_endpoint", "update_endpoint") and (
                self._get_param("EndpointName") in aws.pending
            ):
                raise_api_error("Cannot update in-progress endpoint")
            return action(self)

        return handle_call

    def call_action(self):
        aws.calls.append(self._get_action())
        return DISPATCH(self)

    actions = {
        n: MOTO_ACTIONS[n] for n in MOTO_ACTIONS if n.startswith(("create_", "delete_", "list_"))
    }
    actions |= build_recording_actions("Model", "model") | build_recording_actions(
        "EndpointConfig", "endpoint_config"
    )
    actions["stop_transform_job"] = lambda self: EmptyResult()
    for action in (
        create_endpoint,
        update_endpoint,
        describe_endpoint,
        delete_endpoint_config,
        describe_transform_job,
        describe_model_package,
        list_inference_components,
        describe_inference_component,
    ):
        actions[action.__name__] = action
    return {name: add_precondition_checks(name, action) for name, action in actions.items()} | {
        "call_action": call_action
    }


def build_runtime_actions(aws):
    """Return methods for moto's SageMakerRuntimeResponse, which respond with `aws.response`."""

    def invoke_endpoint(self):
        aws.requests.append((dict(self.headers), self.body))
        status, body = aws.response
        if "invoke_endpoint" in aws.denied_actions:
            return 403, {"x-amzn-ErrorType": "AccessDeniedException", "status": 403}, "{}"
        if status == 200:
            return 200, {"Content-Type": "application/json"}, body
        fields = {"OriginalStatusCode": status, "OriginalMessage": body}
        return 424, {"x-amzn-ErrorType": "ModelError", "status": 424}, json.dumps(fields)

    def invoke_endpoint_async(self):
        s3 = s3_backends[self.current_account]["aws"]
        bucket, key = self.headers["X-Amzn-SageMaker-InputLocation"][5:].split("/", 1)
        aws.requests.append((dict(self.headers), s3.get_object(bucket, key).value))
        config = aws.endpoints[self._get_param("EndpointName")]["EndpointConfigName"]
        paths = aws.created["EndpointConfig", config]["AsyncInferenceConfig"]["OutputConfig"]
        name = f"{len(aws.requests)}.out"
        output, failure = (f"{paths[path]}/{name}" for path in ("S3OutputPath", "S3FailurePath"))
        status, body = aws.response
        s3.put_object(*(output if status == 200 else failure)[5:].split("/", 1), body.encode())
        headers = {"OutputLocation": output, "FailureLocation": failure}
        return 200, {f"X-Amzn-SageMaker-{key}": uri for key, uri in headers.items()}, "{}"

    return {"invoke_endpoint": invoke_endpoint, "invoke_endpoint_async": invoke_endpoint_async}
