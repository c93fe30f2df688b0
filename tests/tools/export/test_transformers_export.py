"""Tiny models of each architecture, from their directories to their PyTorch predictions."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import requests

from inference_kit.tfs.saved_model.reader import read_signatures
from inference_kit.tfs.saved_model.records import hash_model_files, read_independence_record
from inference_kit.tools.check.model import check_model
from inference_kit.tools.export.environments import PYTORCH, TENSORFLOW
from inference_kit.tools.export.huggingface import tasks
from inference_kit.tools.export.huggingface.architectures import ARCHITECTURES
from inference_kit.tools.export.huggingface.configs import ModelConfigs
from inference_kit.tools.export.transformers_export import (
    ENCODER_REQUIREMENTS,
    REFERENCE_FILE,
    build_tokenizer_json,
)
from inference_kit.tools.local.tfs import run_tfs
from tests.packaging_support import read_members, run_cli

pytestmark = pytest.mark.slow

DIRECT_MODELS = [*ARCHITECTURES, "answers", "cls", "cross-encoder", "dense", "dinov2-embeddings"]
DIRECT_MODELS += ["encoder", "entities", "long-mpnet", "mean", "multi-label", "shards"]
DIRECT_MODELS += ["tanh-gelu", "vit-embeddings"]
TRACED_MODELS = sorted({*tasks.TEXT_TYPES, *tasks.IMAGE_TYPES} - {*ARCHITECTURES})
TRACED_MODELS += ["albert-answers", "quick-gelu", "unlimited-deberta"]
EXPORT_SCRIPT = "make_transformers_exports.py"


@pytest.fixture(scope="module")
def sources(build_once):
    return build_once("transformers-models", PYTORCH, "make_transformers_models.py")


@pytest.fixture(scope="module")
def direct_exports(build_once, sources):
    return build_once(
        "direct-exports", ENCODER_REQUIREMENTS, EXPORT_SCRIPT, sources, "encoder_model"
    )


@pytest.fixture(scope="module")
def traced_exports(build_once, sources):
    return build_once("traced-exports", TENSORFLOW, EXPORT_SCRIPT, sources, "transformers_graph")


def read_reference(export):
    return json.loads((export / "1" / REFERENCE_FILE).read_text())


def read_scores(export):
    cases = read_reference(export)["cases"]
    return [rank["score"] for case in cases for row in case["answers"] for rank in row]


def copy_model(source, destination, **overrides):
    shutil.copytree(source, destination)
    config = json.loads((destination / "config.json").read_text())
    (destination / "config.json").write_text(json.dumps(config | overrides))
    return destination


@pytest.mark.parametrize("name", DIRECT_MODELS + TRACED_MODELS)
def test_export_has_dynamic_axes_and_supported_operations(request, name):
    """The export itself has compared the graph with PyTorch, on a padded batch."""
    is_direct = name in DIRECT_MODELS
    export = request.getfixturevalue("direct_exports" if is_direct else "traced_exports") / name
    for spec in read_signatures(export / "1")["serving_default"].inputs.values():
        assert spec.shape == (-1, -1) or (spec.shape[0], spec.shape[3]) == (-1, 3)
    assert not [finding for finding in check_model(export / "1", "1") if finding.is_fault]
    assert bool(read_independence_record(export / "1")) == is_direct
    assert read_reference(export)["model_hash"] == hash_model_files(export / "1")


@pytest.mark.parametrize("onednn", ["0", "1"])
def test_served_graphs_match_pytorch(sources, direct_exports, onednn):
    """Send the export's sample batch, and batches with left padding, holes and an empty row."""
    directories = {name: direct_exports / name for name in DIRECT_MODELS}
    with run_tfs(directories, {"TF_ENABLE_ONEDNN_OPTS": onednn}) as server:
        for name in DIRECT_MODELS:
            for path in (sources / "records" / name).glob("*.npz"):
                tensors = dict(np.load(path))
                input_specs = read_signatures(directories[name] / "1")["serving_default"].inputs
                zeros = np.zeros_like(tensors.get("input_ids"))
                inputs = {key: tensors.pop(key, zeros).tolist() for key in input_specs}
                url = f"http://127.0.0.1:{server.rest_port}/v1/models/{name}:predict"
                outputs = requests.post(url, json={"inputs": inputs}, timeout=60).json()["outputs"]
                for key, expected in tensors.items():
                    actual = outputs[key] if len(tensors) > 1 else outputs
                    expected = np.nan_to_num(expected)  # NaN marks padding
                    np.testing.assert_allclose(actual, expected, 1e-4, 1e-4, err_msg=str(path))


@pytest.mark.parametrize(
    "name",
    [
        *("answers", "cls", "convnext", "cross-encoder", "dense", "dinov2-embeddings", "entities"),
        *("byte-entities", "multi-label", "split-tokens", "unlimited-deberta"),
    ],
)
def test_endpoint_matches_reference_pipeline(request, tmp_path, capsys, name):
    exports = request.getfixturevalue(
        "traced_exports" if name in TRACED_MODELS else "direct_exports"
    )
    assert run_cli("package", exports / name, "-o", tmp_path / "model.tar.gz") == 0
    assert "samples, within 0.001" in capsys.readouterr().out


def test_package_exports_and_checks_a_model_directory(sources, tmp_path, capsys):
    assert run_cli("package", sources / "mean", "-o", tmp_path / "model.tar.gz") == 0
    assert "samples, within 0.001" in capsys.readouterr().out
    assert not any(
        name.endswith(".safetensors") for name in read_members(tmp_path / "model.tar.gz")
    )


def test_reference_is_independent_of_the_kits_limits(sources):
    def read_cases(name):
        return json.loads((sources / "records" / name / "reference.json").read_text())["cases"]

    # max_position_embeddings is 66 in both, but limits only absolute positions.
    lengths = [
        np.load(sources / "records" / name / "tensors.npz")["input_ids"].shape[1]
        for name in ("unlimited-deberta", "answers")
    ]
    assert lengths[0] > 512 and lengths[1] == 64
    assert read_cases("entities")[0]["answers"][-1][-1]["end"] > 3000
    prompt_names = {case["parameters"]["prompt_name"] for case in read_cases("dense")[1:]}
    assert prompt_names == {"query", "passage"}


def test_check_detects_different_truncation(direct_exports, tmp_path, capsys):
    archive = tmp_path / "model.tar.gz"
    assert run_cli("package", direct_exports / "bert", "--max-length", 20, "-o", archive) == 0
    assert run_cli("check", archive) == 1
    assert "differs from the text-classification pipeline" in capsys.readouterr().out


def test_check_runs_the_pipeline_on_a_users_sample(sources, direct_exports, tmp_path, capsys):
    archive, sample = tmp_path / "model.tar.gz", tmp_path / "sample.json"
    sample.write_text(json.dumps({"instances": ["one text", "and another, longer"]}))
    assert run_cli("package", direct_exports / "bert", "--skip-check", "-o", archive) == 0
    assert run_cli("check", archive, "--sample", sample, "--reference", sources / "bert") == 0
    assert "on 2 samples" in capsys.readouterr().out
    assert run_cli("check", archive, "--reference", sources / "electra") == 1


def test_tokenizer_config_overrides_tokenizer_json(sources, tmp_path):
    directory = copy_model(sources / "bert", tmp_path / "model")
    content = json.loads((directory / "tokenizer.json").read_text())
    content["normalizer"]["lowercase"] = False
    (directory / "tokenizer.json").write_text(json.dumps(content))
    assert (
        json.loads(build_tokenizer_json(ModelConfigs(directory), print))["normalizer"]["lowercase"]
        is True
    )


def test_tensorflow_weights_give_the_same_predictions(direct_exports, traced_exports, tmp_path):
    source = traced_exports / "tensorflow-weights"
    paths = sorted(source.iterdir())
    assert run_cli("export", source / "tf_model.h5", "-o", tmp_path) == 0
    np.testing.assert_allclose(
        read_scores(tmp_path), read_scores(direct_exports / "bert"), atol=1e-5
    )
    assert sorted(source.iterdir()) == paths


def test_pickle_is_loaded_only_with_trust_code(sources, tmp_path, capsys):
    assert run_cli("export", sources / "pickled", "-o", tmp_path / "export") == 1
    assert "--trust-code" in capsys.readouterr().err
    assert not (tmp_path / "export").exists()
    assert run_cli("export", sources / "pickled", "-o", tmp_path / "export", "--trust-code") == 0
    content = json.loads((tmp_path / "export/1/assets.extra/tokenizer.json").read_text())
    assert list(content["model"]["vocab"]) == (sources / "pickled/vocab.txt").read_text().split()


def test_missing_weights_are_rejected(sources, tmp_path, capsys):
    architectures = ["MPNetForSequenceClassification"]
    directory = copy_model(sources / "encoder", tmp_path / "model", architectures=architectures)
    assert run_cli("export", directory, "-o", tmp_path / "export") == 1
    assert "would be random: 'classifier." in capsys.readouterr().err


def test_export_that_differs_from_pytorch_is_rejected(sources, run_script, tmp_path, capfd):
    copy_model(sources / "bert", tmp_path / "bert", hidden_act="relu")
    shutil.copytree(sources / "records/bert", tmp_path / "records/bert")
    with pytest.raises(subprocess.CalledProcessError):
        run_script(ENCODER_REQUIREMENTS, EXPORT_SCRIPT, tmp_path / "out", tmp_path, "encoder_model")
    assert "differs from the source model" in capfd.readouterr().err
