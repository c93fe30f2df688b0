"""The multi-model API. The manager runs the TF Serving processes; each worker imports scripts."""

import json
import logging
import os
import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import requests

from . import default_handlers
from .scripts import MODEL_NAME, ScriptLoader, call_handler, make_context, set_error_response

Responder = Callable[[Any, Any, Any], None]


class ModelsResource:
    def __init__(
        self, manager: str, models_directory: str, universal_code: str, is_before_2_20: bool
    ) -> None:
        self._manager, self._models_directory, self._is_before_2_20 = (
            manager,
            models_directory,
            is_before_2_20,
        )
        self._importer, self._path_length = ScriptLoader(), len(sys.path)
        self._universal = (
            self._import_script(universal_code) or default_handlers.forward_unconverted
        )
        self._scripts: dict[str, tuple[str, Responder]] = {}

    def call_manager(self, action: str, **arguments: Any) -> tuple[int, dict[str, Any]]:
        response = _create_session().post(f"{self._manager}/{action}", json=arguments)
        return response.status_code, response.json()

    def read_record(self, name: str) -> Any:
        """Return the manager's record of the model `name`, or None if it is not loaded."""
        if not MODEL_NAME.fullmatch(name):
            return None
        try:
            with open(f"{self._models_directory}/{name}/loaded.json", "rb") as file:
                return json.load(file)
        except FileNotFoundError:
            return None

    def on_post_unnamed(self, req: Any, resp: Any) -> None:
        set_error_response(resp, 400, "Invocation request does not contain model name.")

    def on_post_all(self, req: Any, resp: Any) -> None:
        try:
            request_body = json.loads(req.stream.read())
            name, url = request_body["model_name"], request_body["url"]
            is_valid = MODEL_NAME.fullmatch(name) and isinstance(url, str)
        except (ValueError, LookupError, TypeError):
            is_valid = False
        if not is_valid:
            return set_error_response(
                resp, 400, 'Send {"model_name": NAME, "url": DIRECTORY} with a valid name.'
            )
        resp.status, resp.media = self.call_manager("load", name=name, url=url)
        if resp.status == 200 and self._get_responder(name, self.read_record(name), resp) is None:
            self.call_manager("unload", name=name)
        return None

    def on_get_all(self, req: Any, resp: Any) -> None:
        records = {
            name: self.read_record(name) for name in sorted(os.listdir(self._models_directory))
        }
        resp.media = {
            name: _fetch_model_status(name, record) for name, record in records.items() if record
        }

    def on_get(self, req: Any, resp: Any, name: str) -> None:
        if record := self._require_record(name, resp):
            resp.media = {"model": _fetch_model_status(name, record)}

    def on_delete(self, req: Any, resp: Any, name: str) -> None:
        resp.status, resp.media = self.call_manager("unload", name=name)

    def on_post_invoke(self, req: Any, resp: Any, name: str) -> None:
        record = self._require_record(name, resp)
        if record and (responder := self._get_responder(name, record, resp)):
            rest_port, grpc_port = random.choice(record["ports"])
            try:
                context = make_context(req, rest_port, grpc_port, None, name, self._is_before_2_20)
            except ValueError as error:
                set_error_response(resp, 400, str(error))
            else:
                responder(req, resp, context)

    def _require_record(self, name: str, resp: Any) -> Any:
        if (record := self.read_record(name)) is None:
            set_error_response(resp, 404, f"Model {name} is not loaded yet.")
        return record

    def _get_responder(self, name: str, record: Any, resp: Any) -> Responder | None:
        """Return the responder of the model's script, which is imported once per model load."""
        if name not in self._scripts or self._scripts[name][0] != record["load"]:
            # The archive's lib is appended, and local builds of its wheels precede every archive's.
            sys.path[self._path_length : self._path_length] = record["path"][:-1]
            sys.path += record["path"][-1:]
            try:
                script = self._import_script(f"{self._models_directory}/{name}/model/code", name)
            except Exception as error:
                logging.exception("cannot import the script of model %s", name)
                set_error_response(resp, 500, f"Cannot import inference.py: {error}")
                return None
            self._scripts[name] = record["load"], script or self._universal
        return self._scripts[name][1]

    def _import_script(self, code: str, name: str = "") -> Responder | None:
        if not os.path.exists(path := f"{code}/inference.py"):
            return None
        handlers = self._importer.model_handlers
        handlers[name] = self._importer.load_handler(path)
        return partial(call_handler, lambda data, context: handlers[name](data, context))


def _fetch_model_status(name: str, record: Any) -> Any:
    return (
        _create_session().get(f"http://127.0.0.1:{record['ports'][0][0]}/v1/models/{name}").json()
    )


def _create_session() -> requests.Session:
    session = requests.Session()
    session.trust_env = False  # no proxy stands between us and loopback
    return session
