"""That each table of `./dev bench` runs, with its arms' outputs equal. No figure is asserted."""

import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(
    ("argv", "label"),
    [
        (["throughput", "--only", "tiny", "--arms", "no-script", "kit"], "| Tiny dense"),
        (["latency", "--only", "one row", "--no-pair"], "| one row, JSON |"),
    ],
)
def test_a_table_is_printed(argv, label, tmp_path):
    command = [sys.executable, "-m", "benchmarks.run", *argv, "--seconds", "0.1"]
    text = subprocess.check_output([*command, "--cache", tmp_path], text=True)
    row = next(line for line in text.splitlines() if line.startswith(label))
    assert float(row.split("|")[2].split()[0]) > 0
