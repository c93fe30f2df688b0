"""Times whole commands. Usage: python -m benchmarks.commands MODELS (from benchmarks.models)"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

KIT = [sys.executable, "-m", "inference_kit.tools"]


def time_command(name: str, *command: object, runs: int = 5) -> None:
    seconds = []
    for _ in range(runs):
        start = time.perf_counter()
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
        seconds.append(time.perf_counter() - start)
    print(f"| {name} | {statistics.median(seconds):.2f} |", flush=True)


def main(models: Path, temporary_directory: Path) -> None:
    rng = np.random.default_rng(0)
    large = shutil.copytree(models / "resnet50", temporary_directory / "large")
    with next(large.glob("*/variables/variables.data-*")).open("ab") as weights:
        while weights.tell() < 10**9:
            weights.write((rng.standard_normal(1 << 20, "f4") / 20).tobytes())
    rows = "".join(",".join(f"{x:.4f}" for x in row) + "\n" for row in rng.random((10_000, 30)))
    (temporary_directory / "rows.csv").write_text(rows * 100)

    print("| Command | Seconds |\n|---|---|")
    time_command("`--help`", *KIT, "--help")
    time_command("`inspect`, ResNet-50's graph with 1 GB of weights", *KIT, "inspect", large)
    time_command(
        "`generate`, the same", *KIT, "generate", large, "-o", temporary_directory / "code"
    )
    time_command(
        "`package`, the same",
        *KIT,
        "package",
        large,
        "-o",
        temporary_directory / "a.tar.gz",
        runs=3,
    )
    time_command(
        "`tar czf`, the same",
        "tar",
        "czf",
        temporary_directory / "b.tar.gz",
        "-C",
        large,
        ".",
        runs=1,
    )
    job = (models / "tabular", temporary_directory / "rows.csv", temporary_directory / "out")
    time_command("`transform`, a million CSV rows of 30 (210 MB)", *KIT, "transform", *job, runs=1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(sys.argv[1]), Path(directory))
