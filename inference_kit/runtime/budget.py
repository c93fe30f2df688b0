"""Accounts for what the current request is about to allocate. No-ops outside a request."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from inference_kit.runtime import threads
from inference_kit.runtime.reservations import UNPOOLED_BYTES
from inference_kit.runtime.scope import check_deadline, current_scope

INPUT_COPIES = 5  # the PredictRequest, gRPC's buffer at each end, and two in TF Serving
LARGE_BODY_BYTES = 1 << 20  # processing this much would block other requests


def reserve_memory(byte_count: int, description: str) -> None:
    """Reserve `byte_count` bytes until the request ends. Call it before allocating them.

    Raise a 413 if they exceed the request's limit, and wait if the pool is full.
    `description` is the subject of the error message, such as "The npz, unpacked,".
    """
    if (scope := current_scope.get()) is None or (reservation := scope.reservation) is None:
        return
    if (
        total := reservation.reserved_bytes + byte_count
    ) <= UNPOOLED_BYTES and total <= reservation.limit:
        reservation.reserved_bytes = (
            total  # no lock: a race between its threads loses less than 1 MiB
        )
    else:
        reservation.reserve(byte_count, description)


def check_memory_limit(byte_count: int, description: str) -> None:
    """Raise the 413 early, if `byte_count` more bytes are certain to be reserved later."""
    if (scope := current_scope.get()) and scope.reservation:
        scope.reservation.check(byte_count, description)


def release_memory(byte_count: int) -> None:
    if (scope := current_scope.get()) and scope.reservation:
        scope.reservation.release(byte_count)


def get_reserved_bytes() -> int:
    return (
        scope.reservation.reserved_bytes
        if (scope := current_scope.get()) and scope.reservation
        else 0
    )


@contextmanager
def borrow_memory(byte_count: int, description: str) -> Iterator[None]:
    """Reserve `byte_count` bytes for the duration of the `with` statement."""
    reserve_memory(byte_count, description)
    try:
        yield
    finally:
        release_memory(byte_count)


@contextmanager
def release_on_exit() -> Iterator[None]:
    """Release everything that the body of the `with` statement reserves."""
    initial_bytes = get_reserved_bytes()
    try:
        yield
    finally:
        release_memory(get_reserved_bytes() - initial_bytes)


def join_chunks(chunks: Iterable[bytes | memoryview], description: str) -> bytes:
    """Like `b"".join`, but reserve memory and check the deadline as the result grows."""
    stream = io.BytesIO()
    for chunk in chunks:
        reserve_memory(len(chunk), description)
        if len(chunk) > 1 << 14:
            check_deadline("encode")
        stream.write(chunk)
    return stream.getvalue()


def mark_request_large() -> None:
    """Treat the request as large from now on, such as a small body that decompresses to much."""
    if (scope := current_scope.get()) and scope.reservation:
        scope.reservation.is_large = True


def run_if_large[T](function: Callable[..., T], *args: Any) -> T:
    """Call `function` on a pool thread if the request has reserved much memory."""
    if (scope := current_scope.get()) and scope.reservation and scope.reservation.is_large:
        return threads.run_blocking(function, *args)
    return function(*args)


def run_stage[T](function: Callable[..., T], *args: Any) -> T:
    """Like `run_if_large`, also for a large body, so that /ping and small requests proceed."""
    scope = current_scope.get()
    if scope is None or (reservation := scope.reservation) is None:
        return function(*args)
    if scope.request_bytes < LARGE_BODY_BYTES and not reservation.is_large:
        return function(*args)
    check_deadline()
    return threads.run_blocking(function, *args)
