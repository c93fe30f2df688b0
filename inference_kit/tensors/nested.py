"""Converts nested lists to arrays one nesting level at a time, so that the loops run in C."""

from array import array as packed
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from math import prod
from operator import iadd
from typing import Any

import numpy as np

from inference_kit.errors import BadRequest, SchemaMismatchError, ValueTypeError, format_value
from inference_kit.options import Options
from inference_kit.runtime import budget
from inference_kit.runtime.scope import check_deadline
from inference_kit.tensors import missing
from inference_kit.tensors.dtypes import Array, DType
from inference_kit.tensors.ndarrays import make_object_array

MAX_RANK = 32  # numpy 1's limit
MAX_EXACT_FLOAT = 2**53
_LIST_TYPES = {list, tuple, np.ndarray}
_NUMBER_TYPES = {int, float, complex}
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def is_b64(value: object) -> bool:
    return type(value) is dict and len(value) == 1 and type(value.get("b64")) is str


def decode_base64(text: bytes) -> bytes:
    """Decode either alphabet, with optional padding, line breaks or data URL prefix."""
    from pybase64 import b64decode  # not a base dependency, and `deploy` imports this module

    with suppress(ValueError):
        return b64decode(text, validate=True)
    if text.startswith(b"data:"):
        text = text.partition(b",")[2]
    text = text.translate(_URL_SAFE, b" \r\n").rstrip(b"=")
    return b64decode(text + b"=" * (-len(text) % 4), validate=True)


def flatten_lists(value: Any, label: str) -> tuple[list[list[int]], list[Any], set[type]]:
    """Return the list lengths at each depth, the leaf values, and the leaves' types."""
    lengths: list[list[int]] = []
    level = [value]
    while (types := set(map(type, level))) & _LIST_TYPES:
        check_deadline()
        if np.ndarray in types:
            budget.reserve_memory(40 * sum(getattr(item, "size", 0) for item in level), label)
            level = [item.tolist() if type(item) is np.ndarray else item for item in level]
            continue
        if not types <= _LIST_TYPES:
            invalid = next(item for item in level if type(item) not in _LIST_TYPES)
            raise BadRequest(f"{label} has {_format_json_value(invalid)} where a list is expected.")
        if len(lengths) == MAX_RANK:
            raise BadRequest(f"{label} has more than {MAX_RANK} axes.")
        lengths.append(list(map(len, level)))
        budget.reserve_memory(
            24 * sum(lengths[-1]), label
        )  # the next level, its lengths or its array
        level = level[0] if len(level) == 1 else reduce(iadd, level, [])
    return lengths, level, types


def convert_to_array(
    value: Any, label: str, dtype: DType | None, pad: Any, options: Options
) -> Array:
    """Preserve every value exactly. `dtype` only determines the type of mixed ints and floats."""
    if isinstance(value, np.ndarray):
        if value.dtype != object:
            return value
        value = value.tolist()
    elif hasattr(value, "__array__"):
        return convert_to_array(np.asarray(value), label, dtype, pad, options)
    elif is_stackable(value):
        budget.reserve_memory(len(value) * value[0].nbytes, label)
        return np.stack(value)
    lengths, leaves, types = flatten_lists(value, label)
    flat = make_flat_array(leaves, types, label, dtype)
    shape = [sizes[0] for sizes in lengths if sizes.count(sizes[0]) == len(sizes)]
    if len(shape) == len(lengths):
        return flat.reshape(shape)
    if pad is None:
        axis, sizes = next((n, sizes) for n, sizes in enumerate(lengths) if len(set(sizes)) > 1)
        row = next(n for n, size in enumerate(sizes) if size != sizes[0])
        raise BadRequest(
            f"{label} is ragged: on axis {axis}, list {row} has {sizes[row]} values and list 0 has "
            f"{sizes[0]}. Send lists of one length, or set pad_value in inference.py."
        )
    array = make_padded_array([max(sizes) for sizes in lengths], flat, pad, label, options)
    array[tuple(compute_indices(lengths).T)] = flat
    return array


def make_padded_array(
    shape: Sequence[int], like: Array, pad: Any, label: str, options: Options
) -> Array:
    """Return an array filled with `pad`, whose dtype can also hold the values of `like`."""
    label, size = f"{label}, padded to {list(shape)},", prod(shape)
    options.check_bytes(8 * size, label)
    budget.check_memory_limit(
        (8 + 4 * budget.INPUT_COPIES) * size, label
    )  # most models take 4 bytes a value
    budget.reserve_memory(8 * size, label)
    if like.dtype.kind in "OSU" or isinstance(pad, str | bytes):
        return np.full(shape, pad if isinstance(pad, str | bytes) else b"", object)
    is_integer = like.dtype.kind != "f" and float(pad).is_integer()
    pad_type = np.min_scalar_type(int(pad)) if is_integer else np.dtype(np.float64)
    return np.full(shape, pad, np.result_type(like.dtype, pad_type))


def compute_indices(lengths: list[list[int]]) -> Array:
    """Return each leaf's index in the dense array, as one row per leaf."""
    budget.reserve_memory(16 * (len(lengths) + 1) * max(map(sum, lengths)), "The ragged lists")
    index = np.zeros((1, 0), np.int64)
    for sizes in lengths:
        counts = np.array(sizes, np.int64)
        offsets = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        index = np.column_stack([np.repeat(index, counts, axis=0), offsets])
    return index


def make_flat_array(leaves: list[Any], types: set[type], label: str, dtype: DType | None) -> Array:
    if types and types <= _NUMBER_TYPES:
        return _make_numeric_array(leaves, types, label, dtype)
    if any(issubclass(leaf_type, np.generic) for leaf_type in types):
        leaves = [item.item() if isinstance(item, np.generic) else item for item in leaves]
        types = set(map(type, leaves))
    if dict in types:
        leaves = [_decode_b64(item["b64"], label) if is_b64(item) else item for item in leaves]
        types = set(map(type, leaves))
    if not types:
        return np.empty(0, dtype.numpy if dtype else np.float64)
    if types <= {str, bytes}:
        return make_object_array(leaves)
    if types == {bool}:
        return np.array(leaves, bool)
    if types <= _NUMBER_TYPES:
        return _make_numeric_array(leaves, types, label, dtype)
    if type(None) in types:
        raise SchemaMismatchError(
            f"{label} has a missing value (null). {missing.format_hint(dtype)}"
        )
    expected = (str, bytes) if (dtype.is_string if dtype else str in types) else (int, float)
    index, invalid = next((n, item) for n, item in enumerate(leaves) if type(item) not in expected)
    raise ValueTypeError(
        f"{label} cannot take {_format_json_value(invalid)} (value {index}). Use one type.",
        f"{label} cannot take this mix of types. Send values of one type.",
    )


def _make_numeric_array(
    leaves: list[Any], types: set[type], label: str, dtype: DType | None
) -> Array:
    is_integer_input = dtype is not None and dtype.numpy.kind in "iu"
    if is_integer_input and types == {int, float}:
        floats = [item for item in leaves if type(item) is float]
        if all(item.is_integer() and abs(item) < MAX_EXACT_FLOAT for item in floats):
            leaves, types = list(map(int, leaves)), {int}
    try:
        if types == {int}:
            try:
                return np.frombuffer(packed("q", leaves), np.int64)
            except OverflowError:
                if min(leaves) >= 0 and max(leaves) < 2**64:
                    return np.fromiter(leaves, np.uint64, len(leaves))
                if is_integer_input:
                    raise
        return np.array(leaves) if complex in types else np.frombuffer(packed("d", leaves))
    except OverflowError:
        raise BadRequest(f"{label} has integers beyond the range of its type.") from None


def is_stackable(value: Any) -> bool:
    return (
        isinstance(value, list)
        and len(value) > 0
        and type(value[0]) is np.ndarray
        and value[0].dtype != object
        and len({(getattr(row, "shape", None), getattr(row, "dtype", None)) for row in value}) == 1
    )


def _decode_b64(text: str, label: str) -> bytes:
    try:
        return decode_base64(text.encode())
    except ValueError:
        raise BadRequest(
            f"{label} has a b64 value that is not base64: {format_value(text)}."
        ) from None


def _format_json_value(value: object) -> str:
    return "null" if value is None else format_value(value)
