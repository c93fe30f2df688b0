import tracemalloc
from dataclasses import replace

import pytest

from inference_kit.errors import UsageError
from inference_kit.tensors.protos import wire
from inference_kit.tfs.saved_model.layout import find_models
from inference_kit.tfs.saved_model.reader import add_graph_analysis, read_signatures
from tests.packaging_support import create_files, get_exported_models

FEATURES = {
    "age": ("float32", (), None, True),
    "city": ("string", (), "Zürich", False),
    "grid": ("int64", (2, 2), [[1, 2], [3, 3]], False),
    "rates": ("float32", (3,), [0.5, 0.5, 0.5], False),
    "tags": ("string", None, None, False),
}
RAW_OPS = {"age": FEATURES["age"], "tags": FEATURES["tags"], "n": ("int64", (), 7, False)}
ONLY_IN_V2 = {
    "clicks": ("int64", None, None, False),
    "held": ("float32", (), None, False),
    "captured": ("float32", (), 3.0, False),
}


def read_default_signature(name):
    return read_signatures(get_exported_models() / name / "1")["serving_default"]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("parse_v1", FEATURES),
        ("parse_loop", FEATURES),
        ("parse_loop_v1", FEATURES),
        ("parse_old", RAW_OPS),
        ("parse_single", RAW_OPS),
        ("parse_v2", FEATURES | ONLY_IN_V2),
    ],
)
def test_features_come_from_the_parser_that_the_input_feeds(model, expected):
    signature = read_default_signature(model)
    assert signature.example_input == "examples"
    actual = {
        n: (f.dtype.name, f.shape, f.default, f.required) for n, f in signature.features.items()
    }
    assert actual == expected


def test_ragged_and_sparse_components_are_grouped():
    signature = read_default_signature("composite")
    words, counts = signature.composites["words"], signature.composites["counts"]
    assert (words.kind, words.parts) == ("ragged", ("words", "words_1", "words_2"))
    assert (counts.kind, counts.shape) == ("sparse", (-1, 3))
    assert [signature.inputs[part].shape for part in counts.parts] == [(-1, 2), (-1,), (2,)]


def test_details_are_added_to_a_servers_signatures():
    expected = read_default_signature("parse_v2")
    reported = {"serving_default": replace(expected, example_input=None, features={})}
    assert add_graph_analysis(reported, get_exported_models() / "parse_v2/1") == {
        "serving_default": expected
    }


def test_the_weights_of_a_frozen_graph_are_not_loaded(tmp_path):
    ((_, graph),) = [
        field
        for field in wire.iterate_fields(
            memoryview((get_exported_models() / "parse_v1/1/saved_model.pb").read_bytes())
        )
        if field[0] == 2
    ]
    node = (
        wire.encode_field(1, b"weights")
        + wire.encode_field(2, b"Const")
        + wire.encode_field(4, bytes(50 << 20))
    )
    create_files(
        tmp_path,
        {
            "saved_model.pb": wire.encode_field(
                2, bytes(graph) + wire.encode_field(2, wire.encode_field(1, node))
            )
        },
    )
    tracemalloc.start()
    features = read_signatures(tmp_path)["serving_default"].features
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert features.keys() == FEATURES.keys()
    assert peak < 2 << 20


@pytest.mark.parametrize(
    "content", [b"", b"version https://git-lfs.github.com/spec/v1\n", b"\x10\x01"]
)
def test_invalid_graph_file_is_reported(tmp_path, content):
    with pytest.raises(UsageError, match="no SavedModel"):
        read_signatures(create_files(tmp_path, {"saved_model.pb": content}))


def test_graph_without_the_serve_tag_is_rejected():
    with pytest.raises(UsageError, match="tags are 'train'"):
        read_default_signature("train_only")


def test_model_discovery_matches_the_container(tmp_path):
    names = ["007", "export/Servo/12", "export/Servo/3", "loose", "a/v1"]
    create_files(tmp_path, {f"{name}/saved_model.pb": "" for name in names})
    (tmp_path / "a/loop").symlink_to(tmp_path)
    actual = {name: list(versions) for name, versions in find_models(tmp_path).items()}
    assert actual == {"Servo": [3, 12], "model": [7]}
