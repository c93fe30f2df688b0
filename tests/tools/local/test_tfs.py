"""The embedded server against recorded exchanges. A real server on PATH takes the same tests."""

import base64
import json
import os
import shutil
from pathlib import Path

import grpc
import numpy as np
import pytest
import requests
import tensorflow as tf
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    predict_pb2,
    prediction_service_pb2_grpc,
    regression_pb2,
)

from inference_kit.errors import UsageError
from inference_kit.tools.local.embedded.grpc_api import get_max_thread_count
from inference_kit.tools.local.tfs import run_tfs
from tests.load.clients import Gate
from tests.model_cache import export_models
from tests.serving import is_running, wait_until

HERE = Path(__file__).parent
EXCHANGES = (HERE.parents[1] / "conformance/grpc-exchanges.jsonl").read_text().splitlines()
RESPONSE_CLASSES = {
    "Predict": predict_pb2.PredictResponse,
    "Classify": classification_pb2.ClassificationResponse,
    "Regress": regression_pb2.RegressionResponse,
    "GetModelMetadata": get_model_metadata_pb2.GetModelMetadataResponse,
}
IMPLEMENTATIONS = ["embedded", *(["real"] if shutil.which("tensorflow_model_server") else [])]


@pytest.fixture(scope="module")
def directories(models):
    more = export_models(HERE / "make_models.py")
    return {directory.name: directory for directory in (*models.iterdir(), *more.iterdir())}


@pytest.fixture(scope="module", params=IMPLEMENTATIONS)
def embedded(request):
    return request.param == "embedded"


@pytest.fixture(scope="module")
def server(directories, embedded):
    with run_tfs(directories, embedded=embedded) as server:
        yield server


def open_channel(server):
    return grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}")


def call_predict(server, model, signature="", **inputs):
    tensors = {name: tf.make_tensor_proto(value) for name, value in inputs.items()}
    spec = {"name": model, "signature_name": signature}
    stub = prediction_service_pb2_grpc.PredictionServiceStub(open_channel(server))
    return stub.Predict(predict_pb2.PredictRequest(model_spec=spec, inputs=tensors)).outputs


def call_rest(server, path, body=None):
    url = f"http://127.0.0.1:{server.rest_port}/v1/models/{path}"
    return requests.get(url) if body is None else requests.post(url, data=body)


def parse_response(method, data):
    response = RESPONSE_CLASSES[method.rpartition("/")[2]].FromString(data)
    if not hasattr(response, "metadata"):
        return response
    signatures = get_model_metadata_pb2.SignatureDefMap()
    assert response.metadata["signature_def"].Unpack(signatures)
    return response.model_spec, signatures


@pytest.mark.parametrize("exchange", [*map(json.loads, EXCHANGES)], ids=lambda item: item["id"])
def test_recorded_exchange(server, exchange):
    method, request = exchange["method"], base64.b64decode(exchange["request_b64"])
    send = open_channel(server).unary_unary(method)
    if exchange["code"] == "OK":
        recorded = base64.b64decode(exchange["reply_b64"])
        assert parse_response(method, send(request)) == parse_response(method, recorded)
        return
    with pytest.raises(grpc.RpcError) as caught:
        send(request)
    assert caught.value.code().name == exchange["code"]
    # protobuf varies its debug text on purpose, and a traced function's number varies too.
    stable = exchange["details"].partition("goo.gle")[0].partition("__inference_")[0]
    details = caught.value.details()
    assert details == stable if stable == exchange["details"] else details.startswith(stable)


@pytest.mark.parametrize("model", ["lookup_tf1", "lookup_tf2"])
def test_assets_tables_variables_and_defaults(server, model):
    assert call_predict(server, model, word=["two", "zero", "?"])["id"].int64_val == [12, 10, 9]


@pytest.mark.parametrize("name", ["bfloat16", "uint16", "complex64", "complex128"])
def test_rarer_dtypes_come_back_in_typed_fields(server, name):
    sent = np.array([1, 2, 40960]).astype(tf.as_dtype(name).as_numpy_dtype)
    response = call_predict(server, f"echo_{name}", x=sent)["y"]
    assert not response.tensor_content
    assert tf.make_ndarray(response).tobytes() == sent.tobytes()


VALID_REQUESTS = [
    ("echo_vector:predict", '\ufeff{"inputs": [1]}', {"outputs": [1.0]}),
    ("echo_uint8:predict", '{"instances": [[300, -1]]}', {"predictions": [[44, 255]]}),
    ("echo_int64:predict", '{"inputs": [[9007199254740993]]}', {"outputs": [[2**53 + 1]]}),
    (
        "echo_vector:predict",
        '{"inputs": {"x": [0.1, 0.12345678, Infinity]}} and more',
        {"outputs": [0.1, 0.123456784, float("inf")]},
    ),
    (
        "mixed:predict",
        '{"instances": [{"name": "é", "age": 1}]}'.encode(),
        {"predictions": [{"greeting": "hi é", "months": 12.0}]},
    ),
    (
        "byte_lengths:predict",
        '{"inputs": [{"b64": "AP8"}]}',
        {"outputs": {"length": [2], "copy_bytes": [{"b64": "AP8="}]}},
    ),
    ("estimator:regress", '{"examples": [{"x": 1.5}]}', {"results": [4.0]}),
    (
        "estimator/versions/1:regress",
        '{"context": {"x": 1.0}, "examples": [{}, {"x": [3.0]}]}',
        {"results": [2.0, 4.0]},
    ),
    (
        "estimator:classify",
        '{"signature_name": "label", "examples": [{"x": 1.5}]}',
        {"results": [[["low", -4.0], ["high", 4.0]]]},
    ),
]


@pytest.mark.parametrize(("path", "body", "expected"), VALID_REQUESTS)
def test_rest_accepts_sized_and_chunked_bodies(server, path, body, expected):
    body = body.encode() if isinstance(body, str) else body
    assert call_rest(server, path, body).json() == expected
    assert call_rest(server, path, iter([body[:7], body[7:]])).json() == expected


INVALID_REQUESTS = [
    ("absent:predict", '{"inputs": 1}', 404, "Servable not found for request: Latest(absent)"),
    ("absent", None, 404, "Could not find any versions of model absent"),
    ("estimator/versions/3", None, 404, "Could not find version 3 of model estimator"),
    ("tabular:explain", "{}", 400, "Malformed request: POST /v1/models/tabular:explain"),
    ("tabular:predict", "{", 400, "JSON Parse error"),
    ("tabular:predict", "[1]", 400, "JSON Value: [1] Is not object"),
    ("tabular:predict", "{}", 400, "Missing 'inputs' or 'instances' key"),
    ("tabular:predict", '{"instances": []}', 400, "No values in 'instances' array"),
    ("tabular:predict", '{"instances": [[1], [1, 2]]}', 400, "Expecting tensor size: 1 but got: 2"),
    ("tabular:predict", '{"inputs": [[1], [1, 2]]}', 400, "list at unexpected size: 2 at level: 1"),
    ("tabular:predict", '{"inputs": ["1"]}', 400, "Type: String is not of expected type: float"),
    ("echo_int32:predict", '{"inputs": [1.0]}', 400, "Number is not of expected type: int32"),
    ("echo_int32:predict", '{"inputs": [4294967296]}', 400, "not of expected type: int32"),
    ("echo_float16:predict", '{"inputs": [1]}', 501, "Conversion of JSON Value: 1 to type: half"),
    ("echo_float16:predict", '{"instances": [1]}', 400, "Error: UNIMPLEMENTED: Conversion"),
    ("mixed:predict", '{"instances": [{"age": 1}]}', 400, "keys must be equal to: age,name"),
    ("mixed:predict", '{"inputs": {"age": [1]}}', 400, "Missing named input: name"),
    ("no_default:predict", '{"inputs": [1]}', 400, '"serving_default" not found in signature def'),
    (
        "many_signatures:predict",
        '{"signature_name": "other", "instances": [1]}',
        400,
        "Tensor name: sum has no shape information",
    ),
    ("estimator:regress", '{"examples": [{"x": 1}]}', 400, "Data types don't match"),
    ("estimator:regress", '{"examples": [{"x": [1.5, 1]}]}', 400, "expecting type: float"),
]


@pytest.mark.parametrize(("path", "body", "status", "text"), INVALID_REQUESTS)
def test_rest_errors(server, path, body, status, text):
    response = call_rest(server, path, body)
    assert text in response.json()["error"]
    assert response.status_code == status


def test_rest_status_and_metadata(server):
    versions = call_rest(server, "estimator").json()["model_version_status"]
    assert sorted((item["version"], item["state"]) for item in versions) == [
        ("1", "AVAILABLE"),
        ("2", "AVAILABLE"),
    ]
    metadata = call_rest(server, "tabular/metadata").json()
    assert metadata["model_spec"] == {"name": "tabular", "signature_name": "", "version": "1"}
    signature = metadata["metadata"]["signature_def"]["signature_def"]["serving_default"]
    assert signature["inputs"]["features"]["tensor_shape"] == {
        "dim": [{"size": "-1", "name": ""}, {"size": "30", "name": ""}],
        "unknown_rank": False,
    }


def test_calls_beyond_the_thread_limit_are_rejected(server, tmp_path):
    with Gate(tmp_path / "gate") as gate:
        calls = [
            gate.submit(lambda: call_predict(server, "touch", path=os.fspath(gate.path)))
            for _ in range(get_max_thread_count() + 3)
        ]
        wait_until(lambda: sum(call.done() for call in calls) >= 3)
    errors = [call.exception() for call in calls if call.exception()]
    assert {(error.code().name, error.details()) for error in errors} == {
        ("RESOURCE_EXHAUSTED", "Server Threadpool Exhausted")
    }
    assert len(errors) == 3 if server.implementation == "embedded" else len(errors) < len(calls)


def test_batching_errors_and_restart(directories, embedded):
    name = 'it\'s "odd" é'
    selected = {name: directories["many_signatures"], "scalar": directories["echo_scalar"]}
    env = {"SAGEMAKER_TFS_ENABLE_BATCHING": "true", "SAGEMAKER_TFS_MAX_BATCH_SIZE": "2"}
    with run_tfs(selected, env, embedded=embedded) as server:
        with pytest.raises(grpc.RpcError, match="size 3 is larger than maximum input batch size 2"):
            call_predict(server, name, x=[[1.0]] * 3)
        with pytest.raises(grpc.RpcError, match="input tensors must have at least one dimension"):
            call_predict(server, "scalar", x=1.0)
        with pytest.raises(grpc.RpcError, match="Batched output tensor has 0 dimensions"):
            call_predict(server, name, "other", x=[1.0])
        first = server.pid
        server.restart()
        assert call_predict(server, name, x=[[1.0], [2.0]])["y"].float_val == [1, 2]
    assert not is_running(first) and not is_running(server.pid)


def test_a_model_that_does_not_load_is_reported(tmp_path, embedded):
    (tmp_path / "1").mkdir()
    (tmp_path / "1/saved_model.pb").write_text("not a graph")
    with (
        pytest.raises(UsageError, match=r"(?s)stopped while starting.*broken"),
        run_tfs({"broken": tmp_path}, embedded=embedded),
    ):
        pass
