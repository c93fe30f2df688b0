"""The model hash, and the records in assets.extra."""

import json
import shutil

import pytest

from inference_kit.errors import UsageError
from inference_kit.tfs.saved_model import records
from inference_kit.tfs.saved_model.reader import prefers_onednn, read_signatures
from inference_kit.tfs.saved_model.records import TokenLayout

LAYOUTS = {"batch_mean": TokenLayout(("x",), ("output_0",)), "random": TokenLayout()}


@pytest.fixture
def version_directory(graph_directory, tmp_path):
    directory = shutil.copytree(graph_directory / "dependent", tmp_path / "1")
    records.write_independence_record(directory, LAYOUTS)
    return directory


def append_bytes(path):
    path.parent.mkdir(exist_ok=True)
    with path.open("ab") as file:
        file.write(b"\x08\x01")  # a valid field of the SavedModel message


def test_stored_record_keeps_its_format(version_directory):
    path = version_directory / "assets.extra/inference-kit-independence.json"
    record = json.loads(path.read_text())
    assert record["model_hash"] == records.hash_model_files(version_directory)
    assert record["signatures"]["batch_mean"] == {"inputs": ["x"], "outputs": ["output_0"]}


def test_record_applies_only_to_named_signatures_without_effects(version_directory):
    signatures = read_signatures(version_directory)
    assert [name for name in signatures if signatures[name].has_independent_rows] == ["batch_mean"]
    assert signatures["batch_mean"].token_layout == LAYOUTS["batch_mean"]
    assert signatures["random"].token_layout is None
    assert prefers_onednn(version_directory)


@pytest.mark.parametrize("name", ["saved_model.pb", "variables/variables.index", "assets/vocab"])
def test_record_is_dropped_when_a_model_file_changes(version_directory, name, caplog):
    assert records.read_independence_record(version_directory) == LAYOUTS
    append_bytes(version_directory / name)
    assert not read_signatures(version_directory)["batch_mean"].has_independent_rows
    assert "files have changed" in caplog.text
    assert not prefers_onednn(version_directory)


@pytest.mark.parametrize(
    "name", ["assets.extra/notes", "fingerprint.pb", "variables/variables.data-00000-of-00001"]
)
def test_hash_ignores_extra_assets_and_data_shards(version_directory, name):
    append_bytes(version_directory / name)
    assert records.read_independence_record(version_directory) == LAYOUTS


def test_variables_index_changes_with_the_weights(tmp_path):
    import tensorflow as tf

    indices = set()
    for value in (1.0, 2.0):
        tf.train.Checkpoint(weight=tf.Variable(value)).write(str(tmp_path / "variables"))
        indices.add((tmp_path / "variables.index").read_bytes())
    assert len(indices) == 2


@pytest.mark.parametrize("text", ["", "[]", "{}"])
def test_malformed_record_is_an_error(version_directory, text):
    (version_directory / records.INDEPENDENCE_FILE).write_text(text)
    with pytest.raises(UsageError, match=r"independence\.json is malformed"):
        read_signatures(version_directory)


def test_column_names_apply_until_the_model_changes(version_directory):
    path = version_directory / "assets.extra/inference-kit-columns.json"
    path.write_text(
        json.dumps(
            {
                "columns": {"total": list("abcd")},
                "model_hash": records.hash_model_files(version_directory),
            }
        )
    )
    signatures = read_signatures(version_directory)
    assert (signatures["total"].column_names, signatures["cumsum"].column_names) == ((*"abcd",), ())
    append_bytes(version_directory / "saved_model.pb")
    assert read_signatures(version_directory)["total"].column_names == ()
