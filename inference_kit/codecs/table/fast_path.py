"""Parses CSV of only numbers as JSON, by adding brackets. Each function returns None otherwise."""

import re
from contextlib import suppress

import numpy as np
import orjson

from inference_kit.codecs.json.reading import MIN_SIMDJSON_BYTES, parse_numeric_json
from inference_kit.codecs.table.columns import ColumnMatcher, reshape_columns
from inference_kit.codecs.table.layout import TableLayout
from inference_kit.codecs.table.numbers import NumberFormat, get_wide_type
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.nested import MAX_EXACT_FLOAT

_NUMERIC_BODY = re.compile(rb"[-\d][-+\d.,eE\n]*")


def is_eligible(matcher: ColumnMatcher) -> bool:
    """Return whether `parse_small_body` applies: one float input, and no option that affects it."""
    spec, options = matcher.single_spec, matcher.options
    has_names = options.columns or options.keep or options.header or matcher.signature.column_names
    is_default = options.separator in (None, ",") and options.decimal != "," and not has_names
    is_float_vector = spec and spec.dtype.numpy.kind == "f" and len(spec.shape or ()) < 3
    return bool(is_default and is_float_vector and options.pad_value is None)


def parse_small_body(body: bytes, matcher: ColumnMatcher) -> dict[str, Array] | None:
    """Parse a few comma-delimited rows with no layout detection."""
    if len(body) < MIN_SIMDJSON_BYTES and _NUMERIC_BODY.fullmatch(body):
        with suppress(ValueError):
            rows = orjson.loads(b"[[%b]]" % body.removesuffix(b"\n").replace(b"\n", b"],["))
            if (spec := matcher.single_spec) and len(rows[0]) == matcher.single_width:
                return {spec.name: reshape_columns(np.array(rows, np.float64), spec)}
    return None


def parse_numeric_chunk(
    chunk: str, layout: TableLayout, matcher: ColumnMatcher, number_format: NumberFormat
) -> dict[str, Array] | None:
    """Return each input's columns."""
    inputs, specs, delimiter = layout.columns.inputs, matcher.specs, layout.delimiter
    if layout.is_ragged or layout.columns.passthrough or "[" in chunk or '"' in chunk:
        return None
    if any(specs[name].dtype.numpy.kind not in "iuf" for name in inputs):
        return None
    if not number_format.is_unambiguous("." in chunk, delimiter != "," and "," in chunk):
        return None
    text = chunk.removesuffix("\n").removesuffix("\r").encode()
    if delimiter != ",":
        text = text.translate(bytes.maketrans(b"," + delimiter.encode(), b".,"))
    if b"\r" in text:  # whitespace to JSON, so each must be followed by a line feed
        codes = np.frombuffer(text + b"\0", np.uint8)
        if (codes[np.flatnonzero(codes == ord("\r")) + 1] != ord("\n")).any():
            return None
    table: Array | None = parse_numeric_json(b"[[%b]]" % text.replace(b"\n", b"],["), 2)
    if table is None or table.shape[1:] != (layout.width,):
        return None
    arrays: dict[str, Array] = {}
    for name, indices in inputs.items():
        columns = table if indices == list(range(layout.width)) else table[:, indices]
        wide_type = get_wide_type(specs[name].dtype)
        if wide_type is not np.float64 and columns.dtype != wide_type:
            is_inexact = (abs(columns) >= MAX_EXACT_FLOAT) | (columns != np.trunc(columns))
            if is_inexact.any() or (wide_type is np.uint64 and columns.min() < 0):
                return None
        arrays[name] = columns.astype(wide_type, copy=False)
    return arrays
