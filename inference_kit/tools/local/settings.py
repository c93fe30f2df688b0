"""The container's environment variables, with its defaults and validation."""

import os
from collections.abc import Mapping

from inference_kit.errors import UsageError, format_value


def merge_environment(env: Mapping[str, str] | None) -> dict[str, str]:
    """Return this process's environment, overridden by `env`."""
    return {"OMP_NUM_THREADS": "1", **os.environ, **(env or {})}


def parse_boolean(env: Mapping[str, str], name: str) -> bool:
    text = env.get(name, "false")
    if text.lower() not in ("true", "false"):
        raise UsageError(f"Invalid {name}={format_value(text)}: expected true or false.")
    return text.lower() == "true"


def parse_integer(env: Mapping[str, str], name: str, default: int, minimum: int = 0) -> int:
    text = str(env.get(name, default)).strip()
    if not text.isdecimal() or int(text) < minimum:
        raise UsageError(
            f"Invalid {name}={format_value(text)}: expected an integer of at least {minimum}."
        )
    return int(text)


def get_tfs_instance_count(env: Mapping[str, str]) -> int:
    count = parse_integer(env, "SAGEMAKER_TFS_INSTANCE_COUNT", 1, minimum=1)
    if count > 1 and "SAGEMAKER_SAFE_PORT_RANGE" not in env:
        raise UsageError(
            f"SAGEMAKER_TFS_INSTANCE_COUNT={count} needs a port range, or the container does "
            "not start: also set SAGEMAKER_SAFE_PORT_RANGE=9000-9999."
        )
    return count


def get_batching_parameters(env: Mapping[str, str]) -> dict[str, int] | None:
    if not parse_boolean(env, "SAGEMAKER_TFS_ENABLE_BATCHING"):
        return None
    cores = os.cpu_count() or 1
    defaults = {
        "max_batch_size": 8,
        "batch_timeout_micros": 1000,
        "num_batch_threads": cores,
        "max_enqueued_batches": 100_000_000 if "SAGEMAKER_BATCH" in env else cores,
    }
    return {
        name: parse_integer(env, f"SAGEMAKER_TFS_{name.upper()}", default)
        for name, default in defaults.items()
    }
