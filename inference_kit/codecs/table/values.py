"""Converts a chunk's cells to the inputs' types, fills missing values and finds invalid rows."""

import re
from itertools import accumulate, batched, chain, compress, filterfalse, pairwise
from typing import Any

import numpy as np

from inference_kit.codecs.table import numbers as number_parsing
from inference_kit.codecs.table.columns import ColumnMap, ColumnMatcher
from inference_kit.codecs.table.layout import TableLayout
from inference_kit.codecs.table.numbers import MISSING_REASON, NumberFormat, parse_numbers
from inference_kit.codecs.table.rows import BLANK, CHUNK_LENGTH, RowChunk, RowReader
from inference_kit.errors import format_value
from inference_kit.tensors import missing
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.ndarrays import make_object_array
from inference_kit.tensors.payload import LineStatus

_STRING_BYTES = 64  # the overhead of a str object
_MAX_QUOTED_CELLS = 1000  # later errors omit the cell's text, so that rows can share them
_MISSING = 1  # a cell's state; 0 is valid, and -1 is invalid
_QUOTED_DECIMAL_COMMA = re.compile(r'"[^\w",]{0,8}\d[\d. \u00a0\u202f\']{0,32},\d')
_DECIMAL_COMMA = re.compile(r",\d")


def select_cells(cells: list[str], indices: list[int], width: int) -> list[str]:
    """Return the cells of the columns at `indices`, in row-major order."""
    if indices == list(range(width)):
        return cells
    columns = [cells[index::width] for index in indices]
    rows = zip(*columns, strict=True)
    return columns[0] if len(indices) == 1 else list(chain.from_iterable(rows))


def has_decimal_commas(text: str, delimiter: str) -> bool:
    """Return False if no cell can be a number with a comma."""
    character, pattern = ('"', _QUOTED_DECIMAL_COMMA) if delimiter == "," else (",", _DECIMAL_COMMA)
    return character in text and bool(pattern.search(text))


def scan_decimals(text: str, layout: TableLayout, matcher: ColumnMatcher) -> set[str]:
    """Return `find_decimal_separators` of the numeric columns, ignoring invalid rows."""
    inputs, specs = layout.columns.inputs, matcher.specs
    if not (indices := [i for n in inputs if not specs[n].dtype.is_string for i in inputs[n]]):
        return set()
    row_width = 1 if layout.is_ragged else len(indices)
    allows_missing = matcher.options.missing is not None or matcher.optional_features
    is_valid = number_parsing.is_number_or_missing if allows_missing else number_parsing.is_number
    may_conflict = "." in text and has_decimal_commas(text, layout.delimiter)
    reader, length, separators = RowReader(text, layout, BLANK, False), 1 << 10, set[str]()
    while (may_conflict or not separators) and (chunk := reader.peek_chunk(length)):
        cells = select_cells(reader.split_chunk(chunk).cells, indices, layout.width)
        if not number_parsing.find_decimal_separators(cells) <= separators:
            invalid = set(filterfalse(is_valid, set(cells)))
            rows = filter(invalid.isdisjoint, batched(cells, row_width))
            separators |= number_parsing.find_decimal_separators(chain.from_iterable(rows))
        length = min(4 * length, CHUNK_LENGTH)
    return separators


def get_fill_values(name: str, columns: ColumnMap, matcher: ColumnMatcher) -> list[Any]:
    """Return the replacement for a missing value, or None, for each column of input `name`."""
    spec, has_default = matcher.specs[name], name in matcher.optional_features
    if matcher.options.missing is None:
        return [None] * len(columns.inputs[name])
    names = map(columns.names.__getitem__, columns.inputs[name])
    return [missing.get_fill_value(spec, matcher.options, column, has_default) for column in names]


class CellConverter:
    def __init__(self, layout: TableLayout, matcher: ColumnMatcher, numbers: NumberFormat) -> None:
        self._layout, self._matcher, self._number_format = layout, matcher, numbers
        columns = layout.columns
        self._fills = {name: get_fill_values(name, columns, matcher) for name in columns.inputs}
        self._errors: dict[tuple[int, str | None, str], LineStatus] = {}

    def is_empty_row_valid(self) -> bool:
        return all(
            None not in fills
            or name in self._matcher.optional_features
            or (self._matcher.specs[name].dtype.is_string and self._layout.width > 1)
            for name, fills in self._fills.items()
        )

    def estimate_cell_bytes(self, chunk: str) -> int:
        if len(chunk) < 2 * CHUNK_LENGTH:
            return len(chunk) * _STRING_BYTES
        return 8 * len(chunk) + 2 * _STRING_BYTES * chunk.count(self._layout.delimiter)  # one line

    def estimate_value_bytes(self, chunk: RowChunk) -> int:
        (_, inputs, passthrough), specs = self._layout.columns, self._matcher.specs
        width = len(passthrough) + sum(len(inputs[n]) for n in inputs if specs[n].dtype.is_string)
        string_count = len(chunk.cells) // self._layout.width * width
        return 16 * len(chunk.statuses) + 8 * len(chunk.cells) + _STRING_BYTES * string_count

    def convert_chunk(self, chunk: RowChunk) -> tuple[dict[str, Any], list[LineStatus | None]]:
        """Return the valid rows' values by input, and the status of every row."""
        layout, arrays = self._layout, {}
        errors: dict[int, LineStatus] = {}
        for name, indices in layout.columns.inputs.items():
            width = 1 if layout.is_ragged else len(indices)
            cells = select_cells(chunk.cells, indices, layout.width)
            if self._matcher.specs[name].dtype.is_string:
                arrays[name] = self._convert_text(name, cells, width)
                continue
            arrays[name], invalid, reasons = self._convert_numbers(name, cells, width)
            if not reasons:
                continue
            if layout.is_ragged:
                lengths = np.array(chunk.row_lengths, int)
                rows = np.repeat(np.arange(len(lengths)), lengths)[invalid]
                columns = invalid - (lengths.cumsum() - lengths)[rows]
            else:
                rows, columns = invalid // width, np.array(indices)[invalid % width]
            for index, row, column in np.column_stack([invalid, rows, columns]).tolist():
                if row not in errors:
                    errors[row] = self._get_error(name, column, cells[index], reasons[cells[index]])
        if not errors and not layout.is_ragged:
            return arrays, chunk.statuses
        is_valid = np.ones(chunk.statuses.count(None), bool)
        is_valid[list(errors)] = False
        row_errors = map(errors.get, range(len(is_valid)))
        statuses = [status or next(row_errors) for status in chunk.statuses]
        if not layout.is_ragged:
            return {name: array[is_valid] for name, array in arrays.items()}, statuses
        flat, ends = arrays[name].ravel().tolist(), accumulate(chunk.row_lengths, initial=0)
        return {name: [flat[i:j] for i, j in compress(pairwise(ends), is_valid)]}, statuses

    def _convert_text(self, name: str, cells: list[str], width: int) -> Array:
        array = make_object_array(cells, (-1, width))
        for column, fill in zip(array.T, self._fills[name], strict=False):
            if fill is not None:
                texts = {text: missing.fill_missing(text, fill, True) for text in set(column)}
                column[:] = list(map(texts.get, column))
        if name in self._matcher.optional_features:
            array[array == ""] = None
        return array

    def _convert_numbers(self, name: str, cells: list[str], width: int) -> tuple[Array, Any, Any]:
        """Return the values, the indices of the invalid cells, and the reasons by cell text."""
        spec, fills = self._matcher.specs[name], self._fills[name][:width]
        array, reasons = parse_numbers(cells, spec.dtype, self._number_format)
        array = array.reshape(-1, width)
        if not reasons and fills.count(None) == width:
            return array, None, reasons
        codes = {cell: _MISSING if reasons[cell] == MISSING_REASON else -1 for cell in reasons}
        states = np.fromiter(map(codes.get, cells, [0] * len(cells)), np.int8).reshape(-1, width)
        is_filled = ((states == _MISSING) | (array != array)) & [fill is not None for fill in fills]
        array = np.where(is_filled, np.array([fill or 0 for fill in fills], array.dtype), array)
        states[is_filled] = 0
        if name in self._matcher.optional_features and (is_absent := states == _MISSING).any():
            if spec.shape != (-1, -1):  # a fixed-length feature is complete or absent
                is_absent &= is_absent.all(axis=1, keepdims=True)
            array, states[is_absent] = array.astype(object), 0
            array[is_absent] = None
        return array, np.flatnonzero(states), reasons

    def _get_error(self, name: str, column: int, cell: str, reason: str) -> LineStatus:
        if error := self._errors.get((column, cell, reason)):
            return error
        quoted = cell if len(self._errors) < _MAX_QUOTED_CELLS else None
        if (key := (column, quoted, reason)) not in self._errors:
            title = "".join(self._layout.columns.names[column : column + 1])[:64]
            text = f"column {column + 1}" + f" ({title})" * bool(title)
            text += f", {format_value(quoted)}," if quoted else ""
            text += " is empty." if quoted == "" else f" {reason}."
            if reason == MISSING_REASON:
                text += f" {missing.format_hint(self._matcher.specs[name].dtype)}"
            self._errors[key] = LineStatus("error", text)
        return self._errors[key]
