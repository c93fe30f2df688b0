"""`tune` and `package --no-script`, from archive to endpoint. No test depends on timings."""

import json
import shutil
import tarfile
from dataclasses import replace

import numpy as np
import pytest

from inference_kit.tfs.saved_model.records import (
    TokenLayout,
    read_independence_record,
    write_independence_record,
)
from inference_kit.tools.archive import tarball
from inference_kit.tools.archive.sample import build_sample_request
from inference_kit.tools.archive.staging import stage_model
from inference_kit.tools.bench.load import LoadTestResult
from inference_kit.tools.bench.timing import Latencies, RawRequest
from inference_kit.tools.check import unpack_temporarily
from inference_kit.tools.cli import main
from inference_kit.tools.environment import build_local_environment
from inference_kit.tools.files import list_files
from inference_kit.tools.hardware import detect_local_machine
from inference_kit.tools.local.endpoint import run_endpoint
from inference_kit.tools.tune.harness import Measurement, Objective
from inference_kit.tools.tune.report import format_report
from inference_kit.tools.tune.search import SearchResult
from inference_kit.tools.tuning import ServingSettings, read_tuning
from tests.packaging_support import run_cli
from tests.tools.optimize.models import get_model

REQUEST = b'{"instances": [[0.5, 1, -2, 3]]}'
WARM_UP_FILE = "assets.extra/tf_serving_warmup_requests"


def build_archive(name, directory):
    (directory / "row.json").write_bytes(REQUEST)
    with stage_model(get_model(name)) as root:
        tarball.write_archive(list_files(root), directory / "model.tar.gz")
    return directory / "model.tar.gz"


def run_tune(archive, *flags):
    sample, output = archive.with_name("row.json"), archive.with_name("tuned.tar.gz")
    argv = ["tune", archive, "--sample", sample, "-o", output, "--seconds", 0.02, "--clients", 4]
    return main(list(map(str, [*argv, *flags]))), output


def read_archive_tuning(archive):
    with stage_model(archive) as root:
        return read_tuning(root, pytest.fail)


def predict_with_archive(archive):
    with (
        stage_model(archive) as root,
        run_endpoint(root, env=build_local_environment({}, root=root)) as endpoint,
    ):
        response = RawRequest(endpoint.port, REQUEST, "application/json").send()
    return np.array(json.loads(response)["predictions"])


def list_members(archive):
    with tarfile.open(archive) as tar:
        return tar.getnames()


def test_tuned_archive_records_the_best_candidate(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(Objective, "is_improvement", lambda self, new, *_: new.load is not None)
    archive = build_archive("dense", tmp_path)
    content = archive.read_bytes()
    exit_code, tuned = run_tune(archive)
    output = capsys.readouterr().out
    assert exit_code == 0 and archive.read_bytes() == content
    assert all(text in output for text in ("before", "after", "p50", "p99", "first"))
    has_real_server = shutil.which("tensorflow_model_server")
    assert ("with no script" if has_real_server else "could not be measured") in output
    assert read_archive_tuning(tuned).choices.max_batch_size == 256


@pytest.mark.slow
def test_tuned_archive_predicts_equally_with_and_without_its_script(tmp_path, monkeypatch):
    monkeypatch.setattr(Objective, "is_improvement", lambda self, new, *_: new.load is not None)
    archive, no_script = build_archive("dense", tmp_path), tmp_path / "no_script.tar.gz"
    expected, (_, tuned) = predict_with_archive(archive), run_tune(archive)
    np.testing.assert_allclose(predict_with_archive(tuned), expected, 1e-5)
    assert main(["package", str(tuned), "--no-script", "-o", str(no_script)]) == 0
    members = list_members(no_script)
    assert f"1/{WARM_UP_FILE}" in members and not any(name.startswith("code") for name in members)
    np.testing.assert_allclose(predict_with_archive(no_script), expected, 1e-5)
    assert read_archive_tuning(no_script) == read_archive_tuning(tuned)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attention", "counter"])
def test_batching_is_rejected_without_a_proof(tmp_path, capsys, name):
    exit_code, tuned = run_tune(build_archive(name, tmp_path))
    assert exit_code == 0 and "does not prove that rows are independent" in capsys.readouterr().out
    tuning = read_archive_tuning(tuned)
    assert tuning.choices.max_batch_size is tuning.choices_with_no_script.max_batch_size is None


@pytest.mark.slow
def test_unreachable_latency_limit_writes_no_archive(tmp_path, capsys):
    exit_code, tuned = run_tune(build_archive("counter", tmp_path), "--max-latency-ms", 0.001)
    assert exit_code == 1 and not tuned.exists()
    assert "--max-latency-ms 0.001" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(not detect_local_machine().has_bfloat16, reason="needs a bfloat16 processor")
def test_bfloat16_reports_its_deviation(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(
        Objective, "is_improvement", lambda self, new, *_: new.choices.graph == "bfloat16"
    )
    archive, sample = tmp_path / "model.tar.gz", tmp_path / "row.json"
    sample.write_bytes(REQUEST)
    source = shutil.copytree(get_model("dense"), tmp_path / "source")
    write_independence_record(source / "1", {"serving_default": TokenLayout()})
    assert run_cli("package", source, "--sample", sample, "-o", archive) == 0
    exit_code, tuned = run_tune(archive, "--bfloat16")
    output = capsys.readouterr().out
    assert exit_code == 0 and "'y' of signature 'serving_default': max error" in output
    assert "'predictions' of sample 1: max error" in output
    with unpack_temporarily(tuned) as root:
        assert read_tuning(root).choices.graph == "bfloat16"
        assert build_sample_request(root).body == REQUEST
        assert read_independence_record(root / "1") == {"serving_default": TokenLayout()}


def test_invalid_arguments_are_reported(tmp_path, capsys):
    archive = build_archive("dense", tmp_path)
    assert main(["tune", str(archive), "-o", str(archive)]) == 1
    assert "-o" in capsys.readouterr().err
    assert main(["tune", str(get_model("dense")), "-o", str(tmp_path / "a.tar.gz")]) == 1
    assert "`inference-kit package`" in capsys.readouterr().err
    (tmp_path / "row.json").write_text("[[1, 2]]")
    assert run_tune(archive)[0] == 1 and "row.json" in capsys.readouterr().err


@pytest.mark.slow
def test_no_script_stores_no_warm_up_request_that_fails_or_has_effects(tmp_path):
    for name in ("dense", "asserting", "counter", "printing"):
        shutil.copytree(get_model(name), tmp_path / "models" / name)
    archive = tmp_path / "a.tar.gz"
    assert main(["package", str(tmp_path / "models"), "--no-script", "-o", str(archive)]) == 0
    assert [name for name in list_members(archive) if WARM_UP_FILE in name] == [
        f"dense/1/{WARM_UP_FILE}"
    ]


def make_measurement(requests_per_second, latency_ms):
    return Measurement(
        ServingSettings(),
        LoadTestResult(32, 1, latencies=Latencies([latency_ms] * requests_per_second)),
    )


def test_objective_prefers_the_highest_throughput_within_the_latency_limit():
    unlimited, limited = Objective(32, 1), Objective(32, 1, max_latency_ms=50)
    assert unlimited.is_improvement(make_measurement(200, 90), make_measurement(100, 10))
    assert limited.is_improvement(make_measurement(100, 10), make_measurement(200, 90))
    assert not unlimited.is_improvement(make_measurement(101, 10), make_measurement(100, 10))


def test_report_compares_with_no_script():
    result = SearchResult(make_measurement(100, 5), make_measurement(200, 5))
    faster = format_report(replace(result, no_script=make_measurement(500, 2)), Objective(32, 1))
    assert all(text in faster[-1] for text in ("2.50 times", "would lose", "--no-script"))
    slower = format_report(replace(result, no_script=make_measurement(100, 9)), Objective(32, 1))
    assert "not faster" in slower[-1]
