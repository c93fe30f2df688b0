"""The scripts in the manuals of 0.1.0 and 0.2.0, verbatim, return their documented responses.

The scripts that both manuals show are under v0.1.0.
"""

import runpy
from pathlib import Path

import numpy as np
import pytest

from inference_kit.testing import Endpoint, Model
from tests.calling import encode_image

SCRIPTS = Path(__file__).with_name("scripts")
ROWS = np.repeat(np.float32([[0], [1]]), 30, axis=1)
TOKENS = {"input_ids": [10000, 0], "attention_mask": [1, 0], "token_type_ids": [0, 0]}
BLACK_JPEG = encode_image(np.zeros((8, 16, 3), "u1"), "JPEG")


def load_handler(name):
    return runpy.run_path(SCRIPTS / f"{name}.py")["handler"]


@pytest.mark.parametrize(
    ("script", "model", "body", "expected"),
    [
        ("v0.1.0/one_line", "tabular", ROWS[:1], {"predictions": [[0.5]]}),
        ("v0.1.0/request_inputs", "echo_ids", ["ab c", "d"], {"predictions": [[2, 1], [1, 0]]}),
        ("v0.1.0/ranks", "tabular", ROWS[::-1], {"predictions": [1, 0]}),
        ("v0.1.0/custom_response", "tabular", ROWS, {"churn": [False, True]}),
        ("v0.1.0/hooks", "tabular", ROWS, {"predictions": [False, True]}),
        ("v0.2.0/request_inputs", "echo_ids", ["two words", "a bb"], {"predictions": [8, 3]}),
        ("v0.2.0/mean_pooling", "encoder", TOKENS, {"predictions": [[-1.0, -0.997]]}),
        ("v0.2.0/threshold", "tabular", ROWS, {"predictions": [[False], [True]]}),
        ("v0.2.0/two_calls", "echo_int32", [[1, 2]], {"predictions": [[10, 20]]}),
    ],
)
def test_script_returns_documented_response(call_tfs, script, model, body, expected):
    assert call_tfs(model, body, handler=load_handler(script)).json == expected


def test_top_k_script(call_tfs):
    response = call_tfs(
        "classifier", BLACK_JPEG, "image/jpeg", handler=load_handler("v0.1.0/top_k")
    )
    assert response.predictions[0]["classes"] == [0, 1, 2, 3, 4]


def test_reject_script(call_tfs):
    request = "name,age\nAda,36\nBob,360\nCy,2\n", "text/csv", "application/jsonlines"
    assert call_tfs("mixed", *request, handler=load_handler("v0.2.0/reject")).lines == [
        '{"predictions":[{"greeting":"hi Ada","months":432.0}]}',
        '{"error":"Nobody is that old."}',
        '{"predictions":[{"greeting":"hi Cy","months":24.0}]}',
    ]


def test_bounding_box_script():
    model = Model(
        lambda input: {"detection_boxes": [[[0.0, 0.0, 1.0, 1.0]]]},
        {"input": ("uint8", (-1, -1, -1, 3))},
    )
    response = Endpoint(SCRIPTS / "v0.2.0/boxes.py", model).invoke(BLACK_JPEG, "image/jpeg")
    assert response.json == {"predictions": [[[0, 0, 16, 8]]]}
