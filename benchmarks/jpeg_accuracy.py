"""Compares the fast JPEG path with Pillow. Usage: python -m benchmarks.jpeg_accuracy [JPEG...]"""

import sys
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.workloads import generate_jpeg
from inference_kit.images import convert_to_pixels
from inference_kit.options import Options
from inference_kit.runtime.memory import retain_freed_buffers
from inference_kit.tensors.dtypes import DTYPES
from inference_kit.tensors.signature import TensorSpec

SPEC = TensorSpec("image", DTYPES["float32"], (-1, 224, 224, 3))


def load_pixels(file: bytes, fast_jpeg: bool) -> np.ndarray:
    return convert_to_pixels([file], SPEC, Options(pixels="0-255", fast_jpeg=fast_jpeg), False)[0]


def measure_cpu_ms(file: bytes, fast_jpeg: bool) -> float:
    timer = timeit.Timer(partial(load_pixels, file, fast_jpeg), timer=time.process_time)
    return 1000 * min(timer.repeat(20, 1))


if __name__ == "__main__":
    retain_freed_buffers()  # as the container's workers do
    sizes = [(640, 480), (1920, 1080), (4000, 3000)]
    files = {f"{width}x{height}": generate_jpeg(width, height) for width, height in sizes}
    files |= {name: Path(name).read_bytes() for name in sys.argv[1:]}
    print("| JPEG | Default, CPU ms | fast_jpeg=False, CPU ms | Mean difference | Maximum |")
    for name, file in files.items():
        difference = np.abs(load_pixels(file, True) - load_pixels(file, False))
        print(
            f"| {name} | {measure_cpu_ms(file, True):.1f} | {measure_cpu_ms(file, False):.1f} "
            f"| {difference.mean():.2f} | {difference.max():.0f} |"
        )
