"""An endpoint's response, and the exceptions for error responses."""

import json
from typing import Any, NamedTuple

from inference_kit import errors

_ERROR_CLASS_BY_STATUS = {
    error_class.http_status: error_class
    for error_class in (
        errors.NotFound,
        errors.NotAcceptable,
        errors.TooLarge,
        errors.UnsupportedMediaType,
        errors.Unavailable,
        errors.DeadlineExceeded,
    )
}


class Response(NamedTuple):
    body: bytes
    content_type: str


def parse_error_response(status: int, body: str | bytes) -> errors.KitError:
    """Return the container's error, from its response body or from SageMaker's ModelError."""
    text = body if isinstance(body, str) else body.decode(errors="backslashreplace")
    try:
        fields: Any = json.loads(text)
    except ValueError:
        fields = None
    if isinstance(fields, dict):
        if "OriginalStatusCode" in fields:
            return unwrap_model_error(fields)
        keys = ("error", "description", "title", "Message", "message")
        text = str(next((fields[key] for key in keys if fields.get(key)), text))
    default_class = errors.BadRequest if 400 <= status < 500 else errors.InternalError
    error_class = _ERROR_CLASS_BY_STATUS.get(status, default_class)
    return error_class(text.strip() or f"The endpoint returned status {status} with no message.")


def unwrap_model_error(fields: dict[str, Any]) -> errors.KitError:
    """Return the container's error from the fields of SageMaker's ModelError."""
    text = fields.get("OriginalMessage") or fields.get("Message") or ""
    return parse_error_response(int(fields.get("OriginalStatusCode") or 500), text)
