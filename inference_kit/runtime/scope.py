"""The current request's deadline, stage timings and memory reservation.

`current_scope` is the only context variable in the bundled code. Each greenlet has its own value,
and `threads.run_blocking` copies it to pool threads.
"""

from contextvars import ContextVar
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any

from inference_kit.errors import DeadlineExceeded

if TYPE_CHECKING:
    from inference_kit.runtime.reservations import MemoryReservation

_STAGE_DESCRIPTIONS = {
    "read": "receiving its body",
    "decode": "decoding it",
    "hook": "the script's own code",
    "queue": "waiting in the queue behind other requests",
    "tfs": "waiting for TF Serving",
    "encode": "encoding the response",
}
STAGES = tuple(_STAGE_DESCRIPTIONS)
_ZERO_SECONDS = dict.fromkeys(STAGES, 0.0)


class RequestScope:
    """What every layer may read about the request without receiving it as an argument."""

    __slots__ = (
        "_stage_start",
        "client_socket",
        "model_exists",
        "model_name",
        "request_bytes",
        "reservation",
        "session",
        "stage_seconds",
        "start_time",
        "timeout",
        "view",
    )

    def __init__(
        self, timeout: float = inf, reservation: "MemoryReservation | None" = None
    ) -> None:
        self.start_time = self._stage_start = monotonic()
        self.timeout = timeout
        self.reservation = reservation
        self.stage_seconds = _ZERO_SECONDS.copy()
        self.request_bytes = 0
        self.model_name = ""
        self.model_exists = False
        self.client_socket: Any = None  # gunicorn's connection from nginx, for disconnect checks
        self.view: Any = None  # what `ik.request()` returns
        self.session: Any = None  # set while a script calls the handler functions one by one

    def record_stage(self, stage: str) -> None:
        """Add the time since the previous call to `stage`."""
        now = monotonic()
        self.stage_seconds[stage] += now - self._stage_start
        self._stage_start = now

    def record_wait(self, seconds: float) -> None:
        """Count `seconds` of the current stage as queue time."""
        self.stage_seconds["queue"] += seconds
        self._stage_start += seconds

    def get_remaining_seconds(self, stage: str = "decode") -> float:
        """Return the time until the deadline, or raise DeadlineExceeded during `stage`."""
        if (seconds := self.start_time + self.timeout - monotonic()) <= 0:
            raise self.make_timeout_error(stage)
        return seconds

    def make_timeout_error(self, stage: str = "tfs") -> DeadlineExceeded:
        """Record `stage`, and return a 504 error that names the slowest stage."""
        self.record_stage(stage)
        stage = max(STAGES, key=self.stage_seconds.__getitem__)
        cause = f"{_STAGE_DESCRIPTIONS[stage]} ({stage}_ms in the log)"
        # A wait ends at the deadline unless another request blocks the event loop.
        overrun_seconds = monotonic() - self.start_time - self.timeout
        if stage in ("queue", "tfs") and overrun_seconds > max(0.5, self.timeout / 20):
            cause = "a stalled worker: another request's decoding or script code kept it busy"
        return DeadlineExceeded(
            f"The request timed out after {self.timeout:g} s. Most of that time went to {cause}. "
            "To wait longer, set timeout in inference.py or INFERENCE_KIT_TIMEOUT; the default is "
            "just below SAGEMAKER_NGINX_PROXY_READ_TIMEOUT_SECONDS."
        )


current_scope: ContextVar[RequestScope | None] = ContextVar("inference_kit", default=None)


def get_scope() -> RequestScope:
    """Return the current request's scope, or an unlimited one outside a request."""
    return current_scope.get() or RequestScope()


def check_deadline(stage: str = "decode") -> None:
    """Raise DeadlineExceeded if the current request has timed out. No-op outside a request."""
    if (scope := current_scope.get()) is not None:
        scope.get_remaining_seconds(stage)
