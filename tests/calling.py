"""Calls a handler in this process, with the `data` and `context` that the container would give."""

import io
import json
import re
from contextvars import copy_context
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from PIL import Image

import inference_kit as ik
from inference_kit import testing
from inference_kit.options import load_options


@dataclass
class Response:
    status: int
    body: bytes
    content_type: str = "application/json"

    @property
    def json(self):
        assert self.status == 200, self.body
        return json.loads(self.body)

    @property
    def predictions(self):
        return self.json["predictions"]

    @property
    def arrays(self):
        assert self.status == 200, self.body
        return np.load(io.BytesIO(self.body))

    @property
    def lines(self):
        assert self.status == 200, self.body
        return self.body.decode().split("\n")

    def has_error(self, *mentions, status=400):
        text = self.body.decode()
        assert self.status == status, text
        assert [word for word in mentions if word not in text] == [], text
        return True


def make_context(tfs, model, content_type="application/json", accept=None, attributes=""):
    tfs_attributes = dict(re.findall(r"tfs-([a-z-]+)=([^,]+)", attributes))
    version, method = tfs_attributes.get("model-version"), tfs_attributes.get("method")
    path = (model or "echo_float32") + (f"/versions/{version}" if version else "")
    return SimpleNamespace(
        model_name=model,
        model_version=version,
        method=method,
        rest_uri=f"http://127.0.0.1:{tfs.rest_port}/v1/models/{path}:{method or 'predict'}",
        grpc_port=str(tfs.grpc_port),
        custom_attributes=attributes or None,
        request_content_type=content_type,
        accept_header=accept or "application/json",
        content_length=None,
    )


def encode_body(body, content_type):
    """`body` is bytes, text, an array (sent as npy) or a JSON value."""
    if isinstance(body, np.ndarray):
        return encode_npy(body), content_type or "application/x-npy"
    if not isinstance(body, bytes):
        body = (body if isinstance(body, str) else json.dumps(body)).encode()
    return body, content_type


def call_handler(tfs, model, body, /, content_type=None, accept=None, attributes="", **options):
    body, content_type = encode_body(body, content_type)
    handler = options.pop("handler", None) or ik.make_handler(**options)
    context = make_context(tfs, model, content_type or "application/json", accept, attributes)
    load_options.cache_clear()
    response = copy_context().run(testing._call_handler, handler, io.BytesIO(body), context)
    return Response(
        response.status,
        response.error.encode() if response.error else response.body,
        response.content_type,
    )


def encode_npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def encode_npz(*positional, save=np.savez, **arrays):
    stream = io.BytesIO()
    save(stream, *positional, **arrays)
    return stream.getvalue()


def encode_image(pixels, format="PNG", **settings):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    stream = io.BytesIO()
    image.save(stream, format, **settings)
    return stream.getvalue()
