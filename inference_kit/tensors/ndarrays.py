"""Helpers for numpy arrays and for dicts of them."""

from collections.abc import Mapping, Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np

from inference_kit.tensors.dtypes import Array

Arrays = dict[str, Array]

_CHUNK_VALUES = 1 << 15


def make_object_array(items: list[Any], shape: tuple[int, ...] | None = None) -> Array:
    """Return an object array of `items`, without descending into nested sequences."""
    array = np.fromiter(items, object, len(items))
    return array if shape is None else array.reshape(shape)


def count_json_values(shape: Sequence[int]) -> int:
    """Return the size with each empty axis counted as 1, as JSON still writes the other axes."""
    return prod(filter(None, shape))


def has_python_objects(values: Any) -> bool:
    """Whether `values` is a list or an object array, whose items may differ in type."""
    return not isinstance(values, np.ndarray) or values.dtype.kind == "O"


def get_text_bytes(array: Array) -> int:
    """Return the total length of the strings in `array`, counting every reference."""
    return sum(map(len, array.ravel().tolist())) if array.dtype.kind == "O" else array.nbytes


def get_row_count(arrays: Mapping[str, Array]) -> int | None:
    """Return the common first dimension of `arrays`, or None if they have none."""
    count = None
    for array in arrays.values():
        if not array.ndim or (count is not None and count != len(array)):
            return None
        count = len(array)
    return count


def take_rows(arrays: Mapping[str, Array], rows: slice | Array) -> Arrays:
    return {name: array[rows] for name, array in arrays.items()}


def get_total_bytes(arrays: Mapping[str, Array]) -> int:
    """Return the size in bytes, including the contents of strings."""
    return sum(
        [a.nbytes + (get_text_bytes(a) if a.dtype.kind == "O" else 0) for a in arrays.values()]
    )


def concatenate_arrays(chunks: Sequence[Mapping[str, Array]]) -> Arrays:
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}


def copy_into(target: Array, source: Array) -> None:
    if source.size > 1024 and source.dtype == np.float16 and target.dtype == np.float32:
        # A lookup table is exact, and three times as fast as numpy's conversion.
        bits, flat, table = (
            source.reshape(-1).view("u2"),
            target.reshape(-1),
            _build_float16_table(),
        )
        for start in range(0, len(bits), _CHUNK_VALUES):
            chunk = slice(start, start + _CHUNK_VALUES)
            flat[chunk] = table.take(bits[chunk], mode="wrap")
    else:
        target[...] = source


@cache
def _build_float16_table() -> Array:
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
