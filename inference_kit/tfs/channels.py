"""A pool of gRPC channels to one TF Serving process, and the mapping of status codes to errors."""

import random
import time
from typing import Any, cast

import grpc

from inference_kit.errors import BadRequest, InternalError, KitError, NotFound
from inference_kit.runtime import shutdown, threads
from inference_kit.runtime.scope import RequestScope

PREDICT, METADATA = "Predict", "GetModelMetadata"

_CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # A new channel connects immediately, without the backoff of a previous connection.
    ("grpc.use_local_subchannel_pool", 1),
    # A lost connection must be reported: another model may be listening on the port by now.
    ("grpc.enable_retries", 0),
    ("grpc.client_idle_timeout_ms", 2**31 - 1),
    ("grpc.enable_channelz", 0),
    # Status details contain the graph's complete error message.
    ("grpc.max_metadata_size", 1 << 20),
]
_READY = grpc.ChannelConnectivity.READY.value[0]
_INLINE_TIMEOUT_SECONDS = 0.05
_MAX_TIMEOUT_SECONDS = 1e8  # gRPC treats an infinite timeout as expired
_Code = grpc.StatusCode


class ConnectionLost(Exception):
    """TF Serving may have been replaced, so its signatures must be fetched again."""


class OutOfMemory(InternalError):
    pass


class _Channel:
    def __init__(self, port: int) -> None:
        self.grpc = grpc.insecure_channel(f"ipv4:127.0.0.1:{port}", _CHANNEL_OPTIONS)
        self.methods = {
            name: self.grpc.unary_unary(f"/tensorflow.serving.PredictionService/{name}")
            for name in (PREDICT, METADATA)
        }

    def is_connected(self) -> bool:
        # The public API, subscribe(), polls in a thread that gevent would turn into a greenlet.
        return bool(self.grpc._channel.check_connectivity_state(False) == _READY)


class ChannelPool:
    """One channel per call in flight: gevent patches a channel's lock, which deadlocks threads.

    One broken channel closes the pool, since another model may be listening on the port by now.
    """

    def __init__(self, port: int) -> None:
        self.port = port
        self.is_closed = False
        self._idle_channels: list[_Channel] = []

    def is_alive(self) -> bool:
        try:
            if not self.is_closed and not self._idle_channels[-1].is_connected():
                self.close()
        except (IndexError, ValueError):  # all channels are in use, or another thread closed it
            pass
        return not self.is_closed

    def call(self, method: str, request: bytes, scope: RequestScope, inline: bool = False) -> bytes:
        """Send `request`, and retry for as long as TF Serving is too busy to start the call.

        `inline` blocks the event loop instead of using a thread. It is only for fast calls without
        effects: a slow one is cancelled and repeated on a thread.
        """
        if self.is_closed:
            raise ConnectionLost
        channel = self._acquire_channel() or _Channel(self.port)
        send, backoff_seconds = channel.methods[method], 0.001
        try:
            while True:
                timeout = min(scope.get_remaining_seconds(), _MAX_TIMEOUT_SECONDS)
                try:
                    if inline:
                        return cast(bytes, send(request, min(timeout, _INLINE_TIMEOUT_SECONDS)))
                    return cast(bytes, threads.run_blocking(send, request, timeout))
                except grpc.RpcError as error:
                    was_cancelled = error.code() in (_Code.DEADLINE_EXCEEDED, _Code.CANCELLED)
                    if not (_is_server_busy(error) or (inline and was_cancelled)):
                        raise self._translate_error(error, scope) from None
                inline = False
                shutdown.raise_if_shutting_down()
                delay = backoff_seconds * random.uniform(0.5, 1.5)
                time.sleep(min(delay, scope.get_remaining_seconds("tfs")))
                scope.get_remaining_seconds("tfs")
                backoff_seconds = min(2 * backoff_seconds, 0.05)
        finally:
            self._idle_channels.append(channel)
            if self.is_closed:
                self.close()

    def close(self) -> None:
        self.is_closed = True
        while channel := self._acquire_channel():
            channel.grpc.close()

    def _acquire_channel(self) -> _Channel | None:
        try:
            return self._idle_channels.pop()
        except IndexError:
            return None

    def _translate_error(self, error: Any, scope: RequestScope) -> KitError | ConnectionLost:
        code, details = error.code(), error.details() or ""
        is_from_graph = "{{node " in details or "{{function_node " in details
        if code in (_Code.UNAVAILABLE, _Code.CANCELLED) and not is_from_graph:
            self.is_closed = True
            return ConnectionLost(details)
        if code is _Code.DEADLINE_EXCEEDED:
            return scope.make_timeout_error("tfs")
        if code in (_Code.INVALID_ARGUMENT, _Code.OUT_OF_RANGE):
            return BadRequest(f"The model rejected the request: {details}")
        if code is _Code.NOT_FOUND and details.startswith("Servable not found"):
            return NotFound(details)
        if code is _Code.RESOURCE_EXHAUSTED:
            return OutOfMemory(
                f"The model ran out of memory: {details} Send fewer rows per request, or use a "
                "larger instance."
            )
        return InternalError(f"The model failed ({code.name}): {details}")


def _is_server_busy(error: Any) -> bool:
    """TF Serving does not queue gRPC calls, and rejects them with the codes of other errors."""
    details = error.details() or ""
    if error.code() is _Code.RESOURCE_EXHAUSTED:
        return "Server Threadpool Exhausted" in details
    return error.code() is _Code.UNAVAILABLE and "batch scheduling queue" in details
