"""The environment variables that the kit sets for the container."""

import logging
from collections.abc import Mapping
from pathlib import Path

from inference_kit.errors import UsageError
from inference_kit.runtime import memory
from inference_kit.tools import sizing
from inference_kit.tools.hardware import Machine, detect_local_machine, parse_instance_type
from inference_kit.tools.tuning import BFLOAT16, ServingSettings, TuningRecord, read_tuning

ENDPOINT_NAME_VARIABLE = (
    "INFERENCE_KIT_ENDPOINT"  # a metric dimension; SageMaker does not pass the name
)
MAX_INVOCATION_SECONDS = 3600  # SageMaker's maximum for an async or batch invocation
# The container polls for a model with exponential backoff within this budget. That takes 445 s
# (325 s before 2.20), which is within SageMaker's startup timeout of 8 minutes.
LOAD_BUDGET_SECONDS = 900

_logger = logging.getLogger(__name__)


def build_container_environment(
    user_variables: Mapping[str, str],
    long_calls: bool = False,
    *,
    root: Path | None = None,
    instance_type: str | None = None,
    multi_model: bool = False,
) -> dict[str, str]:
    """Return the variables for the archive unpacked at `root`, overridden by `user_variables`.

    An `instance_type` of None means a serverless endpoint.
    """
    if root:
        check_bfloat16(root, instance_type)
    machine = parse_instance_type(instance_type)
    return _build_environment(user_variables, long_calls, root, None, machine, multi_model)


def build_local_environment(
    user_variables: Mapping[str, str],
    long_calls: bool = False,
    *,
    root: Path | None = None,
    tuning: TuningRecord | None = None,
    multi_model: bool = False,
) -> dict[str, str]:
    """Return the container's variables for this machine. `tuning` replaces the archive's record."""
    machine = detect_local_machine()
    return _build_environment(user_variables, long_calls, root, tuning, machine, multi_model)


def check_bfloat16(root: Path, instance_type: str | None) -> None:
    """Raise UsageError if the archive's graph needs bfloat16 and `instance_type` lacks it."""
    if (
        read_tuning(root).choices.graph == BFLOAT16
        and not parse_instance_type(instance_type).has_bfloat16
    ):
        raise UsageError(
            f"The archive was tuned with --bfloat16, and {instance_type or 'serverless hosting'} "
            "is not known to have an x86 processor with bfloat16. Use an instance type such as "
            "ml.c7i.xlarge, ml.m7i.xlarge or ml.r7i.xlarge, or tune the original archive without "
            "--bfloat16."
        )


def compute_job_concurrency(instance_type: str | None) -> int:
    """Return the concurrency that saturates a batch job's workers. None means this machine."""
    machine = parse_instance_type(instance_type) if instance_type else detect_local_machine()
    return max(4, 2 * sizing.compute_worker_count(machine, ServingSettings()))


def estimate_requests_per_second(root: Path, instance_type: str) -> float | None:
    """Estimate one instance's throughput from the tuning record. None if it does not apply."""
    machine, rate = (
        parse_instance_type(instance_type),
        read_tuning(root).requests_per_second_per_vcpu,
    )
    is_applicable = (root / "code").is_dir() and not machine.gpus
    return rate * machine.vcpus if rate and is_applicable else None


def _build_environment(
    user_variables: Mapping[str, str],
    long_calls: bool,
    root: Path | None,
    tuning: TuningRecord | None,
    machine: Machine,
    multi_model: bool,
) -> dict[str, str]:
    variables = {
        # Reuse large buffers. By default glibc maps fresh pages for each, which costs page faults.
        "MALLOC_MMAP_THRESHOLD_": str(memory.MMAP_THRESHOLD),
        "MALLOC_TRIM_THRESHOLD_": str(memory.TRIM_THRESHOLD),
        # The container's default is 30 s, half of SageMaker's invocation timeout.
        "SAGEMAKER_GUNICORN_TIMEOUT_SECONDS": "60",
    }
    # One arena per core, not eight: each of TF Serving's retains its largest batch of strings.
    # MALLOC_ARENA_MAX would also override the workers' single arena.
    if "MALLOC_ARENA_MAX" not in user_variables:
        variables["GLIBC_TUNABLES"] = f"glibc.malloc.arena_max={max(machine.vcpus, 2)}"
    if not multi_model:  # there, waiting for an invalid model would block all other loads
        variables["SAGEMAKER_TFS_WAIT_TIME_SECONDS"] = str(LOAD_BUDGET_SECONDS)
        variables |= _build_sizing_variables(root, tuning, machine)
    if sizing.TFS_PROCESSES_VARIABLE in user_variables:  # the margin depends on the count
        variables.pop(sizing.GPU_MARGIN_VARIABLE, None)
    if long_calls:
        for timeout in ("GUNICORN_TIMEOUT", "NGINX_PROXY_READ_TIMEOUT", "TFS_WAIT_TIME"):
            variables[f"SAGEMAKER_{timeout}_SECONDS"] = str(MAX_INVOCATION_SECONDS)
    return {**variables, **user_variables}


def _build_sizing_variables(
    root: Path | None, tuning: TuningRecord | None, machine: Machine
) -> dict[str, str]:
    if root is None:
        return sizing.build_script_variables(machine, ServingSettings())
    tuning = tuning or read_tuning(root, _logger.warning)
    if (root / "code").is_dir():
        choices = sizing.apply_default_choices(tuning.choices, root)
        return sizing.build_script_variables(machine, choices)
    choices = sizing.apply_default_choices(tuning.choices_with_no_script, root)
    return sizing.build_no_script_variables(machine, choices)
