"""The timing tools run and report. No test asserts a duration."""

import subprocess
import sys

import pytest

from inference_kit.tools.bench.timing import Latencies
from inference_kit.tools.cli import main


def test_bench_reports_each_format_and_the_json_baseline(models, capsys):
    assert main(["bench", str(models / "classifier"), "--seconds", "0.05", "--clients", "2"]) == 0
    header, *rows, rejection = capsys.readouterr().out.splitlines()
    assert header.split()[-6:] == ["read", "decode", "hook", "queue", "tfs", "encode"]
    assert [row[:18].strip() for row in rows] == [
        "npy to JSON",
        "npy to npz",
        "JSON to JSON",
        "JSON path",
    ]
    assert all(float(row.split()[-2]) > 0 for row in rows[:3])
    assert "JPEG" in rejection and "--pixels" in rejection


def test_bench_requires_a_model_name_for_several_models(models, capsys):
    assert main(["bench", str(models)]) == 1
    assert "--model-name" in capsys.readouterr().err


def test_percentiles():
    times = Latencies(list(range(200, 0, -1)))
    assert (times.median, times.p99) == (100.5, 198)


@pytest.mark.slow
def test_demo_classifies_colors(tmp_path):
    command = [sys.executable, "-m", "benchmarks.demo", tmp_path]
    jpeg, frame, json_path = subprocess.check_output(command, text=True).splitlines()[-3:]
    assert '"labels":["red"' in jpeg and '"labels":["blue"' in frame and '"outputs"' in json_path
