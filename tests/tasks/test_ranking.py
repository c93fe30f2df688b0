import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inference_kit import sigmoid, softmax, top_k


@pytest.mark.parametrize("shape", [(3,), (50,), (0, 50), (7, 50), (2, 3, 50)])
@pytest.mark.parametrize("nan_fraction", [0, 0.3, 0.97])
@pytest.mark.parametrize("k", [1, 5, None])
def test_top_k_equals_a_stable_sort(shape, nan_fraction, k):
    rng = np.random.default_rng(0)
    scores = np.where(rng.random(shape) < nan_fraction, np.nan, rng.integers(-9, 9, shape))
    expected = np.argsort(-scores, kind="stable")[..., :k]
    np.testing.assert_array_equal(top_k(scores, k)["classes"], expected, strict=True)


def test_threshold_drops_lower_scores_in_each_row():
    scores = [[0.5, 0.1, 0.9], [0.1, 0.2, np.nan]]
    columns = top_k(scores, None, "abc", threshold=0.5)
    assert [row.tolist() for row in columns["labels"]] == [["c", "a"], []]
    assert [row.tolist() for row in columns["scores"]] == [[0.9, 0.5], []]
    assert top_k(scores[0], 1, threshold=0.5)["classes"].tolist() == [2]


@given(st.lists(st.floats(-1e4, 1e4, width=32), min_size=1, max_size=9))
def test_activations_never_overflow(values):
    logits, doubles = np.float32(values), np.float64(values)
    with np.errstate(over="raise", invalid="raise"):
        softmax_scores, sigmoid_scores = softmax(logits), sigmoid(logits)
    expected_softmax = np.exp(doubles - np.logaddexp.reduce(doubles))
    np.testing.assert_allclose(softmax_scores, expected_softmax, atol=1e-6)
    np.testing.assert_allclose(sigmoid_scores, (1 + np.tanh(doubles / 2)) / 2, atol=1e-6)
    assert softmax_scores.dtype == sigmoid_scores.dtype == np.float32
