"""One log record per request, with its sizes and stage timings but never its payload."""

import json
import logging
import sys
import time
from functools import lru_cache

from inference_kit.runtime import log_lines, settings
from inference_kit.runtime.scope import STAGES, RequestScope

_TEXT_FORMAT = "model=%s status=%d request_bytes=%d reply_bytes=%d " + " ".join(
    f"{stage}_ms=%.2f" for stage in STAGES
)
_METRICS = [{"Name": f"{stage}_ms", "Unit": "Milliseconds"} for stage in STAGES] + [
    {"Name": name, "Unit": "Bytes"} for name in ("request_bytes", "reply_bytes")
]
_quote_name = lru_cache(maxsize=256)(json.dumps)


def write_record(scope: RequestScope, log_format: str, status: int, response_bytes: int) -> None:
    milliseconds = [seconds * 1000 for seconds in scope.stage_seconds.values()]
    if log_format == "emf":
        _write_metrics(scope, status, response_bytes, milliseconds)
    elif log_format == "text" and log_lines.log.isEnabledFor(logging.INFO):
        name = _quote_name(scope.model_name)
        log_lines.log_request_line(
            _TEXT_FORMAT % (name, status, scope.request_bytes, response_bytes, *milliseconds)
        )


def _write_metrics(
    scope: RequestScope, status: int, response_bytes: int, milliseconds: list[float]
) -> None:
    # CloudWatch bills each distinct dimension value. Exclude unknown model names from callers,
    # and the unbounded number of models of a multi-model endpoint.
    has_model_dimension = scope.model_exists and not settings.is_multi_model()
    dimensions = ["endpoint", "model"] if has_model_dimension else ["endpoint"]
    directive = {"Namespace": "InferenceKit", "Dimensions": [dimensions], "Metrics": _METRICS}
    record = {
        "_aws": {"Timestamp": int(time.time() * 1000), "CloudWatchMetrics": [directive]},
        "endpoint": settings.get_endpoint_name(),
        "model": scope.model_name or "none",
        "status": status,
        "request_bytes": scope.request_bytes,
        "reply_bytes": response_bytes,
        **{f"{stage}_ms": round(ms, 3) for stage, ms in zip(STAGES, milliseconds, strict=True)},
    }
    # The embedded metric format requires a line of pure JSON, so bypass `logging`.
    sys.stdout.write(json.dumps(record, separators=(",", ":")) + "\n")
    sys.stdout.flush()
