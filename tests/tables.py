"""In-process echo models and request helpers for the tests of tables."""

import json
from dataclasses import replace

from urllib3 import encode_multipart_formdata

import inference_kit as ik
from inference_kit.testing import Endpoint, Model

CSV, JSON, LINES = "text/csv", "application/json", "application/jsonlines"
PARQUET = "application/x-parquet"

PAIR = {"x": ("float64", (-1, 2))}
ANY_WIDTH = {"x": ("float64", (-1, -1))}
VECTOR = {"x": ("float64", (-1,))}
TEXT = {"x": str}
PEOPLE = {"age": "float32", "city": str}


def invoke_echo(inputs, body, content_type=CSV, accept=JSON, column_names=(), **options):
    """`column_names` stands for the names that `package --sample` records."""
    model = Model(lambda **arrays: arrays, inputs, inputs)
    for name, signature in model.signatures.items():
        model.signatures[name] = replace(signature, column_names=column_names)
    return Endpoint(ik.make_handler(log="off", **options), model).invoke(body, content_type, accept)


def predict_rows(inputs, body, content_type=CSV, **options):
    return invoke_echo(inputs, body, content_type, **options).json["predictions"]


def predict_lines(inputs, body, content_type=CSV, **options):
    """Return each JSON line's prediction, or else "error", "header" or "blank"."""
    lines = invoke_echo(inputs, body, content_type, LINES, **options).text.split("\n")
    return [
        (line["predictions"] or ["blank"])[0] if "predictions" in line else [*line][-1]
        for line in map(json.loads, lines)
    ]


def get_error(inputs, body, content_type=CSV, **options):
    response = invoke_echo(inputs, body, content_type, **options)
    assert response.status == 400, response.body
    return response.error


def encode_form(parts):
    """Return the body and Content-Type for (name, content type, content) parts."""
    fields = [(name, ("part", content, content_type)) for name, content_type, content in parts]
    return encode_multipart_formdata(fields, boundary="test-boundary-0123456789")
