"""The logger, and a buffered writer for the request log line.

`logging` takes about a tenth of a worker's CPU time for a small request.
"""

import logging
import os
import sys
import time
from functools import lru_cache
from typing import Any

from inference_kit.runtime import threads

log = logging.getLogger("inference_kit")

_CONTAINER_FORMAT = "%(process)d %(asctime)s %(levelname)-8s %(message)s"
_MAX_LINES_PER_WRITE = 16  # a write to a pipe is atomic up to 4 KiB

_pending_lines: list[str] = []
_stream: Any = None


def enable_buffering() -> None:
    """Make `info` bypass `logging`, unless the script has changed the logging configuration."""
    global _stream
    if log.handlers or log.filters or not log.propagate or len(logging.root.handlers) != 1:
        return
    handler: Any = logging.root.handlers[0]
    is_default = type(handler) is logging.StreamHandler and not (handler.filters or handler.level)
    if is_default and getattr(handler.formatter, "_fmt", None) == _CONTAINER_FORMAT:
        _stream = handler.stream


def log_request_line(line: str) -> None:
    """Log `line` at INFO level. A buffered line is written after the response has been sent."""
    if _stream is None or threads.get_gevent_pool() is None:
        log.info(line)
        return
    seconds, fraction = divmod(time.time(), 1)
    _pending_lines.append(f"{_format_prefix(seconds)}{int(fraction * 1000):03} INFO     {line}\n")
    if len(_pending_lines) == 1:
        sys.modules["gevent"].get_hub().loop.run_callback(_flush_lines)


@lru_cache(maxsize=1)
def _format_prefix(seconds: float) -> str:
    return time.strftime(f"{os.getpid()} %Y-%m-%d %H:%M:%S,", time.localtime(seconds))


def _flush_lines() -> None:
    while lines := _pending_lines[:_MAX_LINES_PER_WRITE]:
        del _pending_lines[:_MAX_LINES_PER_WRITE]
        _stream.write("".join(lines))
        _stream.flush()
