import json
import shutil

import pytest

from tests.packaging_support import (
    create_files,
    create_manual_archive,
    get_exported_models,
    run_cli,
)


def run_inspect(capsys, model):
    assert run_cli("inspect", model, "--json") == 0
    return json.loads(capsys.readouterr().out)["models"]


def test_every_model_layout_is_read(tmp_path, capsys):
    one = get_exported_models() / "tf1/1"
    cases = [
        (one, {"model": [1]}),
        (one / "saved_model.pb", {"model": [1]}),
        (shutil.copytree(one, tmp_path / "plain"), {"model": [1]}),
        (create_files(tmp_path / "versions", {"3": one, "010": one}), {"model": [3, 10]}),
        (create_files(tmp_path / "models", {"a": one, "b/2": one}), {"a": [1], "b": [2]}),
        (create_manual_archive(tmp_path, {".": one}), {"model": [1]}),
    ]
    for model, expected in cases:
        assert {name: m["versions"] for name, m in run_inspect(capsys, model).items()} == expected


@pytest.mark.parametrize(
    ("model", "text"),
    [
        ("five_tokens", "frozen at 5 tokens"),
        ("keras", "--pixels"),
        ("unshown", "row splits [0, 2, 3]"),
        ("parse_v2", "feature city string [] default 'Zürich'"),
        ("composite", "sparse counts float32 [-1, 3] send nested lists"),
    ],
)
def test_the_table_and_its_warnings(capsys, model, text):
    assert run_cli("inspect", get_exported_models() / model) == 0
    assert text in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("name", ["net.keras", "net.H5"])
def test_a_malformed_keras_file_is_named(tmp_path, capsys, name):
    (tmp_path / name).write_bytes(b"version https://git-lfs")
    assert run_cli("inspect", tmp_path / name) == 1
    assert f"{name} is corrupt or is no Keras file" in capsys.readouterr().err
