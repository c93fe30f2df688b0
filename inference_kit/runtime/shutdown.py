"""The worker's shutdown state, which ends every wait."""

import sys
import threading
from collections.abc import Callable

from inference_kit.errors import Unavailable
from inference_kit.runtime import threads

_shutdown_callbacks: list[Callable[[], None]] = []
_is_shutting_down = False


def add_shutdown_callback(callback: Callable[[], None]) -> None:
    _shutdown_callbacks.append(callback)


def raise_if_shutting_down() -> None:
    """Raise a 503 after SIGTERM. Call it before a request waits."""
    if _is_shutting_down:
        raise Unavailable("The endpoint is shutting down. Send the request again.")


def begin_shutdown() -> None:
    """Schedule the callbacks. A signal handler cannot run them: it may interrupt a lock's owner."""
    global _is_shutting_down
    _is_shutting_down = True
    for callback in _shutdown_callbacks:
        if threads.get_gevent_pool() is not None:
            gevent = sys.modules["gevent"]
            gevent.get_hub().loop.run_callback_threadsafe(gevent.spawn, callback)
        else:
            threading.Thread(target=callback).start()
