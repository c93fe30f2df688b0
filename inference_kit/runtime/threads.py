"""Runs blocking work on native threads, so that a gevent worker keeps serving requests."""

import os
import sys
from collections.abc import Callable, Sequence
from contextvars import copy_context
from importlib import import_module
from typing import Any

CORE_COUNT = (
    len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
)


def _get_unpatched(module: str, name: str) -> Any:
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original(module, name) if monkey else getattr(import_module(module), name)


_native_thread = _get_unpatched("_thread", "_local")()


def run_blocking[R](function: Callable[..., R], *args: Any) -> R:
    """Call `function` off the event loop, in a copy of the caller's context."""
    if (pool := get_gevent_pool()) is None:
        return function(*args)
    task = pool.spawn(copy_context().run, _run_on_pool_thread, function, *args)
    return _pop_result(task.get())  # type: ignore[no-any-return]


def map_on_cores[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Like `map`, on one thread per core, for work that releases the GIL."""
    if min(CORE_COUNT, len(items)) < 2:
        return list(map(function, items))
    return run_blocking(_map_on_threads, function, items)


def sleep(seconds: float) -> None:
    """Suspend only the caller: its greenlet on the event loop, or else its thread."""
    is_on_event_loop = get_gevent_pool() is not None  # an idle pool is falsy
    (import_module("time").sleep if is_on_event_loop else _get_unpatched("time", "sleep"))(seconds)


def poll_event_loop() -> None:
    """Let gevent poll its sockets once, and start the requests that it accepts."""
    gevent = sys.modules["gevent"]
    hub = gevent.get_hub()
    with hub.loop.timer(0, priority=hub.loop.MINPRI) as lowest_priority_timer:
        hub.wait(lowest_priority_timer)
    gevent.sleep(0)


def create_native_lock() -> Any:
    """Return a native lock. On the event loop, hold it only over code that never yields."""
    return _get_unpatched("_thread", "allocate_lock")()


def get_gevent_pool() -> Any:
    """Return gevent's thread pool, or None if the caller is not on the event loop."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey is None or getattr(_native_thread, "is_pool_thread", False):
        return None
    if not monkey.is_module_patched("threading"):
        return None
    return sys.modules["gevent"].get_hub().threadpool


def _map_on_threads[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    thread_count = min(CORE_COUNT, len(items))
    outcomes: list[Any] = [None] * thread_count
    completion_locks = [create_native_lock() for _ in range(thread_count)]

    def map_stride(index: int) -> None:
        try:
            outcomes[index] = _run_on_pool_thread(list, map(function, items[index::thread_count]))
        finally:
            completion_locks[index].release()

    for index in reversed(range(thread_count)):
        completion_locks[index].acquire()
        if index:
            _get_unpatched("_thread", "start_new_thread")(copy_context().run, (map_stride, index))
    map_stride(0)
    for lock in completion_locks:
        lock.acquire()
    results: list[Any] = [None] * len(items)
    for index, outcome in enumerate(outcomes):
        results[index::thread_count] = _pop_result(outcome)
    return results


def _run_on_pool_thread(function: Callable[..., Any], *args: Any) -> list[Any]:
    """Return [result, error], because gevent prints any exception that escapes its threads."""
    was_pool_thread = getattr(_native_thread, "is_pool_thread", False)
    _native_thread.is_pool_thread = True
    try:
        return [function(*args), None]
    except Exception as error:
        return [None, error]
    finally:
        _native_thread.is_pool_thread = was_pool_thread


def _pop_result(outcome: list[Any]) -> Any:
    """Remove the result from `outcome`, which gevent references until its next task."""
    if outcome[1] is not None:
        raise outcome.pop()
    return outcome.pop(0)
