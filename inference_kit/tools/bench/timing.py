"""Sends requests over loopback, and measures their latency."""

import socket
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import ceil

from inference_kit.errors import InternalError


@dataclass(frozen=True)
class RawRequest:
    """A request that is sent over a raw socket, to minimize the client's overhead."""

    port: int
    body: bytes
    content_type: str
    accept: str = "application/json"
    attributes: str = ""
    path: str = "/invocations"

    def format_headers(self, keep_alive: bool = False) -> bytes:
        """Use HTTP/1.0, which rules out a chunked response."""
        return (
            f"POST {self.path} HTTP/1.0\r\nHost: 127.0.0.1\r\nContent-Length: {len(self.body)}\r\n"
            f"Content-Type: {self.content_type}\r\nAccept: {self.accept}\r\n"
            f"Connection: {'keep-alive' if keep_alive else 'close'}\r\n"
            f"X-Amzn-SageMaker-Custom-Attributes: {self.attributes}\r\n\r\n"
        ).encode()

    def send(self) -> bytes:
        headers = self.format_headers()
        with socket.socket() as connection:
            connection.settimeout(600)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.connect(("127.0.0.1", self.port))
            for chunk in (headers, self.body) if len(self.body) > 65536 else (headers + self.body,):
                connection.sendall(chunk)
            with connection.makefile("rb") as stream:
                status, length = stream.readline(), -1
                while (line := stream.readline()).strip():
                    if line.lower().startswith(b"content-length:"):
                        length = int(line[15:])
                response = stream.read(length)
        if status[9:12] != b"200":
            raise InternalError(f"{status.decode().strip()}: {response.decode(errors='replace')}")
        return response


@dataclass
class Latencies:
    ms: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.ms)

    @property
    def p99(self) -> float:
        return sorted(self.ms)[ceil(0.99 * len(self.ms)) - 1]


def measure_milliseconds(send: Callable[[], object]) -> float:
    """Return the duration of one call, in milliseconds."""
    start_time = time.perf_counter()
    send()
    return (time.perf_counter() - start_time) * 1000


def measure_interleaved[K](
    senders: Mapping[K, Callable[[], object]],
    seconds: float,
    round_count: int = 5,
    max_count: int = 500,
) -> dict[K, Latencies]:
    """Time each sender for `seconds` in total, round-robin so that noise affects all equally.

    The first request of each round is discarded, unless it is the only one.
    """
    times = {name: Latencies() for name in senders}
    for _ in range(round_count):
        for name, send in senders.items():
            durations: list[float] = []
            deadline = time.perf_counter() + seconds / round_count
            while not durations or (
                time.perf_counter() < deadline and len(durations) <= max_count // round_count
            ):
                durations.append(measure_milliseconds(send))
            times[name].ms += durations[1:] or durations
    return times
