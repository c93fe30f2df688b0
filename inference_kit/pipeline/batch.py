"""The immutable value that passes through the stages, and the only function that drops rows."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from inference_kit.errors import BadRequest, format_value
from inference_kit.images import Picture
from inference_kit.runtime import budget
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.payload import (
    LineStatus,
    Payload,
    RequestLayout,
    ResponseLayout,
    select_rows,
)
from inference_kit.tensors.signature import Signature

EMPTY: Mapping[str, Any] = MappingProxyType({})


class RequestRows(NamedTuple):
    """Maps the remaining rows to the lines of the response."""

    record_count: int | None = None  # None if the request layout has no records
    line_statuses: Sequence[LineStatus | None] | None = None  # as in Payload
    passthrough_columns: Mapping[str, Array] = EMPTY  # as in Payload
    layout: ResponseLayout | None = None  # set by the first conversion to arrays

    @property
    def row_count(self) -> int | None:
        """The number of valid rows, or None if rows cannot be dropped one by one."""
        is_aligned = self.layout is None or self.layout.row_count == self.record_count
        return self.record_count if is_aligned else None

    @property
    def first_error(self) -> str | None:
        for status in self.line_statuses or ():
            if status and status.line_type == "error":
                return status.text
        return None


class Batch(NamedTuple):
    """A request's valid rows, in every representation that a later stage needs."""

    rows: RequestRows
    decoded: Payload  # the request's values
    pending: Payload  # the values to convert next: `decoded`, or what the script returned
    parameters: Mapping[str, Any] = EMPTY
    pictures: Mapping[str, list[Picture]] = EMPTY
    model_inputs: dict[str, Array] | None = None
    script_inputs: dict[str, Any] | None = None
    script_form: tuple[RequestLayout, Mapping[str, Any]] | None = (
        None  # with the original row types
    )
    state: Mapping[str, Any] = EMPTY  # a copy of `request().state`

    def drop_rows(self, errors: Mapping[int, LineStatus], signature: Signature) -> "Batch":
        """Return a batch without the rows in `errors`, each of which gets an error line."""
        row_count = self.rows.row_count
        assert row_count is not None
        for name, value in self.state.items():
            if errors and _has_unfilterable_rows(value, row_count):
                raise make_alignment_error(
                    next(iter(errors.values())).text,
                    f"request().state[{format_value(name)}] may have per-row values; store those "
                    "as lists or arrays in dicts, and other values in request().shared",
                )
        statuses = list(self.rows.line_statuses or [None] * row_count)
        budget.reserve_memory(24 * len(statuses) + 48 * len(errors), "The error lines")
        line_indices = np.flatnonzero([status is None for status in statuses])[list(errors)]
        for line_index, error in zip(line_indices.tolist(), errors.values(), strict=True):
            statuses[line_index] = error
        indices = np.delete(np.arange(row_count), list(errors))
        shared_names = signature.get_fixed_inputs(row_count)

        def filter_rows(values: Any, excluded: Collection[str] = shared_names) -> Any:
            return select_rows(values, indices, row_count, excluded)

        decoded = pending = self.decoded.take_rows(indices)
        if self.pending is not self.decoded:
            pending = self.pending.take_rows(indices, row_count, shared_names)
        layout = self.rows.layout and replace(self.rows.layout, row_count=len(indices))
        return Batch(
            RequestRows(len(indices), statuses, self.rows.passthrough_columns, layout),
            decoded,
            pending,
            self.parameters,
            filter_rows(self.pictures, ()),
            # The parts of a ragged or sparse input have no batch axis; they are converted again.
            None if signature.composites else filter_rows(self.model_inputs),
            filter_rows(self.script_inputs),
            self.script_form,
            filter_rows(self.state, ()),
        )


def _has_unfilterable_rows(value: Any, row_count: int) -> bool:
    """Return whether `value` may have one entry per row in a form that `select_rows` skips."""
    if isinstance(value, Mapping):
        return any(_has_unfilterable_rows(item, row_count) for item in value.values())
    if isinstance(value, list | tuple | np.ndarray):
        return False
    attributes = getattr(value, "__dict__", {}).values()
    slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
    return any(
        isinstance(item, Iterator)
        or (
            isinstance(item, Sequence)
            and not isinstance(item, str | bytes)
            and len(item) == row_count
        )
        or (isinstance(item, np.ndarray) and item.shape[:1] == (row_count,))
        for item in (value, *attributes, *slots)
    )


def make_alignment_error(message: str | None, cause: str) -> BadRequest:
    """Return the 400 for a row that is invalid but cannot be dropped."""
    return BadRequest(f"{message} (The row cannot get an error line: {cause}.)")
