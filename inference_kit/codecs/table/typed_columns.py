"""Converts typed columns, such as Parquet's, to the values that the same table has in CSV."""

from itertools import chain
from typing import Any

import numpy as np

from inference_kit.codecs.cell_text import format_column
from inference_kit.codecs.table.columns import ColumnMap, ColumnMatcher, reshape_columns
from inference_kit.codecs.table.numbers import MISSING_REASON, NumberFormat, parse_numbers
from inference_kit.codecs.table.values import get_fill_values
from inference_kit.tensors import fields, missing
from inference_kit.tensors.dtypes import DType
from inference_kit.tensors.payload import Payload, RequestLayout


def make_payload(values: list[Any], columns: ColumnMap, matcher: ColumnMatcher) -> Payload:
    """`values` has an array, or a list with None for each null, by column index."""
    inputs: dict[str, Any] = {}
    for name, indices in columns.inputs.items():
        spec, fills = matcher.specs[name], get_fill_values(name, columns, matcher)
        pairs = zip(indices, fills, strict=True)
        parts = [_convert_column(values[index], spec.dtype, fill) for index, fill in pairs]
        allows_null = matcher.options.missing is not None and name not in matcher.optional_features
        if spec.dtype.is_string and allows_null:
            parts = [missing.fill_missing(part, "") for part in parts]
        if all(isinstance(part, np.ndarray) and part.ndim == 1 for part in parts):
            inputs[name] = reshape_columns(np.column_stack(parts), spec)
        elif len(parts) == 1:
            inputs[name] = parts[0]
        else:
            rows = zip(*map(fields.convert_to_list, parts), strict=True)
            inputs[name] = [None if row.count(None) == len(row) else list(row) for row in rows]
    texts = {name: fields.format_as_text(values[i]) for name, i in columns.passthrough.items()}
    return Payload(inputs, RequestLayout.RECORDS, passthrough_columns=texts)


def concatenate_column(parts: list[Any]) -> Any:
    row_shapes = {part.shape[1:] if isinstance(part, np.ndarray) else None for part in parts}
    if len(row_shapes) == 1 and None not in row_shapes:
        column = np.concatenate(parts)
        return format_column(column) if column.dtype.kind in "mM" else column
    return list(chain.from_iterable(map(fields.convert_to_list, parts)))


def _convert_column(column: Any, dtype: DType, fill: Any) -> Any:
    """Return the column as text for a string input, else as numbers, with nulls replaced."""
    if isinstance(column, np.ndarray) and not dtype.is_string:
        return missing.fill_missing(fields.convert_booleans(column), fill)
    values = fields.convert_to_list(column)
    types = set(map(type, values))
    if types & {list, bytes}:
        return values
    if dtype.is_string:
        texts = [None if value is None or value != value else str(value) for value in values]
        return missing.fill_missing(texts, fill, matches_tokens=True)
    if str in types:
        values = [value or "" for value in values]
        numbers, reasons = parse_numbers(values, dtype, NumberFormat(".", " ,"))
        invalid = {text: fill if reasons[text] == MISSING_REASON else text for text in reasons}
        return list(map(invalid.get, values, numbers.tolist()))  # `cast` rejects what remains text
    values = fields.convert_booleans(values)
    if fill is None:
        return values
    return _convert_column(np.array([fill if v is None else v for v in values]), dtype, fill)
