"""Shares memory among the requests in flight.

Requests reserve from a shared pool incrementally, so they could deadlock. To prevent that, one
request at a time may overflow the pool and grow to its own limit.
"""

import os
import tempfile
from contextlib import suppress
from functools import cache
from math import ceil, inf
from pathlib import Path
from time import monotonic
from typing import BinaryIO
from weakref import WeakSet

from inference_kit.errors import TooLarge, Unavailable
from inference_kit.runtime import memory, settings, shutdown, threads
from inference_kit.runtime.scope import get_scope

MIB = 1 << 20
UNPOOLED_BYTES = MIB  # a request below this size never waits
_SMALL_REQUEST_BYTES = 32 * MIB  # a quarter of the pool is set aside for requests below this size
_LARGE_REQUEST_BYTES = 64 * MIB
_YIELD_BYTES = 128 * MIB
_POLL_SECONDS = 0.01
_CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class MemoryReservation:
    """One request's memory reservation. It is released when it is closed or garbage collected."""

    _is_pooled = False  # in `_pooled` or `_overflowing`
    _lock_file: BinaryIO | None = None
    is_large = False  # whether the request's stages should run on a pool thread
    reserved_bytes = 0

    def __init__(self, limit: int, deadline: float, max_queue_bytes: float = inf) -> None:
        """A wait ends with a 503 at `deadline`, or if waiting requests hold `max_queue_bytes`."""
        self.limit, self.deadline, self.max_queue_bytes = limit, deadline, max_queue_bytes

    def check(self, byte_count: int, description: str) -> None:
        if (total := self.reserved_bytes + byte_count) > self.limit:
            raise TooLarge(
                f"{description} would bring this request to {ceil(total / MIB):,} MiB of memory; "
                f"the limit is {self.limit / MIB:,.0f} MiB. Send less at a time, or raise "
                "max_memory in inference.py."
            )

    def reserve(self, byte_count: int, description: str) -> None:
        self.check(byte_count, description)
        if byte_count > _YIELD_BYTES:
            threads.sleep(_POLL_SECONDS)  # filling it may hold the GIL, so run the event loop first
        if self._try_reserve(byte_count):
            return
        start_time = monotonic()
        try:
            self._wait_for_memory(byte_count, description)
        finally:
            get_scope().record_wait(monotonic() - start_time)
            with _lock:
                _waiting.discard(self)

    def release(self, byte_count: int) -> None:
        if not self._is_pooled:
            self.reserved_bytes = (
                self.reserved_bytes - byte_count if self.reserved_bytes > byte_count else 0
            )
            return
        with _lock:
            self.reserved_bytes = max(self.reserved_bytes - byte_count, 0)

    def close(self) -> None:
        self.reserved_bytes = 0
        if self._is_pooled:
            if self in _overflowing:  # otherwise each worker would retain its peak heap
                memory.schedule_heap_trim()
            with _lock:
                _pooled.discard(self)
                _overflowing.discard(self)
                if self._lock_file:
                    self._lock_file.close()

    def _wait_for_memory(self, byte_count: int, description: str) -> None:
        with _lock:
            queued_bytes = sum(other.reserved_bytes for other in _waiting)
            _waiting.add(self)
        if queued_bytes and queued_bytes + self.reserved_bytes > self.max_queue_bytes:
            raise Unavailable(
                f"The endpoint is overloaded: {queued_bytes:,} bytes of requests are waiting for "
                "memory. Retry later, add instances, or raise max_queue_bytes in inference.py."
            )
        while not self._try_reserve(byte_count):
            if monotonic() >= self.deadline:
                raise Unavailable(
                    f"{description} would bring this request to "
                    f"{ceil((self.reserved_bytes + byte_count) / MIB):,} MiB, and other requests "
                    "held the memory until its timeout. Retry, or send fewer large requests at a "
                    "time."
                )
            shutdown.raise_if_shutting_down()
            threads.sleep(_POLL_SECONDS)

    def _try_reserve(self, byte_count: int) -> bool:
        with _lock:
            total = self.reserved_bytes + byte_count
            if total > UNPOOLED_BYTES and self not in _overflowing:
                self._is_pooled = True
                capacity = get_pool_size() * (4 if total <= _SMALL_REQUEST_BYTES else 3) // 4
                if (
                    total + sum(other.reserved_bytes for other in _pooled if other is not self)
                    <= capacity
                ):
                    _pooled.add(self)
                elif not _overflowing and self._acquire_overflow_lock():
                    _pooled.discard(self)
                    _overflowing.add(self)
                else:
                    return False
            self.reserved_bytes = total
            self.is_large |= total > _LARGE_REQUEST_BYTES
            return True

    def _acquire_overflow_lock(self) -> bool:
        """Take a file lock that all workers share. The kernel releases it if a worker dies."""
        if settings.get_worker_count() == 1:
            return True
        import fcntl  # unavailable on Windows, where the client runs too

        path = Path(tempfile.gettempdir(), f"inference-kit-{os.getppid()}.lock")
        self._lock_file = path.open("ab")
        try:
            fcntl.lockf(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            self._lock_file.close()
            return False
        return True


_lock = threads.create_native_lock()
_pooled: WeakSet[MemoryReservation] = WeakSet()
_waiting: WeakSet[MemoryReservation] = WeakSet()
_overflowing: WeakSet[MemoryReservation] = WeakSet()  # at most one


def get_request_limit(is_job: bool) -> int:
    """Return the default `max_memory`, which is higher for async endpoints and batch jobs."""
    machine_limit = get_machine_memory() * 3 // 4
    return machine_limit if is_job else min(machine_limit, 1792 * MIB)


@cache
def get_pool_size() -> int:
    """Return this worker's share of the pool. It is capped at what the cores can process."""
    return (
        min(get_machine_memory() // 8, threads.CORE_COUNT * 512 * MIB)
        // settings.get_worker_count()
    )


@cache
def get_machine_memory() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CGROUP_LIMIT_PATHS:
        with suppress(OSError, ValueError):  # the file is missing, or contains "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)
