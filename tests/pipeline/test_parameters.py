"""A request's `parameters` and `prompt_name` are applied or rejected."""

import pytest

import inference_kit as ik
from tests.fake_models import call_fake_model
from tests.handler_factories import HANDLER_FACTORIES

DECLARED = {"top_k": range(1, 9), "threshold": float | None, "prompt_name": ("query", "document")}


def get_parameters(outputs):
    return [ik.request().parameters]


@pytest.mark.parametrize("create_handler", HANDLER_FACTORIES)
@pytest.mark.parametrize(
    ("fields", "name"),
    [({"parameters": {"top_k": 1}}, "'top_k'"), ({"prompt_name": "query"}, "'prompt_name'")],
)
def test_undeclared_parameter_is_rejected(create_handler, fields, name):
    response = call_fake_model(
        "echo_text", {"inputs": ["good"], **fields}, handler=create_handler()
    )
    assert response.has_error(name, "parameters=")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {}),
        ({"parameters": {}}, {}),
        ({"parameters": {"top_k": 8, "threshold": 1}}, {"top_k": 8, "threshold": 1}),
        ({"parameters": {"threshold": None}}, {"threshold": None}),
        ({"prompt_name": "query"}, {"prompt_name": "query"}),
    ],
)
def test_declared_parameters_reach_the_script(fields, expected):
    body = {"instances": ["good"], **fields}
    response = call_fake_model("echo_text", body, postprocess=get_parameters, parameters=DECLARED)
    assert response.predictions == [expected]


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("top_k", 9, "from 1 to 8"),
        ("top_k", True, "from 1 to 8"),
        ("top_k", 2.0, "from 1 to 8"),
        ("threshold", "0.5", "float"),
        ("prompt_name", ["query"], "'document'"),
    ],
)
def test_invalid_parameter_value_is_rejected(name, value, expected):
    body = {"instances": ["good"], "parameters": {name: value}}
    assert call_fake_model("echo_text", body, parameters=DECLARED).has_error(
        repr(name), repr(value), expected
    )


def test_parameters_are_available_before_the_inputs_are_read():
    def handler(data, context):
        inputs = ik.input_handler(data, context, parameters={"scale": int})
        scale = ik.request().parameters["scale"]
        return ik.output_handler(ik.predict(inputs, context)["y"] * scale, context)

    body = {"instances": [[1, 2]], "parameters": {"scale": 3}}
    assert call_fake_model("echo_int32", body, handler=handler).predictions == [[3, 6]]
