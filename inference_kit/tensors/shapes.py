"""Adds or removes the axes of size 1 that make an array match an input's declared shape."""

from functools import lru_cache
from typing import NamedTuple

from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.payload import ROW_LAYOUTS, RequestLayout
from inference_kit.tensors.signature import Shape


class ReshapedArray(NamedTuple):
    """A reshaped array, and the reshapes to invert on the outputs; see the response layout."""

    array: Array
    squeeze_last_axis: bool = False
    unbatched_shape: Shape | None = None


def reshape_to_declared(
    array: Array, declared: Shape | None, form: RequestLayout
) -> ReshapedArray | None:
    """Return the result of the first rule that applies, or None if none does."""
    if declared is None:
        return ReshapedArray(array[None] if form is RequestLayout.INSTANCE else array)
    for rule in RULES:
        if shaped := rule(array, declared, form):
            return shaped
    return None


@lru_cache(maxsize=1024)
def matches_shape(shape: Shape, declared: Shape) -> bool:
    return len(shape) == len(declared) and all(
        size == expected or expected < 0 for size, expected in zip(shape, declared, strict=True)
    )


def wrap_single_instance(
    array: Array, declared: Shape, form: RequestLayout
) -> ReshapedArray | None:
    """Bare JSON is one instance: `[1, 2]` for [-1, 2] becomes `[[1, 2]]`."""
    return add_batch_axis(array, declared, form) if form is RequestLayout.INSTANCE else None


def keep_declared_shape(array: Array, declared: Shape, form: RequestLayout) -> ReshapedArray | None:
    """`[[1, 2]]` for [-1, 2] is unchanged."""
    if not matches_shape(array.shape, declared):
        return None
    return ReshapedArray(
        array,
        unbatched_shape=array.shape if form is RequestLayout.INSTANCE and array.ndim < 2 else None,
    )


def add_column_axis(array: Array, declared: Shape, form: RequestLayout) -> ReshapedArray | None:
    """`[1, 2]` for [-1, 1] becomes `[[1], [2]]`."""
    is_column = declared[1:] == (1,) or (form is RequestLayout.RECORDS and declared[1:] == (-1,))
    if array.ndim > 1 or not is_column or not matches_shape((array.size, 1), declared):
        return None
    is_squeezed = form is RequestLayout.INSTANCE or (
        form is not RequestLayout.ARRAYS and array.ndim == 1
    )
    return ReshapedArray(array.reshape(-1, 1), is_squeezed, _get_unbatched_shape(array, form))


def keep_vector_length(array: Array, declared: Shape, form: RequestLayout) -> ReshapedArray | None:
    """`[1, 2, 5]` for [1] is unchanged, as in TF Serving's own example."""
    if form is RequestLayout.ARRAYS or declared != (1,) or array.ndim != 1:
        return None
    return ReshapedArray(array, unbatched_shape=_get_unbatched_shape(array, form))


def add_batch_axis(array: Array, declared: Shape, form: RequestLayout) -> ReshapedArray | None:
    """An array of shape [2] for [-1, 2] is one row, unless it is two records."""
    if form is RequestLayout.RECORDS or not matches_shape((1, *array.shape), declared):
        return None
    return ReshapedArray(array[None])


def drop_batch_axis(array: Array, declared: Shape, form: RequestLayout) -> ReshapedArray | None:
    """An input with no batch axis takes one row or one file, or a scalar that every row repeats."""
    has_rows = (form in ROW_LAYOUTS or array.dtype == object) and array.ndim and len(array)
    if not has_rows or not matches_shape(array.shape[1:], declared):
        return None
    if len(array) == 1:
        return ReshapedArray(array[0, ...], unbatched_shape=declared)
    is_repeated = form in ROW_LAYOUTS and not declared and (array == array[:1]).all()
    return ReshapedArray(array[0, ...]) if is_repeated else None


RULES = (
    wrap_single_instance,
    keep_declared_shape,
    add_column_axis,
    keep_vector_length,
    add_batch_axis,
    drop_batch_axis,
)


def _get_unbatched_shape(array: Array, form: RequestLayout) -> Shape | None:
    return array.shape if form is RequestLayout.INSTANCE and array.ndim else None
