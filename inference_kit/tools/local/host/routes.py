"""The container's URLs, and the single-model endpoint behind /invocations."""

import os
import random
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import grpc

from . import default_handlers
from .multi_model import ModelsResource
from .runtime_api import with_runtime_api
from .scripts import ScriptLoader, call_handler, make_context, set_error_response


def add_routes(app: Any, settings: Mapping[str, Any]) -> Callable[..., Any]:
    """Import the script, and return the WSGI application."""
    app.add_sink(lambda req, resp: set_error_response(resp, 404, "Not Found"))
    app.add_route("/ping", _Ping())
    if not settings["manager"]:
        app.add_route("/invocations", _Invocations(settings["code"], settings["is_before_2_20"]))
        return with_runtime_api(app, None)
    models = ModelsResource(
        settings["manager"], settings["models"], settings["code"], settings["is_before_2_20"]
    )
    app.add_route("/invocations", models, suffix="unnamed")
    app.add_route("/models", models, suffix="all")
    app.add_route("/models/{name}", models)
    app.add_route("/models/{name}/invoke", models, suffix="invoke")
    return with_runtime_api(app, models)


class _Ping:
    def on_get(self, req: Any, resp: Any) -> None:
        """Return 200. Like the container's health check, this does not call TF Serving."""


class _Invocations:
    def __init__(self, code: str, is_before_2_20: bool) -> None:
        self._is_before_2_20 = is_before_2_20
        self._rest_ports = os.environ["TFS_REST_PORTS"].split(",")
        self._channels = [
            (port, grpc.insecure_channel(f"localhost:{port}"))
            for port in os.environ["TFS_GRPC_PORTS"].split(",")
        ]
        self._respond: Callable[[Any, Any, Any], None] = default_handlers.forward_converted
        if os.path.exists(f"{code}/inference.py"):
            self._respond = partial(
                call_handler, ScriptLoader().load_handler(f"{code}/inference.py")
            )
        elif os.path.exists(f"{code}/lib") or os.path.exists(f"{code}/requirements.txt"):
            self._respond = default_handlers.forward_unconverted

    def on_post(self, req: Any, resp: Any) -> None:
        grpc_port, channel = random.choice(self._channels)
        rest_port = random.choice(self._rest_ports)
        try:
            context = make_context(req, rest_port, grpc_port, channel, None, self._is_before_2_20)
        except ValueError as error:
            set_error_response(resp, 400, str(error))
        else:
            self._respond(req, resp, context)
