"""Mixes of the kit's handler functions with a script's own REST-style ones."""

import io
import json
import logging

import numpy as np
import pytest
import requests

import inference_kit as ik
from inference_kit.container import app, rest
from tests.calling import encode_npy, make_context

JSON, CSV, ROWS = "application/json", "text/csv", [[1, 2]]
PEOPLE = {"instances": [{"name": "Ada", "age": 3}, {"name": "Bo", "age": 1}]}
# The model, the request, and the JSON that the container's default handler would post for it.
REQUESTS = [
    ("echo_float32", {"instances": ROWS}, JSON, {"instances": ROWS}),
    ("echo_float32", {"inputs": ROWS}, JSON, {"inputs": ROWS}),
    ("echo_float32", "1,2", CSV, {"instances": ROWS}),
    ("echo_float32", "[1,2]\n[3,4]", "application/jsonlines", {"instances": [[1, 2], [3, 4]]}),
    ("echo_float32", encode_npy(np.array(ROWS)), "application/x-npy", {"instances": ROWS}),
    ("echo_one_per_row", {"instances": [1, 2]}, JSON, {"instances": [1, 2]}),
    ("echo_one_per_row", "1\n2", CSV, {"instances": [1, 2]}),
    ("half_plus_three", {"instances": [1, 2, 5]}, JSON, {"instances": [1, 2, 5]}),
    ("mixed", PEOPLE, JSON, PEOPLE),
    ("mixed", "name,age\nAda,3\nBo,1", CSV, PEOPLE),
    ("byte_lengths", b"\xff\x00", "application/x-image", {"instances": [{"b64": "/wA="}]}),
    ("scaled", {"inputs": {"x": [1], "scale": 3}}, JSON, {"inputs": {"x": [1], "scale": 3}}),
    ("estimator", {"signature_name": "plain", "instances": [[1]]}, JSON, None),
]
parametrize_requests = pytest.mark.parametrize(
    ("model", "body", "content_type", "posted"), REQUESTS
)


def join_over_rest(input_handler, output_handler):
    """Combine two functions as the container does."""
    input_handler, output_handler = app.adapt_pair(input_handler, output_handler)

    def handler(data, context):
        response = requests.post(context.rest_uri, data=input_handler(data, context), timeout=30)
        return output_handler(response, context)

    return handler


def read_body(data, context):
    return data.read()


def forward_response(response, context):
    assert response.status_code == 200, response.text
    assert response.json() == json.loads(response.text)
    return response.content, context.accept_header


def forward_grpc_response(data, context):
    return forward_response(ik.predict(ik.input_handler(data, context), context), context)


@parametrize_requests
@pytest.mark.parametrize(
    "handler", [join_over_rest(ik.input_handler, forward_response), forward_grpc_response]
)
def test_custom_output_handler_receives_the_default_response(
    call_tfs, handler, model, body, content_type, posted
):
    expected = call_tfs(model, posted or body, handler=join_over_rest(read_body, forward_response))
    assert call_tfs(model, body, content_type, handler=handler).json == expected.json


@parametrize_requests
def test_output_handler_after_custom_input_handler_returns_the_default_response(
    call_tfs, model, body, content_type, posted
):
    actual, expected = (
        call_tfs(model, posted or body, handler=join_over_rest(read_body, output_handler))
        for output_handler in (ik.output_handler, forward_response)
    )
    assert actual.json == expected.json


def test_custom_input_handler_may_wrap_input_handler(call_tfs):
    def input_handler(data, context):
        return json.dumps({"instances": (ik.input_handler(data, context)["x"] * 2).tolist()})

    for output_handler in (ik.output_handler, forward_response):
        handler = join_over_rest(input_handler, output_handler)
        assert call_tfs("echo_int32", "1,2", CSV, handler=handler).predictions == [[2, 4]]


def test_custom_handler_may_post_the_result_of_input_handler(call_tfs):
    def handler(data, context):
        response = requests.post(context.rest_uri, data=ik.input_handler(data, context), timeout=30)
        return forward_response(response, context)

    assert call_tfs("echo_int32", "1,2", CSV, handler=handler).predictions == ROWS


def test_predict_accepts_the_instances_of_a_custom_input_handler(call_tfs):
    def handler(data, context):
        instances = json.loads(read_body(data, context))["instances"]
        return forward_response(ik.predict(instances, context), context)

    assert call_tfs("mixed", PEOPLE, handler=handler).json == call_tfs("mixed", PEOPLE).json


def test_custom_output_handler_never_lacks_a_row(call_tfs):
    handler = join_over_rest(ik.input_handler, forward_response)
    response = call_tfs("echo_vector", "1\n?", CSV, CSV, "tfs-error-lines=true", handler=handler)
    assert response.has_error("output_handler")


def test_output_handler_encodes_a_rest_response_as_npy(tfs):
    context = make_context(tfs, "echo_int32", accept="application/x-npy")
    response = requests.post(context.rest_uri, json={"instances": ROWS}, timeout=30)
    assert np.load(io.BytesIO(ik.output_handler(response, context)[0])).tolist() == ROWS


def test_grpc_is_recommended_once(call_tfs, caplog):
    rest._recommend_grpc.cache_clear()
    handler = join_over_rest(ik.input_handler, ik.output_handler)
    for _ in range(2):
        assert call_tfs("echo_int32", ROWS, handler=handler).predictions == ROWS
    assert caplog.text.count(rest.GRPC_IMPORT) == 1


@pytest.mark.parametrize("options", [{"model": "echo_one_per_row"}, {"version": 1}])
def test_script_cannot_select_a_model_over_rest(call_tfs, options):
    body = {"signature_name": "plain", "inputs": [[1]]} if "version" in options else [[1]]
    handler = join_over_rest(lambda *args: ik.input_handler(*args, **options), ik.output_handler)
    assert call_tfs("estimator", body, handler=handler).has_error(rest.GRPC_IMPORT, status=500)


@pytest.mark.parametrize(
    ("body", "accept", "status"),
    [(ROWS, None, 200), ("[", None, 400), ([[1]], None, 400), (ROWS, "image/png", 406)],
)
def test_each_request_logs_one_line(call_tfs, caplog, body, accept, status):
    caplog.set_level(logging.INFO, "inference_kit")
    handler = join_over_rest(ik.input_handler, ik.output_handler)
    assert call_tfs("echo_float32", body, accept=accept, handler=handler).status == status
    (line,) = [line for line in caplog.messages if "status=" in line]
    assert f"status={status} " in line and "request_bytes=0" not in line
