"""`handler` and `make_handler`: the entry point of a request."""

from collections.abc import Callable
from typing import Any, Unpack

from inference_kit.container import app, warm_up
from inference_kit.container.invocation import (
    close_scope,
    create_scope,
    get_server,
    parse_headers,
    read_body,
)
from inference_kit.errors import UsageError, format_value, get_http_status
from inference_kit.options import OptionKeywords, Options
from inference_kit.pipeline.hooks import Hook, Hooks
from inference_kit.pipeline.plan import get_route
from inference_kit.pipeline.response import Response
from inference_kit.pipeline.stages import handle_request
from inference_kit.runtime.scope import current_scope


def make_handler(
    preprocess: Hook | None = None,
    postprocess: Hook | None = None,
    **keywords: Unpack[OptionKeywords],
) -> Callable[[Any, Any], Response]:
    """Return a `handler(data, context)` that decodes, calls the model and encodes the response.

    `preprocess` receives the request's arrays by name and returns the model's inputs.
    `postprocess` receives the model's outputs by name and returns the response's values.
    """
    for name, hook in (("preprocess", preprocess), ("postprocess", postprocess)):
        if hook is not None and not callable(hook):
            raise UsageError(
                f"{name}={format_value(hook)} is invalid; expected a function or None."
            )
    options = Options.from_keywords(keywords)
    hooks = Hooks(preprocess, postprocess) if preprocess or postprocess else None
    warm_up.handler_options.append(keywords)

    def handler(data: Any, context: Any) -> Response:
        scope = create_scope(context, options)
        token = current_scope.set(scope)
        status, response_bytes = 500, 0
        try:
            response = handle_request(
                read_body(data, context, options, scope),
                get_route(parse_headers(context), options, get_server(context)),
                hooks,
                context.custom_attributes,
            )
            scope.record_stage("encode")
            status, response_bytes = 200, len(response[0])
            return response
        except Exception as error:
            status = get_http_status(error)
            raise
        finally:
            current_scope.reset(token)
            close_scope(scope, options, status, response_bytes)

    return handler


handler = make_handler()
warm_up.handler_options.clear()  # only the script's own handlers are warmed up
app.patch_app(make_handler)
