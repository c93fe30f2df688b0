"""A closed-loop load generator: keeps a fixed number of requests in flight.

One thread serves all connections. A thread per client would use more CPU than a small model.
"""

import re
import selectors
import socket
import struct
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle

from inference_kit.tools.bench.timing import Latencies, RawRequest

_CONTENT_LENGTH_PATTERN = re.compile(rb"\ncontent-length: *(\d+)")
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # avoids port exhaustion by TIME_WAIT sockets
_IDLE_TIMEOUT_SECONDS = 120


@dataclass
class LoadTestResult:
    client_count: int
    seconds: float = 0
    error_count: int = 0
    latencies: Latencies = field(default_factory=Latencies)  # of successful requests
    responses: dict[int, bytes] = field(default_factory=dict)  # the last one, by request index

    @property
    def requests_per_second(self) -> float:
        return len(self.latencies.ms) / self.seconds


def run_load_test(
    requests: Sequence[RawRequest], client_count: int, seconds: float, keep_alive: bool = False
) -> LoadTestResult:
    """Cycle through `requests` for `seconds`, and send each at least once.

    Without `keep_alive` each request has its own connection, as from the container's nginx.
    """
    messages = cycle(
        enumerate(request.format_headers(keep_alive) + request.body for request in requests)
    )
    load, start_time, sent_count = LoadTestResult(client_count), time.perf_counter(), 0
    with selectors.DefaultSelector() as selector:
        idle_clients = all_clients = [
            _Client(selector, requests[0].port) for _ in range(client_count)
        ]
        try:
            while True:
                for client in idle_clients:
                    if (
                        sent_count < max(client_count, len(requests))
                        or time.perf_counter() < start_time + seconds
                    ):
                        client.send(*next(messages))
                        sent_count += 1
                    else:
                        client.close()
                if not selector.get_map() or not (ready := selector.select(_IDLE_TIMEOUT_SECONDS)):
                    break
                idle_clients = [key.data for key, _ in ready if key.data.process_event(load)]
        finally:
            for client in all_clients:
                client.close()
    load.seconds, load.error_count = (
        time.perf_counter() - start_time,
        sent_count - len(load.latencies.ms),
    )
    return load


class _Client:
    """One connection, with one request in flight."""

    def __init__(self, selector: selectors.BaseSelector, port: int) -> None:
        self._selector, self._port = selector, port
        self._socket: socket.socket | None = None

    def send(self, request_index: int, request: bytes) -> None:
        self._request_index, self._start_time = request_index, time.perf_counter()
        self._unsent, self._received = memoryview(request), bytearray()
        if self._socket is None:
            self._socket = socket.socket()
            self._socket.setblocking(False)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            self._socket.connect_ex(("127.0.0.1", self._port))
            self._selector.register(self._socket, selectors.EVENT_READ, self)
        self._write_unsent(self._socket)

    def process_event(self, load: LoadTestResult) -> bool:
        """Do non-blocking I/O. Return True once the request has succeeded or failed."""
        assert self._socket is not None
        try:
            if self._unsent:
                self._socket.send(b"")  # raises if the connection is closed
                self._write_unsent(self._socket)
                return False
            self._received += (chunk := self._socket.recv(1 << 18))
        except BlockingIOError:
            return False
        except OSError:
            self.close()
            return True
        header_end = self._received.find(b"\r\n\r\n")
        headers = self._received[: max(header_end, 0)].lower()
        length_match = _CONTENT_LENGTH_PATTERN.search(headers)
        is_complete = (
            len(self._received) >= header_end + 4 + int(length_match[1])
            if length_match
            else not chunk
        )
        if chunk and not is_complete:
            return False
        if is_complete and headers[9:12] == b"200":
            load.latencies.ms.append((time.perf_counter() - self._start_time) * 1000)
            load.responses[self._request_index] = bytes(self._received[header_end + 4 :])
        if not chunk or b"\nconnection: keep-alive" not in headers:
            self.close()
        return True

    def close(self) -> None:
        if self._socket is not None:
            self._selector.unregister(self._socket)
            self._socket.close()
            self._socket = None

    def _write_unsent(self, connection: socket.socket) -> None:
        with suppress(OSError):  # `process_event` detects a broken connection
            self._unsent = self._unsent[connection.send(self._unsent) :]
        events = selectors.EVENT_WRITE if self._unsent else selectors.EVENT_READ
        self._selector.modify(connection, events, self)
