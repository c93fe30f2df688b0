import json
import shutil

import numpy as np
import pytest

from inference_kit.tfs.saved_model.reader import (
    prefers_onednn,
    read_operation_names,
    read_signatures,
)
from inference_kit.tfs.saved_model.records import TokenLayout, write_independence_record
from inference_kit.tools import model_records
from inference_kit.tools.check.model import check_model
from inference_kit.tools.comparison import compare_outputs
from inference_kit.tools.files import list_files, stage_files
from inference_kit.tools.local.probes import Probe
from inference_kit.tools.local.tfs import serve_models
from inference_kit.tools.optimize import prepare_models, rewriting
from tests.tools.optimize.models import get_model


def prepare_model(source, tmp_path, **options):
    """Return the prepared version directory, and the notes."""
    notes = []
    files = prepare_models(list_files(source), tmp_path / "temporary", notes.append, **options)
    stage_files(files, tmp_path / "prepared" / source.name)
    return tmp_path / "prepared" / source.name / "1", notes


def read_files(root):
    return {name: path.read_bytes() for name, path in list_files(root).items() if path.is_file()}


def predict_all(root, names, onednn):
    outputs = {}
    with serve_models(root, {"TF_ENABLE_ONEDNN_OPTS": onednn}) as server:
        for name in names:
            signature = read_signatures(root / name / "1")["serving_default"]
            random = np.random.default_rng(0)
            inputs = {
                key: random.normal(size=(3, *spec.shape[1:])).astype("f4")
                for key, spec in sorted(signature.inputs.items())
            }
            probe = Probe(name, root / name / "1", signature, inputs)
            outputs[name] = probe.fetch_outputs(server.grpc_port)
    return outputs


def test_keras_cnn_is_frozen_and_keeps_its_records_and_batching_proof(tmp_path):
    source = shutil.copytree(get_model("keras_cnn"), tmp_path / "keras_cnn")
    model_records.write_record(source / "1", model_records.REFERENCE_RECORD, {"cases": []})
    write_independence_record(source / "1", {})
    columns = {"columns": {"serving_default": ["a"]}}
    model_records.write_record(source / "1", "assets.extra/inference-kit-columns.json", columns)
    source_files = read_files(source)
    directory, (note,) = prepare_model(source, tmp_path)
    assert "Froze" in note and not (directory / "variables").exists()
    assert read_operation_names(directory).isdisjoint({"Mul", "Rsqrt", "VarHandleOp"})
    assert (
        model_records.read_valid_records(directory)[model_records.REFERENCE_RECORD]["cases"] == []
    )
    assert not list(check_model(directory, "1")) and not model_records.find_stale_records(directory)
    assert source_files == read_files(source)
    assert prepare_model(directory.parent, tmp_path / "again")[1] == []
    assert read_signatures(directory)["serving_default"].has_independent_rows
    assert prefers_onednn(directory)


@pytest.mark.slow
def test_frozen_models_match_their_originals_on_the_server_with_onednn(tmp_path):
    names = ("two_inputs", "layer_norm", "asset_table")
    for name in names:
        shutil.copytree(get_model(name), tmp_path / "original" / name)
        directory, (note,) = prepare_model(get_model(name), tmp_path)
        shutil.rmtree(tmp_path / "temporary")
        assert "Froze" in note and "FusedBatchNormV3" not in read_operation_names(directory)
        assert not list(check_model(directory, name))
    expected = predict_all(tmp_path / "original", names, onednn="0")
    actual = predict_all(tmp_path / "prepared", names, onednn="1")
    assert [compare_outputs(actual[name], expected[name]) for name in names] == [None] * 3


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("conv_counter", "state"),
        ("keras_cnn", "the limit is 100"),
        pytest.param("mutable_table", "MutableHashTable", marks=pytest.mark.slow),
    ],
)
def test_model_that_cannot_be_frozen_is_unchanged(tmp_path, monkeypatch, name, reason):
    if name == "keras_cnn":
        monkeypatch.setattr(rewriting, "_MAX_MODEL_BYTES", 100)
    directory, (note,) = prepare_model(get_model(name), tmp_path)
    assert "was not frozen" in note and reason in note
    assert read_files(directory.parent) == read_files(get_model(name))


@pytest.mark.parametrize(("name", "optimize"), [("dense", True), ("keras_cnn", False)])
def test_other_models_are_not_copied_or_rewritten(tmp_path, name, optimize):
    files = list_files(get_model(name))
    assert prepare_models(files, tmp_path, pytest.fail, optimize) == files
    assert not any(tmp_path.iterdir())


def test_image_encoder_is_not_frozen(tmp_path):
    source = shutil.copytree(get_model("keras_cnn"), tmp_path / "model")
    write_independence_record(source / "1", {"serving_default": TokenLayout()})
    assert prepare_models(list_files(source), tmp_path, pytest.fail) == list_files(source)


def test_stale_records_are_dropped_and_unhashed_ones_are_preserved(tmp_path):
    source = shutil.copytree(get_model("dense"), tmp_path / "model")
    for name in (model_records.TUNING_RECORD, model_records.RANDOM_OPS_RECORD):
        model_records.write_record(source / "1", name, {})
    (source / "1" / model_records.REFERENCE_RECORD).write_text(json.dumps({"cases": []}))
    shutil.copytree(get_model("centered"), source, dirs_exist_ok=True)
    directory, notes = prepare_model(source, tmp_path)
    assert [path.name for path in (directory / "assets.extra").iterdir()] == ["reference.json"]
    assert len(notes) == 2 and all("It was dropped" in note for note in notes)


def test_allow_random_is_stored_with_the_model(tmp_path):
    directory, _ = prepare_model(get_model("augmented"), tmp_path, allow_random=True)
    assert not list(check_model(directory, "1"))
    (directory / "assets/new.txt").write_text("changes the model's hash")
    assert [finding.rule for finding in check_model(directory, "1")] == ["random-op"]
