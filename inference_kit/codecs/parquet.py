"""Parquet. pyarrow is imported on first use, and is bundled only with --parquet."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from inference_kit.codecs import media
from inference_kit.codecs.cell_text import format_column
from inference_kit.codecs.table import typed_columns
from inference_kit.codecs.table.columns import ColumnMap, ColumnMatcher
from inference_kit.errors import (
    BadRequest,
    NotAcceptable,
    UnsupportedMediaType,
    format_names,
    format_value,
)
from inference_kit.options import Options
from inference_kit.runtime import budget
from inference_kit.runtime.scope import check_deadline
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.ndarrays import get_row_count
from inference_kit.tensors.payload import LineStatus, Payload, ResponseLayout, Source
from inference_kit.tensors.signature import Signature

_BATCH_VALUES, _BATCH_BYTES = 1 << 18, 1 << 27
_DESCRIPTION = "The decompressed Parquet file"
_PERIOD_UNITS = {"Y-DEC": "Y", "A-DEC": "Y", "M": "M", "D": "D", "min": "m", "s": "s"}


def decode_parquet(body: bytes, content_type: media.MediaType, options: Options) -> Source:
    pa = _import_pyarrow(UnsupportedMediaType)
    budget.mark_request_large()

    def make_payload(signature: Signature) -> Payload:
        matcher = ColumnMatcher(signature, options)
        try:
            file = pa.parquet.ParquetFile(pa.BufferReader(body))
            names, inputs, passthrough = columns = match_schema(file.schema_arrow, matcher)
            specs = matcher.specs
            is_text = {names[i]: specs[n].dtype.is_string for n in inputs for i in inputs[n]}
            is_text |= {names[index]: True for index in passthrough.values()}
            values = _read_columns(pa, body, file.metadata, is_text, options)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise BadRequest(f"The body is not a valid Parquet file: {error}") from None
        return typed_columns.make_payload(list(map(values.get, names)), columns, matcher)

    return Source(make_payload)


def match_schema(schema: Any, matcher: ColumnMatcher) -> ColumnMap:
    """pandas' index is a column only if the model or an option names it."""
    requested = {*matcher.specs, *(matcher.options.keep or ()), *(matcher.options.columns or ())}
    index_names = (schema.pandas_metadata or {}).get("index_columns", ())
    names = ["" if name in index_names and name not in requested else name for name in schema.names]
    types = enumerate(schema.types)
    tensor_columns = {i for i, t in types if t.num_fields or str(t) in ("binary", "large_binary")}
    return matcher.match_names(names, tensor_columns)


def validate_output_names(names: list[str]) -> None:
    _import_pyarrow(NotAcceptable)


def encode_parquet(outputs: Mapping[str, Array], layout: ResponseLayout) -> bytes:
    """Write a row per record and a column per output. Several values become a list."""
    pa = _import_pyarrow(NotAcceptable)
    return _write_table(pa, _convert_outputs(pa, outputs))


def encode_with_errors(
    outputs: Mapping[str, Array], passthrough: Any, lines: Sequence[LineStatus | None] | None
) -> bytes:
    """Add a column `error`. An invalid record's row has only that and the passthrough columns."""
    pa = _import_pyarrow(NotAcceptable)
    columns = _convert_outputs(pa, outputs)
    lines = lines or [None] * (get_row_count(outputs) or 0)
    indices = [
        index for index, status in enumerate(lines) if not status or status.line_type == "error"
    ]
    errors = [status.text if status else None for status in map(lines.__getitem__, indices)]
    is_invalid = np.fromiter(map(bool, errors), bool, len(errors))
    if "error" in outputs or len(errors) - is_invalid.sum() != get_row_count(outputs):
        raise NotAcceptable("error_lines needs a row per record, and no output named 'error'.")
    budget.reserve_memory(2 * sum(map(len, filter(None, errors))), "The Parquet response")
    rows = pa.array(np.cumsum(~is_invalid) - 1, mask=is_invalid)
    columns = {name: column.take(rows) for name, column in columns.items()}
    columns |= {name: pa.array(texts[indices], pa.string()) for name, texts in passthrough.items()}
    return _write_table(pa, columns | {"error": pa.array(errors, pa.string())})


def _convert_outputs(pa: Any, outputs: Mapping[str, Array]) -> dict[str, Any]:
    if get_row_count(outputs) is None:
        raise NotAcceptable(f"Parquet needs a row of {format_names(outputs)} per record. Use npz.")
    budget.reserve_memory(
        3 * sum(array.nbytes for array in outputs.values()), "The Parquet response"
    )
    return {name: _convert_to_arrow(pa, array, name) for name, array in outputs.items()}


def _write_table(pa: Any, columns: dict[str, Any]) -> bytes:
    pa.parquet.write_table(pa.table(columns), sink := pa.BufferOutputStream())
    return bytes(sink.getvalue())


def _import_pyarrow(error_type: type[BadRequest]) -> Any:
    try:
        import pyarrow.compute
        import pyarrow.parquet
    except ImportError:
        raise error_type("This endpoint has no Parquet library. Package with --parquet.") from None
    return pyarrow


def _read_columns(
    pa: Any, body: bytes, metadata: Any, is_text: dict[str, bool], options: Options
) -> dict[str, Any]:
    """Read the columns in `is_text`. A small file may expand to any size, so reserve first."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    names = is_text.keys()
    chunks = [c for c in chunks if names & {c.path_in_schema, c.path_in_schema.split(".")[0]}]
    value_count = sum(chunk.num_values for chunk in chunks)
    byte_count = 16 * value_count + sum(chunk.total_uncompressed_size for chunk in chunks)
    options.check_bytes(byte_count, _DESCRIPTION)
    budget.reserve_memory(byte_count, _DESCRIPTION)
    # Strings are read dictionary-encoded, so that repeated values are counted before they expand.
    strings = [chunk for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"]
    deltas = [chunk for chunk in strings if any(e.startswith("DELTA") for e in chunk.encodings)]
    paths = {chunk.path_in_schema for chunk in strings} - {chunk.path_in_schema for chunk in deltas}
    batch_sizes = [_BATCH_BYTES // (chunk.total_uncompressed_size + 1) for chunk in deltas]
    batch_size = min([_BATCH_VALUES * metadata.num_rows // max(value_count, 1), *batch_sizes])
    file = pa.parquet.ParquetFile(pa.BufferReader(body), metadata=metadata, read_dictionary=paths)
    parts: dict[str, list[Any]] = {name: [] for name in is_text}
    for batch in file.iter_batches(max(batch_size, 1), columns=list(is_text), use_threads=False):
        check_deadline()
        for name in is_text:
            field = batch.schema.field(name)
            parts[name].append(_convert_from_arrow(pa, batch[name], field, is_text[name], options))
    return {name: typed_columns.concatenate_column(columns) for name, columns in parts.items()}


def _convert_from_arrow(pa: Any, column: Any, field: Any, is_text: bool, options: Options) -> Any:
    """Return an array for rectangular numbers with no nulls and for timestamps, else a list."""
    if (field.metadata or {}).get(b"ARROW:extension:name") == b"pandas.period":
        frequency = json.loads(field.metadata[b"ARROW:extension:metadata"])["freq"]
    else:  # pandas registers the type, if the script imports it
        frequency = getattr(field.type, "freq", None)
    types, shape, leaves, is_rectangular = pa.types, [len(column)], column, True
    while hasattr(leaves.type, "value_field"):  # any list type
        lengths = pa.compute.unique(pa.compute.list_value_length(leaves)).to_pylist()
        is_rectangular = is_rectangular and len(lengths) == 1 and None not in lengths
        shape += lengths[:1]
        leaves = leaves.flatten()
    if (dtype := leaves.type).num_fields:
        raise BadRequest(
            f"Column {format_value(field.name)} has type {dtype}. Use a column per field."
        )
    is_number = types.is_integer(dtype) or types.is_floating(dtype) or types.is_boolean(dtype)
    if is_number and is_rectangular and not (leaves.null_count or is_text or frequency):
        return leaves.to_numpy(zero_copy_only=False).reshape(shape)
    byte_count = leaves.nbytes
    if types.is_dictionary(dtype):
        lengths = pa.compute.binary_length(leaves.dictionary).take(leaves.indices)
        byte_count = pa.compute.sum(lengths).as_py() or 0
    options.check_bytes(byte_count, _DESCRIPTION)
    budget.reserve_memory(3 * byte_count + 64 * len(leaves), _DESCRIPTION)
    if leaves is not column:
        return column.to_pylist()
    if frequency:
        return _format_periods(getattr(column, "storage", column), frequency, field.name)
    if types.is_duration(dtype) or (types.is_timestamp(dtype) and not dtype.tz):
        return column.to_numpy(zero_copy_only=False)  # formatted as one column, once concatenated
    if is_text and types.is_floating(dtype):
        return format_column(column.to_numpy(zero_copy_only=False))
    if types.is_temporal(dtype) or types.is_decimal(dtype):
        return [None if value is None else str(value) for value in column.to_pylist()]
    return (column.dictionary_decode() if types.is_dictionary(dtype) else column).to_pylist()


def _format_periods(column: Any, frequency: str, name: str) -> list[str | None]:
    """Format pandas periods, which are stored as counts since 1970."""
    if frequency == "Q-DEC":
        return [None if n is None else f"{1970 + n // 4}Q{n % 4 + 1}" for n in column.to_pylist()]
    if not (unit := _PERIOD_UNITS.get(frequency)):
        raise BadRequest(
            f"Column {format_value(name)} has {format_value(frequency)} periods. Send it as text."
        )
    texts = np.array(column.to_pylist(), f"M8[{unit}]").astype(str).tolist()
    return [None if text == "NaT" else text.replace("T", " ") for text in texts]


def _convert_to_arrow(pa: Any, array: Array, name: str) -> Any:
    flat = np.ascontiguousarray(array, np.float32 if array.dtype == np.float16 else None).ravel()
    try:
        column = pa.array(flat.tolist() if flat.dtype.kind in "OSU" else flat)
    except (pa.ArrowException, OverflowError) as error:
        raise NotAcceptable(f"Parquet cannot hold {format_value(name)}: {error}.") from None
    if pa.types.is_binary(column.type) and not name.endswith("_bytes"):
        with suppress(pa.ArrowInvalid):  # not UTF-8
            column = column.cast(pa.string())
    for axis in () if array.shape[1:] == (1,) else range(array.ndim - 1, 0, -1):
        offsets = np.arange(np.prod(array.shape[:axis]) + 1, dtype=np.int32) * array.shape[axis]
        column = pa.ListArray.from_arrays(offsets, column)
    return column
