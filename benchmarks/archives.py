"""Builds the kit's archives for the throughput table, with the commands that a user would run."""

import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.throughput_workloads import ThroughputWorkload


@dataclass
class Archives:
    model: Path
    workloads: list[ThroughputWorkload]
    directory: Path
    reuse_existing: bool
    _built_arms: set[str] = field(default_factory=set)

    def get_archive(self, arm: str) -> Path:
        archive = self.directory / f"{arm}.tar.gz"
        if arm not in self._built_arms:
            self.directory.mkdir(parents=True, exist_ok=True)
            self._build_archive(arm, archive)
            self._built_arms.add(arm)
        return archive

    def _build_archive(self, arm: str, archive: Path) -> None:
        if self.reuse_existing and archive.exists():
            _run_command("package", archive, "-o", repackaged := self.directory / "new.tar.gz")
            repackaged.replace(archive)  # the same graph and tuning, with the current kit
        elif arm == "kit":
            _run_command("package", self.model, "-o", archive, *self.workloads[0].package_flags)
        else:
            samples = []
            for index, workload in enumerate(self.workloads):
                samples.append(self.directory / f"{index}.{'jpg' if workload.is_image else 'json'}")
                samples[-1].write_bytes(workload.build_bodies()[0])
            flags = ["-o", archive, *["--bfloat16"] * (arm == "bfloat16")]
            _run_command("tune", self.get_archive("kit"), "--sample", *samples, *flags)


def _run_command(*argv: object) -> None:
    command = [sys.executable, "-m", "inference_kit.tools", *map(str, argv)]
    subprocess.run(command, check=True, stdout=sys.stderr)
