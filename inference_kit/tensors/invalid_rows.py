"""Finds the rows that a conversion or the model rejects, so that each gets an error line."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np

from inference_kit.errors import BadRequest, SchemaMismatchError, TooLarge, ValueTypeError
from inference_kit.runtime import budget
from inference_kit.runtime.scope import check_deadline
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.ndarrays import has_python_objects
from inference_kit.tensors.payload import LineStatus, Payload

Attempt = Callable[[Array], object]  # processes the rows at these indices, or raises BadRequest
Convert = Callable[[Payload], object]

_RECORD_BYTES = 160  # an index in a group and in the errors
_GROUP_BYTES = 600  # a schema, an index array and an error
_MAX_QUOTED_ERRORS = 1000  # a larger group of the wrong type shares one message


class SearchAborted(BadRequest):
    """Raised by an `Attempt` to end the search and fail the request."""


def bisect_rows(indices: Array, error: BadRequest, attempt: Attempt) -> dict[int, LineStatus]:
    """Return the error of each row that fails alone, given that `indices` failed with `error`."""
    if len(indices) == 1:
        return {int(indices[0]): _make_status(str(error))}
    errors: dict[int, LineStatus] = {}
    for half in (indices[: len(indices) // 2], indices[len(indices) // 2 :]):
        if half_error := _get_error(half, attempt):
            errors |= bisect_rows(half, half_error, attempt)
    return errors


def find_invalid_records(
    payload: Payload, convert: Convert, validate: Convert
) -> dict[int, LineStatus]:
    """Return the error of each record that `convert` rejects, by index.

    `convert` may be lenient. If the remaining records differ in shape, those that the strict
    `validate` rejects are invalid too.
    """

    def apply_to_rows(function: Convert, indices: Array) -> object:
        return function(payload.take_rows(indices))

    budget.reserve_memory(
        _RECORD_BYTES * (payload.record_count or 0), "Finding the invalid records"
    )
    errors: dict[int, LineStatus] = {}
    valid_groups = []
    attempt = partial(apply_to_rows, convert)
    for group in _group_by_schema(payload):
        errors |= (group_errors := _find_group_errors(group, attempt))
        if len(group_errors) < len(group):
            valid_groups.append(np.setdiff1d(group, list(group_errors), assume_unique=True))
    if len(valid_groups) > 1 and _get_error(np.concatenate(valid_groups), attempt):
        for group in valid_groups:
            errors |= _find_group_errors(group, partial(apply_to_rows, validate))
    return errors


def _find_group_errors(indices: Array, attempt: Attempt) -> dict[int, LineStatus]:
    """The records at `indices` have one schema, so a schema error applies to all of them."""
    if not (error := _get_error(indices, attempt)):
        return {}
    first_error = _get_error(indices[:1], attempt) if len(indices) > 1 else error
    if isinstance(error, SchemaMismatchError) and isinstance(first_error, SchemaMismatchError):
        return dict.fromkeys(indices.tolist(), _make_status(str(first_error)))
    if len(indices) > _MAX_QUOTED_ERRORS and isinstance(first_error, ValueTypeError):
        return dict.fromkeys(indices.tolist(), _make_status(first_error.generic_message))
    return bisect_rows(indices, error, attempt)


def _get_error(indices: Array, attempt: Attempt) -> BadRequest | None:
    check_deadline()
    try:
        with budget.release_on_exit():
            attempt(indices)
    except (TooLarge, SearchAborted):
        raise
    except BadRequest as error:
        error.__context__ = None  # a traceback would keep the payload in a reference cycle
        return error.with_traceback(None)
    return None


@lru_cache(maxsize=256)
def _make_status(message: str) -> LineStatus:
    return LineStatus("error", message)


def _group_by_schema(payload: Payload) -> list[Array]:
    columns = payload.values.values() if isinstance(payload.values, Mapping) else [payload.values]
    schemas = [map(_get_schema, column) for column in columns if has_python_objects(column)]
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, schema in enumerate(zip(*schemas, strict=False)):
        groups[schema].append(index)
        if not index % (1 << 16):
            check_deadline()
    budget.reserve_memory(_GROUP_BYTES * len(groups), "Finding the invalid records")
    return list(map(np.array, groups.values())) or [np.arange(payload.record_count or 0)]


def _get_schema(value: Any) -> Any:
    """Return the names, lengths and types in `value`, as a hashable."""
    if type(value) is dict:
        return tuple(value), tuple(map(_get_schema, value.values()))
    if type(value) is list:
        types = frozenset(map(type, value))
        return len(value), tuple(map(_get_schema, value)) if types & {list, dict} else types
    return type(value), getattr(value, "shape", None)
