"""The gRPC PredictionService, behind tensorflow-serving-api's own stubs."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    predict_pb2,
    prediction_service_pb2_grpc,
    regression_pb2,
)

from inference_kit.tools.local.embedded import examples, tensors
from inference_kit.tools.local.embedded.servables import (
    DEFAULT_SIGNATURE,
    Servable,
    Servables,
    timeout_ms,
)
from inference_kit.tools.local.embedded.status import StatusError

_NO_DEADLINE = 1e6  # seconds
_MAX_DETAILS_LENGTH = 1024


def get_max_thread_count() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return 4 * (len(affinity(0)) if affinity else os.cpu_count() or 1)


def start_grpc(servables: Servables, port: int) -> Any:
    threads = threading.Semaphore(get_max_thread_count())

    def make_rpc_handler(rpc_function: Callable[[Servable, Any], Any]) -> Callable[[Any, Any], Any]:
        def handle_rpc(request: Any, context: Any) -> Any:
            if not threads.acquire(blocking=False):
                context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "Server Threadpool Exhausted")
            remaining_seconds = context.time_remaining()
            timeout_ms.set(
                int(remaining_seconds * 1000) + 1
                if remaining_seconds is not None and remaining_seconds < _NO_DEADLINE
                else 0
            )
            try:
                return rpc_function(servables.find_servable(request.model_spec), request)
            except StatusError as error:
                details = str(error)
                if len(details) > _MAX_DETAILS_LENGTH:
                    details = details[:_MAX_DETAILS_LENGTH] + "...TRUNCATED"
                context.abort(error.code, details)
            finally:
                threads.release()

        return handle_rpc

    service = prediction_service_pb2_grpc.PredictionServiceServicer()
    service.Predict = make_rpc_handler(_handle_predict)
    service.Classify = make_rpc_handler(_handle_classify)
    service.Regress = make_rpc_handler(_handle_regress)
    service.GetModelMetadata = make_rpc_handler(_handle_get_metadata)
    server = grpc.server(
        ThreadPoolExecutor(get_max_thread_count() + 4),  # extra threads only reject calls
        options=[("grpc.max_receive_message_length", -1), ("grpc.so_reuseport", 0)],
    )
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(service, server)
    server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    return server


def _handle_predict(servable: Servable, request: Any) -> Any:
    response = _make_response(predict_pb2.PredictResponse, servable, request)
    inputs = {name: tensors.to_array(name, tensor) for name, tensor in request.inputs.items()}
    outputs = servable.predict(
        response.model_spec.signature_name, inputs, list(request.output_filter)
    )
    for name, array in outputs.items():
        tensors.fill_tensor(response.outputs[name], array)
    return response


def _handle_classify(servable: Servable, request: Any) -> Any:
    response = _make_response(classification_pb2.ClassificationResponse, servable, request)
    for row in examples.run_classify(servable, response.model_spec.signature_name, request.input):
        classes = [{"label": label, "score": score} for label, score in row]
        response.result.classifications.add(classes=classes)
    return response


def _handle_regress(servable: Servable, request: Any) -> Any:
    response = _make_response(regression_pb2.RegressionResponse, servable, request)
    for value in examples.run_regress(servable, response.model_spec.signature_name, request.input):
        response.result.regressions.add(value=value)
    return response


def _handle_get_metadata(servable: Servable, request: Any) -> Any:
    if not request.metadata_field:
        raise StatusError("GetModelMetadataRequest must specify at least one metadata_field")
    for field in request.metadata_field:
        if field != "signature_def":
            raise StatusError(f"Metadata field {field} is not supported")
    response = get_model_metadata_pb2.GetModelMetadataResponse(
        model_spec=build_model_spec(servable)
    )
    response.metadata["signature_def"].Pack(build_signature_map(servable))
    return response


def build_signature_map(servable: Servable) -> Any:
    return get_model_metadata_pb2.SignatureDefMap(signature_def=servable.signatures)


def build_model_spec(servable: Servable) -> dict[str, Any]:
    return {"name": servable.name, "version": {"value": servable.version}}


def _make_response(response_class: Any, servable: Servable, request: Any) -> Any:
    signature_name = request.model_spec.signature_name or DEFAULT_SIGNATURE
    return response_class(
        model_spec={**build_model_spec(servable), "signature_name": signature_name}
    )
