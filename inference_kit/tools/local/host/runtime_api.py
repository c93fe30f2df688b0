"""SageMaker's InvokeEndpoint, which is what boto3 and the SDK call, in front of the container."""

import hashlib
import json
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from .multi_model import ModelsResource

_MESSAGE_LIMIT = 2048
# AWS states both 6 MB and 25 MB, so the larger limit is enforced.
_PAYLOAD_LIMIT = 25 << 20

Response = tuple[str, list[tuple[str, str]], bytes]


def with_runtime_api(app: Callable[..., Any], models: ModelsResource | None) -> Callable[..., Any]:
    def application(environ: dict[str, Any], start_response: Callable[..., Any]) -> Any:
        path = environ["PATH_INFO"]
        if not (path.startswith("/endpoints/") and path.endswith("/invocations")):
            return app(environ, start_response)
        status, headers, body = _invoke_endpoint(app, models, environ)
        while environ["wsgi.input"].read(1 << 20):  # drain it, or the client sees a reset
            pass
        start_response(status, headers)
        return [body]

    return application


def _invoke_endpoint(
    app: Callable[..., Any], models: ModelsResource | None, environ: dict[str, Any]
) -> Response:
    target = environ.get("HTTP_X_AMZN_SAGEMAKER_TARGET_MODEL")
    if int(environ.get("CONTENT_LENGTH") or 0) > _PAYLOAD_LIMIT:
        return _make_validation_error(
            f"The request body is above SageMaker's {_PAYLOAD_LIMIT:,} bytes."
        )
    path = "/invocations"
    if models is None and target:
        return _make_validation_error(
            "This is not a multi-model endpoint and takes no TargetModel. "
            "Start one with `inference-kit serve DIRECTORY --multi-model`."
        )
    if models is not None:
        if not target:
            return _make_validation_error(
                "A request to a multi-model endpoint needs a TargetModel."
            )
        name = hashlib.sha256(target.encode()).hexdigest()[:32]  # opaque, as on SageMaker
        if models.read_record(name) is None:
            code, result = models.call_manager("fetch", name=name, target=target)
            if code == 404:
                return _make_validation_error(result["error"])
            if code not in (200, 409):
                return _make_model_error(code, json.dumps(result))
        path = f"/models/{name}/invoke"

    response_start: list[Any] = []
    body = b"".join(
        app({**environ, "PATH_INFO": path}, lambda *arguments: response_start.extend(arguments))
    )
    status, headers = response_start[:2]
    if (code := int(status[:3])) >= 400:
        return _make_model_error(code, body.decode(errors="replace"))
    return status, [*headers, ("x-Amzn-Invoked-Production-Variant", "AllTraffic")], body


def _make_validation_error(message: str) -> Response:
    return _make_error(400, "ValidationError", {"Message": message})


def _make_model_error(code: int, text: str) -> Response:
    side = "client" if code < 500 else "server"
    message = f'Received {side} error ({code}) from primary with message "{text}".'
    fields = {
        "Message": message[:_MESSAGE_LIMIT],
        "OriginalStatusCode": code,
        "OriginalMessage": text[:_MESSAGE_LIMIT],
    }
    return _make_error(424, "ModelError", fields)


def _make_error(code: int, error_type: str, fields: dict[str, Any]) -> Response:
    body = json.dumps(fields).encode()
    headers = [
        ("Content-Type", "application/json"),
        ("Content-Length", str(len(body))),
        ("x-amzn-ErrorType", error_type),
    ]
    return f"{code} {HTTPStatus(code).phrase}", headers, body
