"""Casts an array to an input's dtype, and rejects values that the cast would change."""

from functools import cache
from math import hypot
from typing import NoReturn

import numpy as np

from inference_kit.errors import BadRequest, ValueTypeError, format_value
from inference_kit.runtime import budget
from inference_kit.tensors.dtypes import BFLOAT16, Array, DType
from inference_kit.tensors.ndarrays import make_object_array
from inference_kit.tensors.nested import MAX_EXACT_FLOAT

_BFLOAT16_OVERFLOW = float.fromhex("0x1.ffp127")
_SMALL_ARRAY_SIZE = 64  # checking this many values is faster than entering np.errstate
_MAX_VALUES = {np.dtype(code): float(np.finfo(code).max) for code in "efdFD"}
_can_cast = cache(np.can_cast)


def cast_array(array: Array, dtype: DType, label: str, from_text: bool) -> Array:
    """The result may be narrower than `dtype`; it is widened when the request is serialized."""
    kind, target = array.dtype.kind, dtype.numpy
    if not dtype.is_supported:
        raise BadRequest(f"{label} has an unsupported dtype. Use another signature.")
    if not array.size:
        return np.empty(array.shape, target)
    if dtype.is_string:
        return _cast_to_bytes(array, label)
    if kind not in "biufc":
        _raise_cast_error(array, None, label, "is not a number")
    if kind == "b" and from_text and target.kind != "b":
        _raise_cast_error(array, None, label, "is not a number; send 0 or 1")
    if kind == "c" and target.kind != "c":
        _raise_cast_error(array, None, label, "is complex")
    if dtype is BFLOAT16 and kind == "f" and array.itemsize > 2:
        overflowed = np.isfinite(array) & (abs(array) >= _BFLOAT16_OVERFLOW)
        _reject_any(array, overflowed, label, "overflows")
    if array.dtype == target or _can_cast(array.dtype, target):
        return array
    budget.reserve_memory(array.size * target.itemsize, label)
    if target.kind in "biu":
        with budget.borrow_memory(2 * array.nbytes * (kind == "f"), label):
            _validate_integers(array, dtype, label, from_text)
        return array.astype(target)
    is_small = kind == "f" and array.size <= _SMALL_ARRAY_SIZE
    if is_small and hypot(*array.ravel().tolist()) < _MAX_VALUES[target]:
        return array.astype(target)
    try:
        with np.errstate(over="raise", invalid="ignore", under="ignore"):
            return array.astype(target)
    except FloatingPointError:
        with np.errstate(all="ignore"):
            overflowed = np.isfinite(array) & ~np.isfinite(array.astype(target))
        _raise_cast_error(array, overflowed, label, f"is beyond the maximum {np.finfo(target).max}")


def _validate_integers(array: Array, dtype: DType, label: str, from_text: bool) -> None:
    low, high = 0, 1
    if dtype.name != "bool":
        low, high = np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
    if array.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            is_inexact = ~np.isfinite(array) | (array != np.trunc(array))
        _reject_any(array, is_inexact, label, "is not an integer")
    for extreme in (array.min(), array.max()):
        if not low <= int(extreme) <= high:
            _raise_cast_error(array, array == extreme, label, f"is outside {low} to {high}")
        if from_text and array.dtype.kind == "f" and abs(int(extreme)) >= MAX_EXACT_FLOAT:
            _raise_cast_error(array, array == extreme, label, "has lost digits; use an integer")


def _cast_to_bytes(array: Array, label: str) -> Array:
    if array.dtype.kind not in "OSU":
        _raise_cast_error(array, None, label, "is not text; put it in quotes")
    budget.reserve_memory(
        array.size * (24 if array.dtype.kind == "O" else 80) + array.nbytes, label
    )
    items = array.ravel().tolist()
    try:
        if type(items[0]) is not bytes:
            budget.reserve_memory(sum(map(len, items)) + 40 * len(items), label)
        try:
            items = list(map(str.encode, items))
        except TypeError:
            if set(map(type, items)) != {bytes}:
                items = [item if isinstance(item, bytes) else str.encode(item) for item in items]
    except (UnicodeEncodeError, TypeError):
        raise BadRequest(f"{label} has a value that is not valid text. Send it as b64.") from None
    return make_object_array(items, array.shape)


def _reject_any(array: Array, is_invalid: Array, label: str, reason: str) -> None:
    if is_invalid.any():
        _raise_cast_error(array, is_invalid, label, reason)


def _raise_cast_error(array: Array, is_invalid: Array | None, label: str, reason: str) -> NoReturn:
    offset = 0 if is_invalid is None else int(np.argmax(is_invalid))
    index = [int(n) for n in np.unravel_index(offset, array.shape)]
    message = f"{label} cannot take {format_value(array.item(offset))} (at {index}): it {reason}."
    if is_invalid is None:
        raise ValueTypeError(message, f"{label} cannot take the record's value: it {reason}.")
    raise BadRequest(message)
