"""The serializers, in each real SDK, against the local endpoint's runtime API."""

import re

import pytest
from PIL import Image

from inference_kit.tools.archive.staging import stage_model
from inference_kit.tools.local.endpoint import run_endpoint
from tests.sdk_environments import ROOT, run_sdk_script

pytestmark = pytest.mark.slow

CALLS = {
    "v2": """
from sagemaker.tensorflow import TensorFlowPredictor
def call(model, data):
    codecs = {"serializer": Serializer(), "deserializer": Deserializer()}
    return TensorFlowPredictor("shop", model_name=model, **codecs).predict(data)
""",
    "v3": """
from sagemaker.core.resources import Endpoint
def call(model, data):
    endpoint = Endpoint(endpoint_name="shop")
    endpoint.serializer, endpoint.deserializer = Serializer(), Deserializer()
    types = {"content_type": Serializer.CONTENT_TYPE, "accept": Deserializer.ACCEPT}
    return endpoint.invoke(data, custom_attributes=f"tfs-model-name={model}", **types).body
""",
}
CHECKS = """
frame = np.arange(6, dtype=np.float16).reshape(3, 2)
np.testing.assert_array_equal(call("echo_float16", frame), frame, strict=True)
names = ("input_ids", "attention_mask", "token_type_ids")
outputs = call("encoder", {name: np.ones((2, 5), np.int64) for name in names})
assert outputs["last_hidden_state"].shape == (2, 5, 768)
assert outputs["pooler_output"].shape == (2, 768)
assert call("mixed", {"name": ["a"], "age": np.ones(1)})["greeting"].tolist() == ["hi a"]
assert call("echo_pixels", Path("red.png")).tolist() == [[[[255, 0, 0]]]]
assert call("echo_pixels", [Path("red.png"), Path("red.png")]).shape == (2, 1, 1, 3)
try:
    call("tabular", np.ones((1, 31)))
except Exception as error:
    assert type(error).__name__ == "ModelError" and "features" in str(error), error
else:
    raise AssertionError("a wrong shape was accepted")
"""


@pytest.mark.parametrize("version", CALLS)
def test_arrays_dicts_text_and_images(version, url, tmp_path):
    Image.new("RGB", (1, 1), "red").save(tmp_path / "red.png")
    imports = "from pathlib import Path\nimport numpy as np\n"
    imports += "from inference_kit.sdk import Deserializer, Serializer\n"
    run_sdk_script(version, url, imports + CALLS[version] + CHECKS, tmp_path)


def test_documented_examples(models, tmp_path):
    page = (ROOT / "docs/client.md").read_text()
    examples = dict(re.findall(r"```python\n# SDK (v\d)\n(.*?)```", page, re.S))
    assert list(examples) == ["v2", "v3"]
    check = "assert scores.tolist() == [[601.5], [902.0]], scores\n"
    # v3 sends no Content-Type or Accept by default, and that must also work.
    headerless_check = (
        "assert endpoint.invoke({'height': [1], 'weight': [2]}).body.tolist() == [[21]]"
    )
    with stage_model(models / "one_input_per_column") as root, run_endpoint(root) as endpoint:
        run_sdk_script("v2", endpoint.url, examples["v2"] + check, tmp_path)
        run_sdk_script("v3", endpoint.url, examples["v3"] + check + headerless_check, tmp_path)
