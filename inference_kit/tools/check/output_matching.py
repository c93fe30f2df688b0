"""Pairs the arrays in an endpoint's response with the model outputs that they should equal."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from inference_kit.tasks.ranking import sigmoid, softmax
from inference_kit.tensors.dtypes import Array


def match_outputs(response: Any, outputs: Mapping[str, Array]) -> dict[str, tuple[Array, Array]]:
    """Return (actual, expected), in one shape, for each output that is recognizable."""
    if isinstance(response, np.ndarray) and len(outputs) == 1:
        response = dict.fromkeys(outputs, response)
    if not isinstance(response, dict):
        return {}
    pairs = {name: (response[name], outputs[name]) for name in sorted(outputs) if name in response}
    top_scores = response.get("scores")
    if not pairs and isinstance(top_scores, np.ndarray) and top_scores.ndim == 2:  # from top_k
        scores = [
            array for array in outputs.values() if array.ndim == 2 and array.dtype.kind == "f"
        ]
        if len(scores) == 1 and top_scores.size:
            pairs["scores"] = top_scores, _compute_top_scores(scores[0], top_scores)
    return {
        name: (actual.reshape(expected.shape), expected)
        for name, (actual, expected) in pairs.items()
        if isinstance(actual, np.ndarray) and actual.size == expected.size
    }


def _compute_top_scores(scores: Array, actual: Array) -> Array:
    """Return the highest `scores` under the activation that is closest to `actual`."""
    candidates = [scores, softmax(scores), sigmoid(scores)]
    if scores.shape[1] == 1 and actual.shape[1] == 2:  # a binary classifier with two labels
        candidates = [np.hstack([candidate, 1 - candidate]) for candidate in candidates]
    candidates = [-np.sort(-candidate)[:, : actual.shape[1]] for candidate in candidates]
    if actual.dtype.kind != "f" or candidates[0].shape != actual.shape:
        return candidates[0]
    return min(candidates, key=lambda candidate: float(np.abs(candidate - actual).max()))
