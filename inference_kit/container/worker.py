"""The patches of gunicorn, gevent and AWS's loggers, and the configuration of a worker process.

Each patch was checked against gunicorn 26.0.0, gevent 26.5.0 and grpcio 1.81.1 (images 2.20 and
2.21), and against gunicorn 27.0.1, gevent 26.9.0 and grpcio 1.86.1.
"""

import gc
import logging
import os
import signal
import socket
import subprocess
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from inference_kit.runtime import log_lines, memory, settings, shutdown, threads

_MAX_POOL_THREADS = 1024  # started on demand; the call slots limit how many
_OPEN_FILES_DIRECTORY = "/proc/self/fd"
# The functions in AWS's python_service.py and tfs_utils.py that log each request, by logger.
_REQUEST_LOGGING_FUNCTIONS = {"__main__": "_handle_invocation_post", "tfs_utils": "make_tfs_uri"}


def set_up_workers(warm_up: Callable[[], None]) -> None:
    """Configure each gunicorn worker, and run `warm_up` before it accepts connections.

    A worker that imports the script itself, as on a multi-model endpoint, is not warmed up.
    """
    from gunicorn.workers.base import Worker

    if isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), Worker):
        _configure_worker()
        return
    load_wsgi = Worker.load_wsgi

    def load_and_warm_up(worker: Any) -> None:
        load_wsgi(worker)
        _configure_worker()
        warm_up()
        _send_ping(worker)
        gc.freeze()

    # The script is imported after AWS's code has fixed gunicorn's options, so it cannot add a hook.
    Worker.load_wsgi = load_and_warm_up


def _configure_worker() -> None:
    memory.retain_freed_buffers()
    memory.limit_malloc_arenas()
    gc.freeze()  # parsing a large JSON body triggers collections, which can skip all modules
    if (pool := threads.get_gevent_pool()) is not None:
        pool.maxsize = _MAX_POOL_THREADS
    if hasattr(subprocess.Popen, "_close_fds") and os.path.isdir(_OPEN_FILES_DIRECTORY):
        subprocess.Popen._close_fds = staticmethod(_set_close_on_exec)  # type: ignore[attr-defined]
    log_lines.enable_buffering()
    if not settings.is_debug_logging():
        for logger_name, function_name in _REQUEST_LOGGING_FUNCTIONS.items():
            _drop_info_records(logging.getLogger(logger_name), function_name)
    _chain_sigterm_handler()


def _set_close_on_exec(inherited_descriptors: Collection[int], error_pipe: int) -> None:
    """Replace gevent's `Popen._close_fds`, which runs in the child between fork and exec.

    gRPC restarts its threads in the child, and they abort it when their descriptors are closed.
    That would crash a hook's subprocess, or a TF Serving that a multi-model endpoint starts.
    """
    for descriptor in map(int, os.listdir(_OPEN_FILES_DIRECTORY)):
        if descriptor > 2:
            with suppress(OSError):  # listdir's own descriptor is already closed
                is_inherited = descriptor in inherited_descriptors and descriptor != error_pipe
                os.set_inheritable(descriptor, is_inherited)


def _drop_info_records(logger: logging.Logger, function_name: str) -> None:
    """AWS's code logs 2 records per request (5 for multi-model), at over 10% of its CPU time."""
    if settings.is_multi_model():  # keep the records of model loads, which use the same loggers
        logger.addFilter(
            lambda record: record.levelno > logging.INFO or record.funcName != function_name
        )
    else:
        logger.setLevel(logging.WARNING)


def _chain_sigterm_handler() -> None:
    """The container stops TF Serving with the worker, so queued requests must not keep waiting."""
    gunicorn_handler = signal.getsignal(signal.SIGTERM)
    if not callable(gunicorn_handler):
        return

    def handle_sigterm(*arguments: Any) -> None:
        gunicorn_handler(*arguments)
        shutdown.begin_shutdown()

    with suppress(ValueError):  # raised outside the main thread
        signal.signal(signal.SIGTERM, handle_sigterm)
        signal.siginterrupt(signal.SIGTERM, False)


def _send_ping(worker: Any) -> None:
    """Warm up gunicorn's parser and falcon's router. Health checks reach only some workers."""
    client, server = socket.socketpair()
    with client, server, suppress(TypeError):  # a gthread worker's method has other parameters
        client.sendall(b"GET /ping HTTP/1.0\r\n\r\n")
        client.shutdown(socket.SHUT_WR)
        worker.handle(worker.sockets[0], server, "")
