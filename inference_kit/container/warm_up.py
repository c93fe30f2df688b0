"""Sends synthetic requests through the pipeline before a worker accepts connections.

TF Serving optimizes a graph during its first call, and Python imports codecs on first use. Warm-up
never runs the script's own code, and never calls a signature that has effects.
"""

import io
import pkgutil
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from importlib import import_module
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np

from inference_kit import codecs
from inference_kit.codecs import json, media, npy, npz
from inference_kit.errors import KitError, Unavailable
from inference_kit.pipeline import archive
from inference_kit.runtime import settings
from inference_kit.runtime.log_lines import log
from inference_kit.runtime.scope import RequestScope, current_scope
from inference_kit.tensors import synthetic
from inference_kit.tensors.ndarrays import Arrays
from inference_kit.tensors.signature import Signature, select_signature
from inference_kit.tfs.call import Call
from inference_kit.tfs.saved_model.records import read_independence_record
from inference_kit.tfs.server import get_server_for_port

_MAX_SECONDS = 10.0
_SLOW_CALL_SECONDS = 0.02
_MAX_INPUT_VALUES = 1 << 22
_MAX_TEXT_VALUES = 1 << 18
_BODY_OPTIONS = ("request_inputs", "columns", "keep")  # synthetic bodies match the model instead

handler_options: deque[Mapping[str, Any]] = deque(maxlen=16)  # the script's make_handler keywords


def warm_up_models(make_handler: Callable[..., Any]) -> None:
    """Warm up each model. Never raise, and take at most a third of gunicorn's timeout."""
    if settings.is_multi_model() or not settings.is_warm_up_enabled():
        return
    for module in pkgutil.walk_packages(codecs.__path__, f"{codecs.__name__}."):
        with suppress(ImportError):
            import_module(module.name)
    deadline = time.monotonic() + min(
        _MAX_SECONDS, settings.get_worker_timeout() / 3 or _MAX_SECONDS
    )
    default_name = settings.get_default_model_name()
    names = sorted(archive.list_model_names(), key=lambda name: name != default_name)
    for keywords in list(handler_options) or [{}]:
        options = {key: value for key, value in keywords.items() if key not in _BODY_OPTIONS}
        for name in [options["model"]] if options.get("model") else names:
            make_model_handler = partial(make_handler, **options | {"model": name, "log": "off"})
            for port in settings.get_grpc_ports():
                try:
                    copy_context().run(_warm_up_model, make_model_handler, port, deadline)
                except Exception as error:
                    log.info("Warm-up of model %r ended early: %r", name, error)


def preload_records() -> None:
    """Validate the independence records before the fork, so that no worker hashes the models."""
    for versions in archive.find_script_models().values():
        for version_directory in versions.values():
            read_independence_record(version_directory)


def generate_synthetic_requests(
    signature: Signature, row_count: int = 1, max_text_values: float = float("inf")
) -> dict[str, tuple[bytes, str]]:
    """Return a body and its content type for each common format that `signature` accepts."""
    inputs, requests = synthetic.generate_synthetic_inputs(signature, row_count), {}
    array = next(iter(inputs.values())) if len(inputs) == 1 else None
    with suppress(KitError):  # npy cannot represent every byte string
        requests["npz"] = npz.write_arrays(inputs), media.NPZ
        if array is not None:
            requests["npy"] = npy.write_array(array), media.NPY
    if sum(values.size for values in inputs.values()) <= max_text_values:
        with suppress(KitError):  # JSON cannot represent complex numbers
            requests["JSON"] = json.encode_json_request(inputs), media.JSON
        if array is not None and array.ndim in (1, 2) and array.dtype.kind in "fiu":
            np.savetxt(file := io.BytesIO(), array, "%g", ",")
            requests["CSV"] = file.getvalue(), media.CSV
    if array is not None and synthetic.is_image_tensor(signature.inputs[next(iter(inputs))]):
        from PIL import Image

        image = Image.effect_noise((320, 180), 40).resize((1280, 720)).convert("RGB")
        image.save(file := io.BytesIO(), "JPEG")
        requests["720p JPEG"] = file.getvalue(), "image/jpeg"
    return requests


def _warm_up_model(make_handler: "partial[Any]", port: int, deadline: float) -> None:
    options, server = make_handler.keywords, _WarmUpServer(port)
    current_scope.set(RequestScope(deadline - time.monotonic()))
    analyze = partial(archive.analyze_signatures, options["model"], False)
    model = server.fetch_model(options["model"], options.get("version"), analyze)
    current_scope.set(None)
    signature = select_signature(model.signatures, options.get("signature"))
    if sum(prod(synthetic.resolve_shape(s)) for s in signature.inputs.values()) > _MAX_INPUT_VALUES:
        return
    for body, content_type in generate_synthetic_requests(signature, 1, _MAX_TEXT_VALUES).values():
        if (timeout := deadline - time.monotonic()) <= 0:
            return
        context = SimpleNamespace(
            **dict.fromkeys(("model_name", "model_version", "method", "rest_uri")),
            custom_attributes=None,
            grpc_port=port,
            request_content_type=content_type,
            accept_header=media.JSON if content_type.startswith("image/") else content_type,
            content_length=len(body),
            server_override=server,
        )
        with suppress(KitError):  # TF Serving optimizes the graph even if it rejects the inputs
            make_handler(timeout=timeout)(io.BytesIO(body), context)


class _WarmUpServer:
    """A proxy that blocks signatures with effects, and reuses the outputs of a slow model."""

    def __init__(self, port: int) -> None:
        self._server = get_server_for_port(port)
        self._cached_outputs: Arrays | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._server, name)

    def predict(self, call: Call, inputs: Arrays) -> Arrays:
        if not call.signature.is_stateless:
            raise Unavailable("The signature has state, side effects or random operations.")
        if self._cached_outputs:
            return self._cached_outputs
        self._server.predict(call, inputs)  # the first call includes graph optimization
        start_time = time.monotonic()
        outputs = self._server.predict(call, inputs)
        if time.monotonic() - start_time > _SLOW_CALL_SECONDS:
            self._cached_outputs = outputs
        return outputs
