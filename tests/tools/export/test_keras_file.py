"""Files of Keras 2 and 3, from the file to an endpoint's predictions."""

import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from inference_kit import Client
from inference_kit.codecs import media
from inference_kit.tfs.saved_model.reader import read_signatures
from inference_kit.tools import targets
from inference_kit.tools.archive.staging import stage_model
from inference_kit.tools.archive.tarball import unpack_archive
from inference_kit.tools.codegen.settings import ScriptSettings
from inference_kit.tools.local.endpoint import run_endpoint
from inference_kit.tools.operations import find_unsupported_operations, read_graph_requirements
from tests.model_cache import export_models
from tests.packaging_support import create_files, run_cli
from tests.serving import invoke_endpoint

pytestmark = pytest.mark.slow

CUSTOM_OBJECTS = """
import keras
import tensorflow as tf
import tensorflow.keras.backend as K
from keras.layers import Layer as KerasLayer
from tensorflow import keras as tf_keras
from tensorflow.keras.layers import Layer

SCALE = 3.0
bases = [KerasLayer, Layer, keras.layers.Layer, tf.keras.layers.Layer, tf_keras.layers.Layer]
if keras.__version__.startswith("2"):
    from tensorflow.python.keras.engine.base_layer import Layer
for index, base in enumerate([*bases, Layer]):
    globals()[f"Twice{index}"] = type(f"Twice{index}", (base,), {"call": lambda self, x: 2 * x})
"""
# File -> whether it needs --custom-objects, and whether it needs --trust-code.
RECORDED_CASES = {
    "2/lstm.h5": (False, False),
    "2/grouped.keras": (False, False),
    "2/custom.keras": (True, False),
    "2/lambda.h5": (True, True),
    "3/grouped.keras": (False, False),
    "3/increment.h5": (False, True),
    "3/lambda.keras": (True, True),
}
MULTI_OUTPUT_CASES = ("2/output_dict.h5", "3/output_list.keras")


@pytest.fixture(scope="module")
def files():
    return export_models(Path(__file__).with_name("make_keras_files.py"))


def load_recording(path):
    inputs = dict(np.load(f"{path}.npz"))
    return inputs, inputs.pop("expected")


def test_exports_predict_as_keras_did(files, tmp_path):
    custom_objects = create_files(tmp_path, {"layers.py": CUSTOM_OBJECTS}) / "layers.py"
    for index, (name, (is_custom, has_code)) in enumerate(RECORDED_CASES.items()):
        flags = ["--custom-objects", custom_objects] * is_custom + ["--trust-code"] * has_code
        assert run_cli("export", files / name, "-o", tmp_path / f"models/m{index}", *flags) == 0
        requirements = read_graph_requirements(tmp_path / f"models/m{index}/1")
        assert not find_unsupported_operations(requirements, targets.get_target("2.19"))
        assert not requirements.requires_xla and not requirements.unrestored_variables
        assert read_signatures(tmp_path / f"models/m{index}/1")["serving_default"].is_stateless
    lstm = read_signatures(tmp_path / "models/m0/1")["serving_default"]
    assert lstm.inputs["x"].shape == (-1, -1)
    assert load_recording(files / "2/lambda.h5")[1].tolist() == [[-3 * 64, -6 * 64]]
    with stage_model(tmp_path / "models") as root, run_endpoint(root) as endpoint:
        for index, name in enumerate(RECORDED_CASES):
            inputs, expected = load_recording(files / name)
            actual = Client(endpoint.url, model=f"m{index}").predict(inputs)
            np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_outputs_keep_the_models_order_and_mixed_precision_runs_in_float32(files, tmp_path):
    for index, name in enumerate(MULTI_OUTPUT_CASES):
        assert run_cli("export", files / name, "-o", tmp_path / f"models/m{index}") == 0
    with stage_model(tmp_path / "models") as root, run_endpoint(root) as endpoint:
        for index in range(len(MULTI_OUTPUT_CASES)):
            headers = {"Content_Type": "text/csv", "Accept": "text/csv"}
            # Neither 16-bit type can represent 10001.
            response = invoke_endpoint(endpoint.url, "10001", f"tfs-model-name=m{index}", **headers)
            assert response.text.strip() == "10001.0,20002.0,30003.0"


def test_a_table_with_missing_values_scores_equally_in_all_formats(files):
    _, expected = load_recording(files / "3/table.keras")
    text = "id,Model Year,city\n7,1,Oslo\n8,2,\n9,NA,Zürich\n"
    frame = pd.read_csv(io.StringIO(text))
    settings = ScriptSettings(options={"missing": float("nan")})
    with stage_model(files / "3/table.keras", settings) as root, run_endpoint(root) as endpoint:
        results = [
            invoke_endpoint(endpoint.url, body, Content_Type=content_type).json()["predictions"]
            for content_type, body in (
                ("text/csv", text.encode()),
                (media.PARQUET, frame.to_parquet()),
            )
        ]
        results.append(Client(endpoint.url).predict(frame))
    for actual in results:
        np.testing.assert_allclose(np.ravel(actual), expected.ravel(), atol=1e-6)


def test_package_accepts_the_export_flags(files, tmp_path):
    flags = [
        "--custom-objects",
        create_files(tmp_path, {"layers.py": CUSTOM_OBJECTS}) / "layers.py",
    ]
    archive = tmp_path / "model.tar.gz"
    assert run_cli("package", files / "3/custom.keras", *flags, "--trust-code", "-o", archive) == 0
    unpack_archive(archive, tmp_path / "root")
    assert read_signatures(tmp_path / "root/1")["serving_default"].inputs["x"].shape == (-1, 2)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("2/lambda.h5", [], "Lambda layer 'lambda', and loading it would run"),
        ("3/lambda.keras", ["--trust-code"], "not saved with the model: 'K'"),
        ("3/custom.keras", ["--trust-code"], "--custom-objects"),
        ("3/divided.h5", [], "operations outside layers"),
        ("3/weights.h5", [], "weights and no model"),
    ],
)
def test_an_unloadable_file_is_rejected_with_the_cause(
    files, tmp_path, capsys, name, flags, message
):
    assert run_cli("package", files / name, "-o", tmp_path / "model.tar.gz", *flags) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_hdf5_with_a_keras_suffix_is_read_and_an_export_is_never_replaced(files, tmp_path, capsys):
    path = shutil.copy(files / "2/divided.h5", tmp_path / "saved by 2.11.keras")
    assert run_cli("export", path, "-o", tmp_path / "export") == 0
    assert run_cli("export", path, "-o", tmp_path / "export") == 1
    assert "exists already" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "export").iterdir()] == ["1"]
