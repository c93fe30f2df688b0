import base64
import json

import pytest

from inference_kit.tools.archive.sample import (
    STORED_SAMPLE_PREFIX,
    build_sample_request,
    build_sample_requests,
)
from tests.packaging_support import create_files, get_exported_models

IMPORTS = "import numpy as np\nimport inference_kit as ik\n"


def create_root(directory, script):
    return create_files(
        directory, {"1": get_exported_models() / "tf1/1", "code/inference.py": IMPORTS + script}
    )


def get_request_inputs(directory, script):
    return json.loads(build_sample_request(create_root(directory, script)).body)["inputs"]


@pytest.mark.parametrize(
    "script",
    [
        "handler = ik.make_handler(f, request_inputs={'q': str, 'n': (np.int32, (None, 3))})",
        "IN = dict(q=str, n=('int32', [-1, 3]))\nhandler = ik.make_handler(f, request_inputs=IN)",
        "options = dict(request_inputs={'q': str, 'n': (int, (-1, 3))})\n"
        "def handler(data, context): ik.input_handler(data, context, **options)",
    ],
)
def test_a_synthetic_request_has_the_declared_request_inputs(tmp_path, script):
    inputs = get_request_inputs(tmp_path, script)
    assert inputs["q"] == ["some text"] * 2
    assert [[type(value) for value in row] for row in inputs["n"]] == [[int] * 3] * 2


@pytest.mark.parametrize(
    ("imports", "name", "magic"),
    [("", "image", b"\xff\xd8"), ("import PIL\n", "f", b"\xff\xd8"), ("", "audio", b"RIFF")],
)
def test_a_bytes_input_gets_a_file_of_the_probable_format(tmp_path, imports, name, magic):
    script = f"{imports}handler = ik.make_handler(f, request_inputs={{{name!r}: bytes}})"
    assert base64.b64decode(get_request_inputs(tmp_path, script)[0]["b64"]).startswith(magic)


def test_a_stored_sample_has_priority_over_a_synthetic_one(tmp_path):
    root = create_files(
        create_root(tmp_path, "handler = ik.handler"), {f"{STORED_SAMPLE_PREFIX}.csv": "1,2,3,4"}
    )
    sample = build_sample_request(root)
    assert (sample.body, sample.content_type, sample.inputs) == (b"1,2,3,4", "text/csv", None)


def test_one_request_per_model_without_a_default(tmp_path):
    root = create_files(
        tmp_path, {"a": get_exported_models() / "tf1", "b": get_exported_models() / "bert"}
    )
    routes = [(sample.model, sample.needs_model_name) for sample in build_sample_requests(root)]
    assert routes == [("a", True), ("b", True)]
    sample = build_sample_request(root, {"SAGEMAKER_TFS_DEFAULT_MODEL_NAME": "b"})
    assert (sample.model, sample.needs_model_name, len(sample.inputs)) == ("b", False, 3)


def test_separate_pictures_option_gets_image_files(tmp_path):
    script = "def handler(data, context): ik.input_handler(data, context, separate_pictures=True)"
    assert base64.b64decode(get_request_inputs(tmp_path, script)[1]["b64"]).startswith(b"\xff\xd8")
