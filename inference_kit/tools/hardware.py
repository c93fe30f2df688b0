"""The vCPUs, GPUs and memory of an instance type, or of this machine."""

import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from inference_kit.runtime.reservations import get_machine_memory
from inference_kit.runtime.threads import CORE_COUNT

_INSTANCE_TYPE_PATTERN = re.compile(r"ml\.(([a-z]+)(\d+)([a-z0-9-]*))\.(\d*)(xlarge|large|medium)")
# The minimum over all sizes, by family or else by series.
_GIB_PER_VCPU = {"c4": 1.6, "c": 2, "t": 2, "r": 8, "p": 7.5, "g6e": 8, "g7e": 8}
# By family and the N of Nxlarge. Every other size has one GPU.
_GPU_COUNTS = {
    "g4dn": {12: 4},
    **{family: {12: 4, 24: 4, 48: 8} for family in ("g5", "g6", "g6e")},
    **{family: {12: 2, 24: 4, 48: 8} for family in ("g7", "g7e")},
    "p2": {8: 8, 16: 16},
    "p3": {8: 4, 16: 8},
    **{family: {24: 8} for family in ("p4d", "p4de")},
    **{family: {48: 8} for family in ("p5", "p5e", "p5en", "p6-b200", "p6-b300")},
}


@dataclass(frozen=True)
class Machine:
    vcpus: int
    memory_gib: float
    gpus: int = 0
    has_bfloat16: bool = False  # on x86 only
    is_arm: bool = False


_SMALLEST_MACHINE = Machine(vcpus=1, memory_gib=1)


def parse_instance_type(instance_type: str | None) -> Machine:
    """Parse an instance type. None (serverless) and unknown sizes give the smallest machine."""
    if not (match := _INSTANCE_TYPE_PATTERN.fullmatch(instance_type or "")):
        return _SMALLEST_MACHINE
    family, series, generation, features, size_prefix, size = match.groups()
    multiple, vendor = int(size_prefix or 1), features[:1]
    vcpus = {"medium": 2 if series == "t" else 1, "large": 2, "xlarge": 4 * multiple}[size]
    if (family, multiple) == ("c4", 8):
        vcpus = 36
    return Machine(
        vcpus,
        vcpus * _GIB_PER_VCPU.get(family, _GIB_PER_VCPU.get(series, 4)),
        gpus=_GPU_COUNTS.get(family, {}).get(multiple, 1) if series in ("g", "p") else 0,
        # Intel's Sapphire Rapids and AMD's Genoa came with the seventh generation.
        has_bfloat16=series in ("c", "m", "r") and int(generation) >= 7 and vendor in ("i", "a"),
        is_arm=vendor == "g",
    )


def detect_local_machine() -> Machine:
    """GPUs are not counted, since a local endpoint does not assign TF Serving processes to them."""
    flags: set[str] = set()
    with suppress(OSError):
        flags = set(Path("/proc/cpuinfo").read_text().split())
    return Machine(
        CORE_COUNT,
        get_machine_memory() / 2**30,
        has_bfloat16=not flags.isdisjoint({"avx512_bf16", "amx_bf16"}),
        is_arm=platform.machine() in ("aarch64", "arm64"),
    )
