"""numpy fakes of the conformance models, for tests that need neither TensorFlow nor a server."""

import re

import numpy as np

import inference_kit as ik
from inference_kit import testing
from inference_kit.tensors.dtypes import DTYPES
from tests.calling import Response, encode_body

ROWS, COLUMN, IMAGES = (-1, 2), (-1, 1), (-1, -1, -1, 3)
ECHOES = {
    **{name: (name, ROWS) for name in DTYPES},
    "vector": ("float32", (-1,)),
    "one_per_row": ("float32", COLUMN),
    "declared_one": ("float32", (1,)),
    "scalar": ("float32", ()),
    "any_rank": ("float32", None),
    "ids": ("int64", (-1, -1)),
    "four_ids": ("int64", (-1, 4)),
    "square": ("float32", (-1, 2, 2)),
    "text": (str, (-1,)),
    "pixels": ("uint8", IMAGES),
    "float_pixels": ("float32", IMAGES),
    "gray_2x3": ("uint8", (-1, 2, 3, 1)),
}


def make_echo_model(dtype, shape):
    """A model that returns its input `x` as `y`."""
    return testing.Model(lambda x: {"y": x}, {"x": (dtype, shape)}, {"y": (dtype, shape)})


def make_positive_model():
    """`make_echo_model` for a list of numbers, which rejects those that are not above 0."""

    def compute_outputs(x):
        if (x <= 0).any():
            raise ValueError("assertion failed: x > 0")
        return {"y": x}

    return testing.Model(compute_outputs, {"x": "float32"}, {"y": "float32"})


MODELS = {
    "positive": make_positive_model,
    "mixed": lambda: testing.Model(
        lambda name, age: {"greeting": b"hi " + name, "months": age * 12},
        {"age": "float32", "name": str},
        {"greeting": str, "months": "float32"},
    ),
    "byte_lengths": lambda: testing.Model(
        lambda image_bytes: {"length": list(map(len, image_bytes)), "copy_bytes": image_bytes},
        {"image_bytes": bytes},
        {"copy_bytes": bytes, "length": "int32"},
    ),
    "one_input_per_column": lambda: testing.Model(
        lambda height, weight: {"score": height + 10 * weight},
        {"height": ("float32", COLUMN), "weight": ("float32", COLUMN)},
        {"score": ("float32", COLUMN)},
    ),
    "four_inputs": lambda: testing.Model(
        lambda time, os, browser, actions: {
            "next": time + os + 10 * browser + 100 * actions.sum(1, keepdims=True)
        },
        {
            "actions": ("int32", (-1, 5)),
            "browser": ("int32", COLUMN),
            "os": ("int32", COLUMN),
            "time": ("float32", COLUMN),
        },
        {"next": ("float32", COLUMN)},
    ),
    "photo_and_weight": lambda: testing.Model(
        lambda photo, weight: {"y": photo.sum((1, 2, 3)) * weight},
        {"photo": ("uint8", (-1, 2, 3, 3)), "weight": "float32"},
        {"y": "float32"},
    ),
    "scaled": lambda: testing.Model(
        lambda x, scale: {"y": np.multiply(x, scale)},
        {"scale": ("float32", ()), "x": "float32"},
        {"y": "float32"},
    ),
}


def make_fake_model(name):
    """A new `Model` like the SavedModel of that name, or None if it has no fake."""
    if match := re.fullmatch("echo_(.*)", name):
        return make_echo_model(*ECHOES[match[1]]) if match[1] in ECHOES else None
    return MODELS[name]() if name in MODELS else None


def call_fake_model(model, body, /, content_type=None, accept=None, attributes="", **options):
    """Like the `call_fake_model` fixture. `model` is a `Model`, or the name of a fake."""
    body, content_type = encode_body(body, content_type)
    handler = options.pop("handler", None) or ik.make_handler(**options)
    endpoint = testing.Endpoint(
        handler, make_fake_model(model) if isinstance(model, str) else model
    )
    response = endpoint.invoke(body, content_type, accept or "application/json", attributes)
    return Response(
        response.status,
        response.error.encode() if response.error else response.body,
        response.content_type,
    )
