"""Default serving settings by graph type, scaled to a machine as environment variables."""

from contextlib import suppress
from dataclasses import asdict, replace
from math import ceil
from pathlib import Path

from inference_kit.errors import UsageError
from inference_kit.tfs.saved_model.reader import (
    has_frozen_layer_norm,
    open_serving_graph,
    prefers_onednn,
    read_signatures,
)
from inference_kit.tfs.saved_model.records import read_independence_record
from inference_kit.tools.hardware import Machine
from inference_kit.tools.signatures.weights import count_dense_weights
from inference_kit.tools.tuning import ServingSettings, list_version_directories

WORKERS_VARIABLE = "SAGEMAKER_GUNICORN_WORKERS"
TFS_PROCESSES_VARIABLE = "SAGEMAKER_TFS_INSTANCE_COUNT"
GPU_MARGIN_VARIABLE = "SAGEMAKER_TFS_FRACTIONAL_GPU_MEM_MARGIN"

# Dynamic batching needs no entry: the workers enable it for every graph that is proven safe.
# A tuning record overrides these, key by key.
DEFAULT_CHOICES = {
    # Each worker batches only its own queue, and Python is under 10% of an encoder's CPU time.
    "encoder": ServingSettings(onednn=True, workers_per_vcpu=0.25),
    "convolutional": ServingSettings(onednn=True),
    # Every call reads all the weights, so fewer and fuller batches are faster.
    "wide_dense": ServingSettings(workers_per_vcpu=0.5, calls_per_vcpu=0.5),
    "frozen_layer_norm": ServingSettings(onednn=False),
    "other": ServingSettings(),
}
# A worker uses one core, so this is Python's largest measured share of a request's CPU time.
_DEFAULT_WORKERS_PER_VCPU = 0.75
_MIN_WIDE_DENSE_WEIGHTS = 8_000_000
_GIB_PER_WORKER = 1.5
_GPU_MEMORY_FRACTION = 0.8  # the container's default total for its processes


def apply_default_choices(choices: ServingSettings, root: Path) -> ServingSettings:
    """Fill the unset `choices` with the defaults on which all models under `root` agree."""
    defaults = [
        asdict(DEFAULT_CHOICES[_classify_graph(directory)])
        for directory in list_version_directories(root)
    ]
    if any(default["onednn"] is False for default in defaults):  # one model would be wrong with it
        choices = replace(choices, onednn=False)
    for name, value in asdict(choices).items():
        if value is None and len({default[name] for default in defaults}) == 1:
            choices = replace(choices, **{name: defaults[0][name]})
    return choices


def _classify_graph(directory: Path) -> str:
    with suppress(UsageError):  # `check` reports an unreadable model
        if prefers_onednn(directory):
            return "encoder" if read_independence_record(directory) else "convolutional"
        if has_frozen_layer_norm(directory):
            return "frozen_layer_norm"
        with open_serving_graph(directory) as graph:
            if count_dense_weights(graph) < _MIN_WIDE_DENSE_WEIGHTS:
                return "other"
        signatures = read_signatures(directory).values()
        if all(signature.has_independent_rows for signature in signatures):
            return "wide_dense"
    return "other"


def compute_worker_count(machine: Machine, choices: ServingSettings) -> int:
    workers_per_vcpu = None if machine.gpus else choices.workers_per_vcpu  # measured on a CPU
    worker_count = ceil(machine.vcpus * (workers_per_vcpu or _DEFAULT_WORKERS_PER_VCPU))
    return max(1, min(worker_count, int(machine.memory_gib / _GIB_PER_WORKER)))


def compute_concurrent_calls(machine: Machine, choices: ServingSettings) -> int:
    """Return the total for all workers. The workers cap it at TF Serving's limit."""
    call_count = round(machine.vcpus * (choices.calls_per_vcpu or 0))
    return max(compute_worker_count(machine, choices), call_count)


def build_script_variables(machine: Machine, choices: ServingSettings) -> dict[str, str]:
    """Return the variables for an archive with a script, omitting the container's defaults."""
    variables = _build_server_variables(machine, choices)
    if (worker_count := compute_worker_count(machine, choices)) > 1:
        variables[WORKERS_VARIABLE] = str(worker_count)
    if choices.max_batch_size:
        variables["INFERENCE_KIT_MAX_BATCH_SIZE"] = str(choices.max_batch_size)
    if choices.calls_per_vcpu and not machine.gpus:
        call_count = compute_concurrent_calls(machine, choices)
        variables["INFERENCE_KIT_CONCURRENT_CALLS"] = str(call_count)
    return variables


def build_no_script_variables(machine: Machine, choices: ServingSettings) -> dict[str, str]:
    variables = _build_server_variables(machine, choices)
    if choices.max_batch_size:
        variables["SAGEMAKER_TFS_ENABLE_BATCHING"] = "true"
        variables["SAGEMAKER_TFS_MAX_BATCH_SIZE"] = str(choices.max_batch_size)
        # The default is one batch per core, and TF Serving rejects requests beyond it.
        variables["SAGEMAKER_TFS_MAX_ENQUEUED_BATCHES"] = "100000"
    return variables


def _build_server_variables(machine: Machine, choices: ServingSettings) -> dict[str, str]:
    if machine.gpus > 1:
        # The container gives each process one GPU, but only (1 - margin) / count of its memory.
        margin = 1 - _GPU_MEMORY_FRACTION * machine.gpus
        return {
            TFS_PROCESSES_VARIABLE: str(machine.gpus),
            GPU_MARGIN_VARIABLE: f"{margin:.1f}",
            "SAGEMAKER_SAFE_PORT_RANGE": "9000-9999",
        }
    variables = {}
    if choices.threads_per_operation and not machine.gpus:
        variables["SAGEMAKER_TFS_INTRA_OP_PARALLELISM"] = str(choices.threads_per_operation)
    if choices.onednn is not None and not (machine.gpus or machine.is_arm):
        variables["TF_ENABLE_ONEDNN_OPTS"] = str(int(choices.onednn))
    return variables
