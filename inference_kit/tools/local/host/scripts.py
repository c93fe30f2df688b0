"""Imports an inference.py and calls it as the container does."""

import importlib.util
import json
import logging
import os
import re
from collections import namedtuple
from collections.abc import Callable
from typing import Any

import falcon
import requests

Handler = Callable[[Any, Any], tuple[Any, Any]]

Context = namedtuple(
    "Context",
    "model_name model_version method rest_uri grpc_port channel custom_attributes "
    "request_content_type accept_header content_length timeout",
)
ContextBefore220 = namedtuple("OlderContext", Context._fields[:-1])  # type: ignore[misc]

MODEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,254}")
_ATTRIBUTE = re.compile(r"(tfs-[a-z-]+)=([^,]+)")
_ATTRIBUTE_RULES = {
    "tfs-model-name": (MODEL_NAME, ""),
    "tfs-model-version": (re.compile(r"\d+"), ": must be a positive integer"),
    "tfs-method": (
        re.compile("predict|classify|regress"),
        ": must be one of predict|classify|regress",
    ),
}
_TIMEOUT = int(os.environ.get("SAGEMAKER_TFS_WAIT_TIME_SECONDS", 60))
_DEFAULT_MODEL = os.environ["TFS_DEFAULT_MODEL_NAME"]


class ScriptLoader:
    """Emulates the container's PythonServiceResource, with the attributes that the kit patches."""

    def __init__(self) -> None:
        self.model_handlers: dict[str, Handler] = {}

    def load_handler(self, script: str) -> Handler:
        functions = self._import_handlers(script)
        return self._make_handler(*functions)

    def _import_handlers(self, inference_script: str) -> tuple[Any, Any, Any]:
        spec = importlib.util.spec_from_file_location("inference", inference_script)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)  # the container keeps it out of sys.modules
        spec.loader.exec_module(module)
        if hasattr(module, "handler"):
            return module.handler, None, None
        if hasattr(module, "input_handler") and hasattr(module, "output_handler"):
            return None, module.input_handler, module.output_handler
        raise NotImplementedError(
            "inference.py must define handler, or both input_handler and output_handler."
        )

    def _make_handler(self, handler: Handler | None, decode: Any, encode: Any) -> Handler:
        return handler or (
            lambda data, context: encode(post_to_tfs(decode(data, context), context), context)
        )


def post_to_tfs(body: Any, context: Any) -> requests.Response:
    timeout = getattr(context, "timeout", None)
    response = requests.post(context.rest_uri, data=body, timeout=timeout)
    if timeout is not None and response.status_code != 200:  # images before 2.20 forward it
        raise falcon.HTTPError(
            response.status_code, description=response.content.decode(errors="replace")
        )
    return response


def make_context(
    req: Any, rest_port: Any, grpc_port: Any, channel: Any, model: str | None, is_before_2_20: bool
) -> Any:
    """Build the handler's context. Raise ValueError for an invalid tfs-* attribute."""
    header = req.get_header("X-Amzn-SageMaker-Custom-Attributes")
    attributes = dict(_ATTRIBUTE.findall(header)) if header else {}
    for name, value in attributes.items():
        if (
            name in _ATTRIBUTE_RULES
            and not is_before_2_20
            and not _ATTRIBUTE_RULES[name][0].fullmatch(value)
        ):
            raise ValueError(f"invalid {name}{_ATTRIBUTE_RULES[name][1]}")
    model = model or attributes.get("tfs-model-name")
    version, method = attributes.get("tfs-model-version"), attributes.get("tfs-method")
    path = (model or _DEFAULT_MODEL) + (f"/versions/{version}" if version else "")
    context = Context(
        model,
        version,
        method,
        f"http://localhost:{rest_port}/v1/models/{path}:{method or 'predict'}",
        grpc_port,
        channel,
        header,
        req.content_type or "application/json",
        req.get_header("Accept") or "application/json",
        req.content_length,
        _TIMEOUT,
    )
    return ContextBefore220._make(context[:-1]) if is_before_2_20 else context


def call_handler(handler: Handler, req: Any, resp: Any, context: Any) -> None:
    try:
        resp.text, resp.content_type = handler(req.stream, context)
    except Exception as error:
        if isinstance(error, falcon.HTTPError) and isinstance(context, Context):
            raise
        logging.exception("exception handling request: %s", error)
        set_error_response(resp, 500, str(error))


def set_error_response(resp: Any, status: int, message: str) -> None:
    resp.status = status
    resp.text = json.dumps({"error": message})
