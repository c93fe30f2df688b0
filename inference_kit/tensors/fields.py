"""Treats the fields of JSON records as table columns: passed through, skipped or filled."""

import json
from collections.abc import Mapping, Set
from dataclasses import replace
from itertools import repeat
from operator import contains
from typing import Any

import numpy as np

from inference_kit.errors import BadRequest, format_value
from inference_kit.options import Options
from inference_kit.runtime import budget, settings
from inference_kit.tensors import missing, naming
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.ndarrays import make_object_array
from inference_kit.tensors.payload import ROW_LAYOUTS, Payload, RequestLayout
from inference_kit.tensors.signature import Signature, TensorSpec

PARAMETER_KEYS = {"parameters", "prompt_name"}  # never skipped as unused fields
_SCALAR_TYPES = {str, int, float, bool, type(None)}
_RECORD_LAYOUTS = (*ROW_LAYOUTS, RequestLayout.INSTANCE)


def convert_pandas_layout(payload: Payload) -> Payload:
    """Convert `{"age": {"0": 40, "1": 41}}`, the default of `DataFrame.to_json`, to two records."""
    values = payload.values
    if payload.layout is not RequestLayout.INSTANCE or type(values) is not dict:
        return payload
    indices = {tuple(column) if type(column) is dict else () for column in values.values()}
    if len(indices) != 1 or not "".join(indices.pop()).isdigit():
        return payload
    columns = {name: list(column.values()) for name, column in values.items()}
    return replace(payload, values=columns, layout=RequestLayout.RECORDS)


def add_passthrough_columns(payload: Payload, options: Options) -> Payload:
    """Return the payload with the text of the fields that `keep` names."""
    if not options.keep or payload.passthrough_columns is not None:
        return payload
    passthrough = {}
    for name in options.keep:
        if (column := _get_field(payload, name)) is not None:
            passthrough[name] = format_as_text(column)
        elif settings.is_batch_job():  # all chunks must have the same columns
            if not options.error_lines and payload.record_count != 0:
                raise BadRequest(
                    f"keep names {format_value(name)}, but the records have no such field."
                )
            passthrough[name] = make_object_array(
                [""] * (1 if payload.record_count is None else payload.record_count)
            )
    if payload.line_statuses:
        is_record = np.array([status is None for status in payload.line_statuses])
        for name, texts in passthrough.items():
            passthrough[name] = np.full(len(is_record), "", object)
            passthrough[name][is_record] = texts
    return replace(payload, passthrough_columns=passthrough)


def get_selected_columns(signature: Signature, options: Options) -> list[str]:
    """Return the names in `columns`; or the sample's, unless `columns` lacks one of those."""
    selected, recorded = list(filter(None, options.columns or ())), signature.column_names
    return list(recorded) if recorded and set(recorded) <= set(selected or recorded) else selected


def format_as_text(column: Any) -> Array:
    if isinstance(column, np.ndarray):
        column = (column.astype(str) if column.dtype.kind == "f" else column).tolist()
    return make_object_array(
        [value if type(value) is str else _format_value(value) for value in column]
    )


def convert_to_list(column: Any) -> Any:
    return column.tolist() if isinstance(column, np.ndarray) else column


def convert_booleans(column: Any) -> Any:
    """Return a column, or one cell, with 1 and 0 for true and false."""
    if isinstance(column, np.ndarray):
        return column.astype(np.uint8) if column.dtype == bool else column
    if isinstance(column, list) and bool in set(map(type, column)):
        return [int(value) if type(value) is bool else value for value in column]
    return int(column) if type(column) is bool else column


def resolve_input_values(
    payload: Payload, signature: Signature, options: Options, strict: bool
) -> tuple[dict[str, Any], RequestLayout]:
    """Return the values by name, with missing values filled. `strict` drops unused fields."""
    values, layout = naming.match_input_names(payload, signature, strict)
    specs, optional_features = signature.inputs, set[str]()
    if naming.are_features(values, layout, signature):
        if signature.features:
            specs, optional_features = signature.column_specs, signature.features_with_default
    elif options.columns or signature.column_names:
        spec = specs.get(naming.get_single_input_name(signature) or "")
        if spec and spec.name not in values:
            selected = get_selected_columns(signature, options)
            values = _combine_fields(values, selected, spec, payload, options) or values
    if options.missing is not None or len(values) > 1:
        has_records = payload.layout in _RECORD_LAYOUTS
        is_table = has_records and len(values) > 1
        for name in values.keys() & specs.keys():
            fill = missing.get_fill_value(specs[name], options, "", name in optional_features)
            kind = specs[name].dtype.numpy.kind
            if is_table and kind in "iuf" and (strict or fill is not None):
                values[name] = convert_booleans(values[name])
            values[name] = missing.fill_missing(values[name], fill, has_records)
            # `missing` makes a null string empty, but does not supply an absent feature.
            is_nullable = is_table and kind == "O" and options.missing is not None
            if is_nullable and name not in optional_features and _is_in_all_rows(payload, name):
                values[name] = missing.fill_missing(values[name], "")
    if strict and not values.keys() <= specs.keys() and layout is not RequestLayout.EXAMPLES:
        used = specs.keys() - naming.find_unused_inputs(values, signature)
        for name in _find_unused_fields(values, used, payload, options) - set(signature.composites):
            del values[name]
    return values, layout


def _combine_fields(
    values: Mapping[str, Any],
    names: list[str],
    spec: TensorSpec,
    payload: Payload,
    options: Options,
) -> dict[str, Any] | None:
    """Return a single input made of the fields `names`, or None if the records lack one."""
    if not names or not all(name in values and _is_scalar(values[name], payload) for name in names):
        return None
    if (PARAMETER_KEYS & values.keys()).difference(names, options.keep or ()):
        return None  # rejected as an unknown input
    fills = {name: missing.get_fill_value(spec, options, name, False) for name in names}
    columns = [missing.fill_missing(convert_booleans(values[n]), fills[n], True) for n in names]
    if len(columns) == 1 or payload.layout is RequestLayout.INSTANCE:
        return {spec.name: columns[0] if len(columns) == 1 else columns}
    budget.reserve_memory(40 * len(columns) * len(columns[0]), spec.label)
    return {spec.name: list(map(list, zip(*map(convert_to_list, columns), strict=True)))}


def _find_unused_fields(
    values: Mapping[str, Any], used: Set[str], payload: Payload, options: Options
) -> set[str]:
    """Return the fields that the model does not take, and that cannot be meant for it.

    Unless every input is present, a field may be a misspelled input. Beside inputs that are lists,
    another list is probably a tensor that the caller expects the model to use.
    """
    passthrough = (values.keys() - used).intersection(options.keep or ())
    extra = values.keys() - used - PARAMETER_KEYS
    if not all(name in values and _is_in_all_rows(payload, name) for name in used):
        return passthrough if len(passthrough) < len(values) else set()
    if used and all(_is_scalar(values[name], payload) for name in used):
        return passthrough | extra
    return passthrough | {name for name in extra if _is_scalar(values[name], payload)}


def _is_in_all_rows(payload: Payload, name: str) -> bool:
    return not isinstance(payload.values, list) or all(map(contains, payload.values, repeat(name)))


def _is_scalar(field: Any, payload: Payload) -> bool:
    """Return whether the field has one scalar per record, like a table column."""
    if payload.layout not in ROW_LAYOUTS:
        return payload.layout is RequestLayout.INSTANCE and type(field) in _SCALAR_TYPES
    if isinstance(field, np.ndarray) and field.dtype != object:
        return field.ndim == 1
    return isinstance(field, list | np.ndarray) and set(map(type, field)) <= _SCALAR_TYPES


def _get_field(payload: Payload, name: str) -> Any:
    """Return the field's value in each record, or None if no record has it."""
    if isinstance(values := payload.values, Mapping):
        if name not in values:
            return None
        return column if isinstance(column := values[name], list) or np.ndim(column) else [column]
    rows = values if isinstance(values, list) else ()
    if any(type(row) is dict and name in row for row in rows):
        return [row.get(name) if type(row) is dict else None for row in rows]
    return None


def _convert_item(item: Any) -> Any:
    return item.tolist() if isinstance(item, np.ndarray) else str(item)


def _format_value(value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_convert_item)
    try:
        return value.decode() if isinstance(value, bytes) else "" if value is None else str(value)
    except UnicodeDecodeError:
        raise BadRequest(f"keep requires UTF-8 text, got {format_value(value)}.") from None
