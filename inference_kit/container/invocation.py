"""One invocation in the container: reads its `data` and `context`, and opens and closes its scope.

`read_body` uses gunicorn's private reader attributes.
"""

import re
from functools import lru_cache
from typing import Any

from inference_kit.errors import BadRequest, format_value
from inference_kit.options import Options
from inference_kit.pipeline import costs
from inference_kit.pipeline.plan import Headers
from inference_kit.runtime import budget, memory, request_log, settings
from inference_kit.runtime.reservations import MemoryReservation
from inference_kit.runtime.scope import RequestScope
from inference_kit.tfs.server import Server, get_server_for_port

_ATTRIBUTE = re.compile(r"tfs-([a-z-]+)=([^,]+)")
_REST_MODEL = re.compile(r"/v1/models/(.*?)(?:/versions/\d+)?:\w+$")
_MAX_BUFFERED_BYTES = 1024  # a longer body is received directly from the socket
_BODY = "The request's body"


def create_scope(context: Any, options: Options) -> RequestScope:
    is_large = (context.content_length or 0) > costs.MAX_REAL_TIME_BYTES
    timeout, memory_limit = costs.get_limits(options, is_large)
    scope = RequestScope(timeout)
    scope.reservation = MemoryReservation(
        memory_limit, scope.start_time + timeout, options.max_queue_bytes
    )
    return scope


def close_scope(scope: RequestScope, options: Options, status: int, response_bytes: int) -> None:
    """Write the request's log line and release its memory."""
    request_log.write_record(scope, options.log, status, response_bytes)
    if scope.reservation:
        scope.reservation.close()


def get_server(context: Any) -> Server:
    """`testing.Endpoint` and the warm-up supply their own server in the context."""
    return getattr(context, "server_override", None) or get_server_for_port(int(context.grpc_port))


def parse_headers(context: Any) -> Headers:
    return _parse_headers(
        context.request_content_type,
        context.accept_header,
        context.rest_uri,
        context.model_name,
        context.model_version,
        context.method,
        context.custom_attributes,
    )


@lru_cache(maxsize=256)
def _parse_headers(
    content_type: str | None,
    accept: str | None,
    rest_uri: str | None,
    model: str | None,
    version: str | None,
    method: str | None,
    custom_attributes: str | None,
) -> Headers:
    attributes = {name: text.strip() for name, text in _ATTRIBUTE.findall(custom_attributes or "")}
    # Images before 2.20 validate neither the version nor the method.
    if version is not None and not re.fullmatch(r"[0-9]{1,18}", str(version)):
        raise BadRequest(f"tfs-model-version={format_value(version)} is not a version number.")
    if method not in (None, "predict", "classify", "regress"):
        raise BadRequest(
            f"tfs-method={format_value(method)} is none of predict, classify and regress."
        )
    error_lines = attributes.get("error-lines", "").lower()
    if error_lines not in ("", "true", "false"):
        raise BadRequest(f"tfs-error-lines={format_value(error_lines)} is neither true nor false.")
    match = _REST_MODEL.search(rest_uri or "")
    return Headers(
        content_type=content_type or "application/json",
        accept=accept or "application/json",
        rest_model=match[1] if match else settings.get_default_model_name() or "model",
        model=model or None,
        version=None if version is None else int(version),
        method=method or "predict",
        signature=attributes.get("signature"),
        outputs=tuple(attributes["outputs"].split("+")) if "outputs" in attributes else None,
        error_lines=error_lines == "true" if error_lines else None,
    )


def read_body(data: Any, context: Any, options: Options, scope: RequestScope) -> bytes:
    if (content_length := context.content_length) is not None:
        options.check_bytes(content_length, _BODY)
        budget.reserve_memory(content_length, _BODY)
    # gunicorn's Body.read() copies 1 KiB at a time. Its reader is usable while nothing is buffered.
    reader = data
    if type(data).__module__ == "gunicorn.http.body":
        scope.client_socket = getattr(getattr(data.reader, "unreader", None), "sock", None)
        reader = data if data.buf.tell() else data.reader
    if scope.client_socket is not None and getattr(reader, "length", 0) > _MAX_BUFFERED_BYTES:
        body = _receive_body(reader, scope.client_socket)
    elif content_length is None:
        body = reader.read(options.max_bytes + 1)
        options.check_bytes(len(body), _BODY)
        budget.reserve_memory(len(body), _BODY)
    elif len(body := reader.read(content_length)) < content_length and reader is not data:
        raise _make_incomplete_body_error(len(body), content_length)
    scope.request_bytes = len(body)
    scope.record_stage("read")
    return body


def _receive_body(reader: Any, client_socket: Any) -> bytes:
    """Receive the body directly into its final buffer."""

    def fill_buffer(buffer: memoryview) -> None:
        buffered = reader.unreader.read()  # received together with the headers
        offset = min(len(buffered), len(buffer))
        buffer[:offset] = buffered[:offset]
        reader.unreader.unread(buffered[offset:])
        reader.length -= offset
        while offset < len(buffer) and (byte_count := client_socket.recv_into(buffer[offset:])):
            offset += byte_count
            reader.length -= byte_count

    body = memory.create_filled_bytes(reader.length, fill_buffer)
    if reader.length:
        raise _make_incomplete_body_error(len(body) - reader.length, len(body))
    return body


def _make_incomplete_body_error(received_bytes: int, content_length: int) -> BadRequest:
    return BadRequest(
        f"Incomplete request body: received {received_bytes:,} bytes, Content-Length is "
        f"{content_length:,}. Send the request again."
    )
