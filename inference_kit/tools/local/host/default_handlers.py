"""The container's default handlers, for an archive without an inference.py."""

from typing import Any

import requests

from .conversion import JSON_TYPES, convert_to_rest_body
from .scripts import call_handler, post_to_tfs, set_error_response


def forward_converted(req: Any, resp: Any, context: Any) -> None:
    """With no code/ at all, nginx turns JSON lines and CSV into TF Serving's JSON."""
    media_type = _get_media_type(req)
    if (body := convert_to_rest_body(media_type, req.stream.read())) is None:
        return set_error_response(resp, 415, f"Unsupported Media Type: {media_type or 'Unknown'}")
    response = requests.post(context.rest_uri, data=body)
    accepted = {entry.strip() for entry in (req.get_header("Accept") or "").split(",")}
    one_line = not accepted.isdisjoint(JSON_TYPES[:2])
    resp.status = response.status_code
    resp.data = response.content.replace(b"\n", b"") if one_line else response.content
    return None


def forward_unconverted(req: Any, resp: Any, context: Any) -> None:
    """With packages but no script, and on a multi-model endpoint, the body is forwarded as is."""
    media_type = _get_media_type(req)
    if media_type not in (*JSON_TYPES, "text/csv", ""):
        return set_error_response(resp, 415, f"Unsupported Media Type: {media_type}")
    return call_handler(_forward_body, req, resp, context)


def _forward_body(data: Any, context: Any) -> tuple[bytes, str]:
    return post_to_tfs(data.read(), context).content, context.accept_header


def _get_media_type(req: Any) -> str:
    return str(req.content_type or "").partition(";")[0].strip().lower()
