"""Extends the container's falcon app: error bodies, a check of each response, worker setup."""

import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from inference_kit.container import functions, rest, session, warm_up, worker
from inference_kit.container.multi_model import modules
from inference_kit.errors import KitError
from inference_kit.runtime import settings
from inference_kit.runtime.scope import current_scope


def patch_app(make_handler: Callable[..., Any]) -> None:
    """No-op outside the container, which creates its app before it imports the script."""
    if settings.get_default_model_name() is None:
        return
    for service in filter(None, map(sys.modules.get, ("__main__", "python_service"))):
        app: Any = getattr(service, "app", None)
        if type(app).__module__.startswith("falcon."):
            app.add_error_handler(KitError, _write_error)
            app.add_middleware(_Middleware())
            if resource_class := getattr(service, "PythonServiceResource", None):
                _patch_make_handler(resource_class)
            if settings.is_multi_model():
                modules.isolate_archives(resource_class)
            warm_up.preload_records()
            worker.set_up_workers(partial(warm_up.warm_up_models, make_handler))
            return


def adapt_pair(input_handler: Any, output_handler: Any) -> tuple[Any, Any]:
    """Adapt the functions that the container joins over REST to who reads the response."""

    def post_columns(data: Any, context: Any) -> Any:
        if isinstance(inputs := input_handler(data, context), functions.Inputs):
            inputs.allows_row_format = False  # the column format allows outputs of any shape
        return inputs

    def restore_axes(response: Any, context: Any) -> Any:
        inputs = rest.get_posted_body(response)
        if isinstance(inputs, functions.Inputs) and inputs.rest_plan:
            rest.restore_response_axes(response, inputs.rest_plan, inputs.session.get_batch())
        return output_handler(response, context)

    if output_handler is functions.output_handler:
        return post_columns, output_handler
    return input_handler, restore_axes


def _patch_make_handler(resource_class: Any) -> None:
    """Wrap a private method of AWS's python_service.py. Checked against image 2.20."""
    make_handler = resource_class._make_handler

    def make_adapted_handler(resource: Any, handler: Any, *pair: Any) -> Any:
        return make_handler(resource, handler, *adapt_pair(*pair))

    resource_class._make_handler = make_adapted_handler


class _Middleware:
    def process_request(self, req: Any, resp: Any) -> None:
        current_scope.set(session.SUPERVISED)

    def process_response(self, req: Any, resp: Any, resource: Any, succeeded: bool) -> None:
        if current_scope.get() is not session.SUPERVISED:
            session.finish_request(int(str(resp.status)[:3]), len(resp.text or ""))


def _write_error(req: Any, resp: Any, error: KitError, params: Any) -> None:
    """falcon's default handler sends no body unless Accept admits JSON."""
    resp.status = error.http_status
    resp.content_type = "application/json"
    resp.text = json.dumps({"error": error.message})
