"""Allocation of large buffers, and glibc's malloc parameters."""

import ctypes
import io
import platform
import threading
from collections.abc import Callable

MMAP_THRESHOLD = 32 << 20  # glibc's maximum
TRIM_THRESHOLD = 256 << 20  # a few requests of that size
_TRIM_DELAY_SECONDS = 0.5
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def create_filled_bytes(byte_count: int, fill: Callable[[memoryview], None]) -> bytes:
    """Return `bytes` that `fill` wrote in place. BytesIO releases its buffer without a copy."""
    stream = io.BytesIO(bytes(byte_count))
    with stream.getbuffer() as view:
        fill(view)
    return stream.getvalue()


def retain_freed_buffers() -> None:
    """Make glibc reuse freed buffers for the next request: page faults cost more than copies."""
    _set_malloc_parameter(_M_MMAP_THRESHOLD, MMAP_THRESHOLD, "MALLOC_TRIM_THRESHOLD_")
    _set_malloc_parameter(_M_TRIM_THRESHOLD, TRIM_THRESHOLD, "MALLOC_TRIM_THRESHOLD_")


def limit_malloc_arenas() -> None:
    """Limit glibc to one arena. Otherwise each gRPC thread retains a response's worth of memory.

    It takes full effect only before those threads start, and does not affect TF Serving.
    """
    _set_malloc_parameter(_M_ARENA_MAX, 1, "MALLOC_ARENA_MAX")


def schedule_heap_trim() -> None:
    """Return free heap pages to the system after a large request's objects have been freed."""
    if platform.libc_ver()[0] == "glibc":
        timer = threading.Timer(_TRIM_DELAY_SECONDS, ctypes.CDLL(None).malloc_trim, [0])
        timer.daemon = True
        timer.start()


def _set_malloc_parameter(parameter: int, value: int, overriding_variable: str) -> None:
    """Call mallopt, unless glibc was configured through `overriding_variable`."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        if not libc.getenv(overriding_variable.encode()):
            libc.mallopt(parameter, value)
