"""Converts logits to probabilities, and selects each row's highest-scoring classes."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from inference_kit.errors import UsageError
from inference_kit.runtime import budget
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.ndarrays import make_object_array


def softmax(logits: npt.ArrayLike) -> Array:
    """Return probabilities that sum to 1 along the last axis, for single-label classification."""
    values = _convert_to_float(logits)
    powers = np.exp(values - values.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def sigmoid(logits: npt.ArrayLike) -> Array:
    """Return an independent probability for each logit, without overflow."""
    return np.asarray(np.exp(-np.logaddexp(0, -_convert_to_float(logits))))


def top_k(
    scores: npt.ArrayLike,
    k: int | None = 5,
    labels: Sequence[str] | None = None,
    threshold: float | None = None,
) -> dict[str, Array]:
    """Return `labels` (else class indices as `classes`) and `scores`, in descending order.

    `k=None` keeps all classes. `threshold` drops lower scores, so rows may differ in length.
    """
    values = np.asarray(scores)
    if (k is not None and k < 1) or not values.ndim:
        raise UsageError(f"top_k expects k >= 1 and a class axis; got k={k}, shape {values.shape}.")
    if labels is not None and len(labels) != values.shape[-1]:
        raise UsageError(f"labels has {len(labels)} entries; expected {values.shape[-1]} classes.")

    def rank_classes() -> dict[str, Array]:
        keys = -values if values.dtype.kind == "f" else ~values
        classes = _find_lowest_indices(keys, k or values.shape[-1])
        ranked = np.take_along_axis(values, classes, axis=-1)
        if labels is not None:
            classes = make_object_array(
                [labels[index] for index in classes.ravel().tolist()], classes.shape
            )
        columns = {"classes" if labels is None else "labels": classes, "scores": ranked}
        if threshold is None:
            return columns
        return {name: _apply_mask(array, ranked >= threshold) for name, array in columns.items()}

    budget.reserve_memory(32 * values[..., :k].size, "The top-k classes")
    with budget.borrow_memory(3 * values.nbytes + 8 * values.size, "Ranking the classes"):
        return budget.run_if_large(rank_classes)


def _apply_mask(array: Array, mask: Array) -> Array:
    """Apply `mask` along the last axis. The outer axes become object arrays."""
    return (
        array[mask] if array.ndim == 1 else make_object_array(list(map(_apply_mask, array, mask)))
    )


def _convert_to_float(values: npt.ArrayLike) -> Array:
    array = np.asarray(values)
    return array.astype(np.promote_types(array.dtype, np.float32), copy=False)


def _find_lowest_indices(keys: Array, k: int) -> Array:
    """Return the indices of each row's k lowest keys, in order. Ties go to the lower index."""
    if (class_count := keys.shape[-1]) > 8 * k:  # sorting only the candidates is then faster
        is_candidate = keys <= np.partition(keys, k - 1)[..., k - 1 : k]
        counts = np.ravel(np.count_nonzero(is_candidate, -1))
        if (counts >= k).all():  # NaN is never a candidate
            rows, columns = np.divmod(np.flatnonzero(is_candidate), class_count)
            ranked: Array = columns[np.lexsort((keys[is_candidate], rows))]
            selection = (counts.cumsum() - counts)[:, None] + np.arange(k)
            return np.reshape(ranked[selection], (*keys.shape[:-1], k))
    return keys.argsort(kind="stable")[..., :k]
