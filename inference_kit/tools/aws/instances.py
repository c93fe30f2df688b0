"""Hardware properties that follow from the name of an instance type."""

import re
from typing import NamedTuple

from inference_kit.errors import UsageError, format_value

DEFAULT_INSTANCE_TYPES = {"x86": "ml.m5.large", "arm": "ml.m6g.large"}

# The images use CUDA 12, and the default AMI of these families can have an older driver.
# Newer families keep SageMaker's default, because these AMIs may not support their GPUs.
_OLD_DRIVER_FAMILIES = ("g4dn", "g5", "g6", "g6e", "p3", "p4d", "p4de", "p5")
_ENDPOINT_AMI = "al2-ami-sagemaker-inference-gpu-3-1"  # driver 550
_BATCH_AMI = "al2-ami-sagemaker-batch-gpu-535"


class Hardware(NamedTuple):
    arch: str
    has_gpu: bool


def get_hardware(instance_type: str | None) -> Hardware:
    """An `instance_type` of None means serverless."""
    if instance_type is None:
        return Hardware("x86", has_gpu=False)
    if not (match := re.fullmatch(r"ml\.([a-z]+)\d+([a-z0-9-]*)\.\w+", instance_type)):
        raise UsageError(
            f"{format_value(instance_type)} is not an instance type such as ml.m5.large."
        )
    series, features = match.groups()
    if series in ("inf", "trn", "dl"):
        raise UsageError(
            f"The TensorFlow Serving image cannot use the accelerator of {instance_type}. "
            "Select a CPU or an NVIDIA GPU instance type."
        )
    # "g" denotes Graviton, as in c7g, and NVIDIA Grace, as in p6e-gb200.
    return Hardware("arm" if "g" in features else "x86", has_gpu=series in ("g", "p"))


def has_instance_storage(instance_type: str) -> bool:
    """Return true for the "d" families, such as m5d, and for the GPU families after p3."""
    family = instance_type.split(".")[1]
    return "d" in family or (family[0] in "gp" and family not in ("p2", "p3"))


def get_default_ami(instance_type: str, is_batch: bool = False) -> str | None:
    """Return the AMI version to request, or None for SageMaker's default."""
    if instance_type.split(".")[1] not in _OLD_DRIVER_FAMILIES:
        return None
    return _BATCH_AMI if is_batch else _ENDPOINT_AMI


def check_architecture(instance_type: str | None, archive_arch: str) -> None:
    instance_arch = get_hardware(instance_type).arch
    if instance_arch != archive_arch:
        raise UsageError(
            f"The archive was packaged for {archive_arch}, and "
            f"{instance_type or 'serverless hosting'} has an {instance_arch} processor. Use "
            f"--instance-type {DEFAULT_INSTANCE_TYPES[archive_arch]}, or package the model again "
            f"with --arch {instance_arch}."
        )
