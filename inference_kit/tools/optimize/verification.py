"""Compares a rewritten SavedModel with its original on synthetic inputs, for every signature."""

from pathlib import Path

import numpy as np

from inference_kit.tensors.dtypes import Array
from inference_kit.tfs.saved_model.reader import read_signatures
from inference_kit.tools.archive.sample import generate_sample_inputs
from inference_kit.tools.archive.script import Script
from inference_kit.tools.check.direct import open_saved_model
from inference_kit.tools.comparison import compare_outputs, describe_deviation

_ROW_COUNT = 2


def verify_rewritten_model(original: Path, rewritten: Path, bfloat16: bool) -> list[str]:
    """Raise ValueError unless the outputs match. With `bfloat16`, return their deviations."""
    deviations = []
    with open_saved_model(original) as call_original, open_saved_model(rewritten) as call_rewritten:
        for name, signature in read_signatures(original).items():
            inputs, _ = generate_sample_inputs(original, signature, Script(), _ROW_COUNT)
            inputs = {key: _add_contrast(array) for key, array in inputs.items()}
            actual, expected = call_rewritten(name, inputs), call_original(name, inputs)
            if bfloat16:
                deviations += [
                    f"{key!r} of signature {name!r}: {describe_deviation(actual[key], array)}"
                    for key, array in expected.items()
                ]
            elif mismatch := compare_outputs(actual, expected):
                raise ValueError(f"in signature {name!r} of the frozen graph, {mismatch}")
    return deviations


def _add_contrast(array: Array) -> Array:
    """Scale each row differently: pooling maps all uniform noise to nearly the same features."""
    if array.dtype.kind != "f" or array.ndim < 3:
        return array
    return np.asarray((array.T * np.linspace(1, 0.25, len(array))).T, array.dtype)
