"""Maps a table's columns to the model's inputs, by name or by position."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from inference_kit.errors import BadRequest, format_names, format_value
from inference_kit.options import Options
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.fields import get_selected_columns
from inference_kit.tensors.naming import find_unused_inputs, get_single_input_name
from inference_kit.tensors.signature import Signature, TensorSpec

COLUMNS_HINT = "To skip a column, name the others in --columns."
_INDEXED_NAME = re.compile(r"(.+?)[_.\[]?(\d{1,9})\]?")
_PANDAS_INDEX_NAMES = ("index", "Unnamed: 0")
_MAX_NAME_LENGTH = 256


class ColumnMap(NamedTuple):
    names: Sequence[str]  # of every column; "" if it has none
    inputs: dict[str, list[int]]  # column indices by input name
    passthrough: dict[str, int]  # column index by name in `keep`


def get_column_count(spec: TensorSpec) -> int | None:
    """Return the number of columns that the input takes, or None if its shape allows any."""
    return None if spec.shape is None or -1 in spec.shape[1:] else prod(spec.shape[1:])


def reshape_columns(columns: Array, spec: TensorSpec) -> Array:
    """Reshape [rows, columns] to the input's shape. One column is 1-D, as in AWS's handler."""
    if columns.shape[1] == 1 and len(spec.shape or ()) < 3:
        return columns[:, 0]
    if spec.shape and get_column_count(spec) == columns.shape[1]:
        return columns.reshape(-1, *spec.shape[1:])
    return columns


def strip_trailing_blank_cells(cells: Iterable[str]) -> list[str]:
    stripped = list(cells)
    while stripped and not stripped[-1].strip():
        stripped.pop()
    return stripped


def normalize_names(names: Iterable[str]) -> list[str]:
    return list(map(_normalize_name, strip_trailing_blank_cells(names)))


class ColumnMatcher:
    """Matches columns to a signature's inputs, or to its features if it parses tf.Examples."""

    def __init__(self, signature: Signature, options: Options) -> None:
        self.signature, self.options = signature, options
        self.specs, self.optional_features = signature.column_specs, signature.features_with_default
        self.single_spec = self.specs.get(get_single_input_name(signature) or "")
        if signature.example_input and signature.features:
            self.single_spec = next(iter(self.specs.values())) if len(self.specs) == 1 else None
        self.single_width = get_column_count(self.single_spec) if self.single_spec else None
        self.is_single_text = bool(self.single_spec and self.single_spec.dtype.is_string)
        self.is_single_numeric = bool(self.single_spec) and not self.is_single_text
        self._selected_names = get_selected_columns(signature, options)
        self._last_match = ColumnMap([], {}, {})  # consecutive requests usually share a header
        self._input_names: dict[str, str] = {}  # "" where two names differ only in case
        for name in self.specs:
            key = _normalize_name(name)
            self._input_names[key] = "" if key in self._input_names else name

    def is_header(self, row: Sequence[str]) -> bool:
        """Return whether `row` has the names of the inputs, the sample, `columns` or `keep`."""
        if _has_names(row, self._selected_names):
            return True
        if self.options.columns:
            return False
        return _has_names(row, self.options.keep or ()) or self.has_input_names(row)

    def has_input_names(self, row: Sequence[str]) -> bool:
        names = [target[0] for target in map(self._find_input, row) if target]
        if self.single_spec is not None:
            expected_count = self.single_width or len(list(filter(str.strip, row)))
            return names.count(self.single_spec.name) == expected_count > 0
        required_count = sum(not spec.optional for spec in self.specs.values())
        return 2 * len(names) >= max(min(required_count, len(strip_trailing_blank_cells(row))), 1)

    def match_names(self, names: Sequence[str], tensor_columns: Container[int] = ()) -> ColumnMap:
        """Match a header, or the `columns` option. A column with no name is skipped.

        A cell of one of `tensor_columns` is a list or a file, and can feed an input of any shape.
        """
        if (last_match := self._last_match).names == names and names and not tensor_columns:
            return last_match
        passthrough = {name: _find_column(name, names, "keep") for name in self.options.keep or ()}
        fills = self.options.missing
        if isinstance(fills, Mapping) and (unknown := fills.keys() - {"*", *names, *self.specs}):
            raise BadRequest(
                f"missing names {format_names(unknown)}; the table has {format_names(names)}."
            )
        selected = self._select_columns(names)
        indices = selected or [index for index, name in enumerate(names) if name]
        targets = {index: self._find_input(names[index]) for index in indices}
        unmatched = [i for i in indices if not targets[i] and i not in passthrough.values()]
        inputs: dict[str, list[int]] = {}
        for (name, _), index in sorted((target, i) for i, target in targets.items() if target):
            inputs.setdefault(name, []).append(index)
        # Unless every input has its columns, an unmatched column may be a misspelled input.
        absent = self.specs.keys() - find_unused_inputs(names, self.signature) - inputs.keys()
        invalid = self._find_width_mismatch(inputs, tensor_columns)
        if self.single_spec and (not inputs or (unmatched and (selected or absent or invalid))):
            if len(indices) != self.single_width:
                indices = [index for index in indices if index not in passthrough.values()]
            if len(indices) != self.single_width and indices:
                indices = indices[names[indices[0]] in _PANDAS_INDEX_NAMES :]
            inputs = {self.single_spec.name: indices}
        elif not inputs or (unmatched and absent):
            raise BadRequest(
                f"The table lacks {format_names(absent)}, and has "
                f"{format_names(names[i] for i in unmatched)}, which the model does not take. "
                f"Rename a misspelled column. {COLUMNS_HINT}"
            )
        if invalid := self._find_width_mismatch(inputs, tensor_columns):
            width = get_column_count(self.specs[invalid])
            expected = f"{width or 'some'} columns, such as {invalid}_0 and {invalid}_1,"
            raise BadRequest(
                f"{self.specs[invalid].label} takes {'one column' if width == 1 else expected} and "
                f"got {format_names(names[index] for index in inputs[invalid])}. {COLUMNS_HINT}"
            )
        self._last_match = columns = ColumnMap(names, inputs, passthrough)
        return columns

    def is_matrix_row(self, width: int) -> bool:
        """Return whether `width` cells are one row of a record, as 3 cells are for [-1, 10, 3]."""
        shape = (self.single_spec.shape or ()) if self.single_spec and not self.options.keep else ()
        return len(shape) > 2 and shape[1] != 1 and -1 not in shape[2:] and prod(shape[2:]) == width

    def _find_width_mismatch(
        self, inputs: dict[str, list[int]], tensor_columns: Container[int]
    ) -> str | None:
        for name, indices in inputs.items():
            width = len(indices)
            is_valid = get_column_count(self.specs[name]) in (None, width)
            is_valid |= width == 1 and indices[0] in tensor_columns
            if not (width and (is_valid or self.options.loose_shapes or self.is_matrix_row(width))):
                return name
        return None

    def _select_columns(self, names: Sequence[str]) -> list[int]:
        """Return the indices of the selected names. A repeated name takes each of its columns."""
        source = "columns" if self.options.columns else "The header of package --sample"
        is_selected = self.options.columns or _has_names(names, self._selected_names)
        if not is_selected and (not self._selected_names or self.has_input_names(names)):
            return []
        indices: dict[str, list[int]] = {}
        for index, name in enumerate(names):
            indices.setdefault(name, []).append(index)
        return [
            indices[name].pop(0) if indices.get(name) else _find_column(name, names, source)
            for name in self._selected_names
        ]

    def _find_input(self, column_name: str) -> tuple[str, int] | None:
        """Return the input name and element index for `x`, `X`, `x_2` or `x[2]`."""
        if len(column_name) > _MAX_NAME_LENGTH:
            return None
        key = _normalize_name(column_name)
        if name := column_name if column_name in self.specs else self._input_names.get(key):
            return name, 0
        if (match := _INDEXED_NAME.fullmatch(key)) and (name := self._input_names.get(match[1])):
            return (name, int(match[2])) if get_column_count(self.specs[name]) != 1 else None
        return None


def _has_names(row: Sequence[str], names: Sequence[str]) -> bool:
    return bool(names) and set(map(_normalize_name, names)) <= set(map(_normalize_name, row))


def _find_column(name: str, names: Sequence[str], source: str) -> int:
    if name in names:
        return names.index(name)
    if _normalize_name(name) in (keys := normalize_names(names)):
        return keys.index(_normalize_name(name))
    raise BadRequest(f"{source} names {format_value(name)}; the table has {format_names(names)}.")


def _normalize_name(name: str) -> str:
    return _fold_name(name) if len(name) <= _MAX_NAME_LENGTH else name


@lru_cache(maxsize=4096)
def _fold_name(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").replace("_", " ").split())
