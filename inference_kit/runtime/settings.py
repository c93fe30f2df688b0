"""The only bundled module that reads environment variables.

Nothing is cached here. Callers read a setting once, when they build a handler, plan or server.
"""

import os

from inference_kit.errors import UsageError, format_value

KIT_PREFIX = "INFERENCE_KIT_"


def get_kit_variables() -> dict[str, str]:
    """Return the non-empty INFERENCE_KIT_* variables by their full names."""
    return {
        name: value for name, value in os.environ.items() if name.startswith(KIT_PREFIX) and value
    }


def get_endpoint_name() -> str:
    return os.environ.get("INFERENCE_KIT_ENDPOINT") or "unnamed"


def get_table_sample() -> str | None:
    return os.environ.get("INFERENCE_KIT_TABLE_SAMPLE") or None


def is_warm_up_enabled() -> bool:
    return os.environ.get("INFERENCE_KIT_WARM_UP", "").lower() != "false"


def get_concurrent_calls(default: int) -> int:
    return _read_integer("INFERENCE_KIT_CONCURRENT_CALLS", default)


def is_batch_job() -> bool:
    return _read_boolean("SAGEMAKER_BATCH")


def is_single_record_strategy() -> bool:
    return os.environ.get("SAGEMAKER_BATCH_STRATEGY") == "SINGLE_RECORD"


def is_multi_model() -> bool:
    return _read_boolean("SAGEMAKER_MULTI_MODEL")


def get_default_model_name() -> str | None:
    """Return the model that the container routes to by default; None outside the container."""
    return os.environ.get("TFS_DEFAULT_MODEL_NAME")


def has_explicit_default_model() -> bool:
    return os.environ.get("SAGEMAKER_TFS_DEFAULT_MODEL_NAME", "") not in ("", "None")


def get_grpc_ports() -> list[int]:
    return [int(port) for port in os.environ["TFS_GRPC_PORTS"].split(",")]


def get_worker_count() -> int:
    return max(1, _read_integer("SAGEMAKER_GUNICORN_WORKERS", 1))


def is_debug_logging() -> bool:
    return os.environ.get("SAGEMAKER_GUNICORN_LOGLEVEL", "").lower() == "debug"


def get_worker_timeout() -> int:
    """Return the seconds after which gunicorn kills an unresponsive worker; 0 for no limit."""
    return _read_integer("SAGEMAKER_GUNICORN_TIMEOUT_SECONDS", 30)


def get_default_timeout() -> float:
    """Return a request timeout that expires before nginx's and gunicorn's."""
    worker_timeout = get_worker_timeout()
    limit = max(_read_integer("SAGEMAKER_NGINX_PROXY_READ_TIMEOUT_SECONDS", 60), worker_timeout)
    if worker_timeout and os.environ.get("SAGEMAKER_GUNICORN_WORKER_CLASS") == "sync":
        limit = worker_timeout
    return max(limit - 3, limit / 2)


def get_tfs_batch_size() -> int | None:
    """Return TF Serving's max_batch_size, or None if its own batching is disabled."""
    if not _read_boolean("SAGEMAKER_TFS_ENABLE_BATCHING"):
        return None
    return _read_integer("SAGEMAKER_TFS_MAX_BATCH_SIZE", 8)


def get_tfs_batch_threads(default: int) -> int:
    return _read_integer("SAGEMAKER_TFS_NUM_BATCH_THREADS", default)


def has_onednn_setting() -> bool:
    return "TF_ENABLE_ONEDNN_OPTS" in os.environ


def _read_boolean(name: str) -> bool:
    return os.environ.get(name, "").lower() == "true"


def _read_integer(name: str, default: int) -> int:
    try:
        return int(os.environ.get(name) or default)
    except ValueError:
        raise UsageError(
            f"{name} must be an integer, got {format_value(os.environ[name])}."
        ) from None
