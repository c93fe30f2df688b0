"""`inference_kit.testing`, as users test their scripts with it."""

import subprocess
import sys

import numpy as np
import pytest

import inference_kit as ik
from inference_kit.testing import Endpoint, Model

SCRIPT = """
import inference_kit as ik
from constants import OFFSET

handler = ik.make_handler(lambda inputs: inputs["x"] + OFFSET)
"""
HELPER_SCRIPT = """
import inference_kit as ik
from helpers import FACTOR

def postprocess(outputs):
    import helpers
    return outputs["y"] * (10 * FACTOR + helpers.FACTOR)

handler = ik.make_handler(postprocess=postprocess)
"""
TEST = """
import sys
from inference_kit.testing import Endpoint, Model

model = Model(lambda x: {"y": 2 * x}, inputs={"x": ("float32", (-1, 2))})
response = Endpoint("code/inference.py", model).invoke({"instances": [[1, 2]]})
assert response.json == {"predictions": [[22, 24]]}
assert model.calls[0]["x"].dtype == "float32"
assert "tensorflow" not in sys.modules
"""


def test_script_runs_without_server_or_tensorflow(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/inference.py").write_text(SCRIPT)
    (tmp_path / "code/constants.py").write_text("OFFSET = 10")
    process = subprocess.run([sys.executable, "-c", TEST], cwd=tmp_path, capture_output=True)
    assert process.returncode == 0, process.stderr


def test_signature_is_read_from_a_saved_model(models):
    model = Model(lambda x: {"y": x}, saved_model=models / "echo_int8")
    endpoint = Endpoint(ik.handler, model)
    assert endpoint.invoke(np.array([[1, 2]]), accept="application/x-npy").arrays.dtype == np.int8
    assert "300" in endpoint.invoke([[1, 300]]).error


def test_reading_an_error_response_fails_with_its_message():
    response = Endpoint(ik.handler, Model(lambda x: {"y": x}, {"x": "int32"})).invoke({"z": 1})
    with pytest.raises(AssertionError, match=r"400.*'z'"):
        _ = response.json


@pytest.mark.parametrize("helper_path", ["helpers.py", "helpers/__init__.py"])
def test_endpoints_keep_their_own_helper_modules(tmp_path, helper_path):
    endpoints = []
    for factor in (2, 3):
        directory = tmp_path / str(factor)
        (directory / helper_path).parent.mkdir(parents=True)
        (directory / helper_path).write_text(f"FACTOR = {factor}")
        (directory / "inference.py").write_text(HELPER_SCRIPT)
        endpoints.append(Endpoint(directory, Model(lambda x: {"y": x}, {"x": "int32"})))
    actual = [endpoint.invoke({"instances": [1]}).json["predictions"] for endpoint in endpoints]
    assert actual == [[22], [33]]
    assert "helpers" not in sys.modules
