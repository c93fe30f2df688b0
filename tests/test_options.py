import re
from dataclasses import fields
from pathlib import Path
from typing import get_type_hints

import numpy as np
import pytest

import inference_kit as ik
from inference_kit.options import OptionKeywords, Options, parse_environment_options

INVALID_VALUES = {
    "pixel": ["0-1"],
    "pixels": ["01", ["0-1"]],
    "timeout": [0, "5", True, float("nan")],
    "image_size": [224, (224,), (0, 5), ("2", "2"), (2.5, 2), "ab"],
    "resize_to": [0, 2.5, (1, 2, 3)],
    "error_lines": ["false", None],
    "exif": ["no"],
    "fast_jpeg": ["auto"],
    "loose_shapes": ["False"],
    "header": ["true"],
    "group_by_length": [32],
    "model": [1],
    "version": ["1", True, -1],
    "outputs": ["scores", [1]],
    "columns": ["a,b", [0, 1]],
    "max_batch_size": ["32", -1, 1.5],
    "max_bytes": [None],
    "pad_value": [[0], {"x": [0]}],
    "missing": [[0]],
    "request_inputs": [["text"], {"request_inputs": "text"}, {"request_inputs": (str,)}],
    "parameters": [["top_k"], {"top_k": 5}, {"top_k": ()}],
    "mean": ["0.5", (0.5,) * 5],
    "std": [0, np.inf],
    "preprocess": [{"pixels": "0-1"}],
}


def test_keywords_match_the_options():
    assert get_type_hints(OptionKeywords) == get_type_hints(Options)


@pytest.mark.parametrize(
    ("name", "value"), [(name, v) for name, values in INVALID_VALUES.items() for v in values]
)
def test_invalid_option_is_rejected_by_make_handler(name, value):
    with pytest.raises(ik.KitError, match=name):
        ik.make_handler(**{"pixels": "0-1", name: value})


@pytest.mark.parametrize("field", fields(Options), ids=lambda field: field.name)
def test_every_option_is_validated_and_documented(field):
    with pytest.raises(ik.KitError, match=field.name):
        Options(**{field.name: object()})
    assert f"`{field.name}`" in (Path(__file__).parents[1] / "docs/reference.md").read_text()


def test_numpy_values_are_accepted():
    options = Options(pixels="0-1", mean=np.full(3, 0.5), image_size=[np.int64(2), 3])
    assert list(options.image_size) == [2, 3]


def test_invalid_environment_variable_is_rejected_by_name():
    message = "INFERENCE_KIT_ERROR_LINES='yes' is invalid; expected True or False"
    with pytest.raises(ik.KitError, match=re.escape(message)):
        parse_environment_options({"INFERENCE_KIT_ERROR_LINES": "yes"})
