"""Decodes a CSV or TSV body: detects the layout and number format once, then parses in chunks."""

import re
from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np

from inference_kit.codecs import media
from inference_kit.codecs.table import fast_path, values
from inference_kit.codecs.table import layout as layouts
from inference_kit.codecs.table.columns import ColumnMatcher, reshape_columns
from inference_kit.codecs.table.job_header import decode_job_header
from inference_kit.codecs.table.layout import TableLayout
from inference_kit.codecs.table.numbers import NumberFormat, choose_number_format
from inference_kit.codecs.table.rows import BLANK, EMPTY_ROW, RowChunk, RowReader, find_content_end
from inference_kit.errors import BadRequest
from inference_kit.options import Options
from inference_kit.runtime import budget, settings
from inference_kit.tensors.ndarrays import make_object_array
from inference_kit.tensors.payload import LineStatus, Payload, RequestLayout, Source
from inference_kit.tensors.signature import Signature

_TOTALS_WORDS = "tota+l[es]?|sum|summe|suma|gesamt|合[计計]|итого"
_TOTALS_LABEL = re.compile(
    rf'(?i)[ ",;\t|]*(grand |sub-?)?({_TOTALS_WORDS})( \w+)?[ :"]*([,;\t|]|$)'
)
_TOTALS_ROW = LineStatus(
    "error", "the last row is labeled as a total of the rows above. Remove it."
)
# By the identity of a signature, options and a Content-Type. The value keeps those three alive.
_matchers: dict[tuple[int, ...], tuple[ColumnMatcher, bool, object]] = {}


def decode_csv(body: bytes, content_type: media.MediaType, options: Options) -> Source:
    return Source(lambda signature: _decode_table(body, content_type, options, signature))


def _decode_table(
    body: bytes, content_type: media.MediaType, options: Options, signature: Signature
) -> Payload:
    if (entry := _matchers.get(key := (id(signature), id(options), id(content_type)))) is None:
        if len(_matchers) >= 256:
            _matchers.clear()
        matcher = ColumnMatcher(signature, layouts.apply_content_type(options, content_type))
        is_eligible = "charset" not in content_type.parameters and fast_path.is_eligible(matcher)
        entry = _matchers[key] = matcher, is_eligible, (options, content_type)
    (matcher, is_eligible, _), is_batch_job = entry, settings.is_batch_job()
    if is_eligible and not is_batch_job and (inputs := fast_path.parse_small_body(body, matcher)):
        return Payload(inputs, RequestLayout.RECORDS, passthrough_columns={})
    text = media.decode_text(body, content_type)
    budget.reserve_memory(len(text) * (1 if text.isascii() else 4), "The table's text")
    decimals = set[str]()  # all chunks of a job use one format, so their cells do not determine it
    if is_batch_job:
        job_header = decode_job_header(settings.get_table_sample())
        is_single_record = settings.is_single_record_strategy()
        layout = layouts.detect_chunk_layout(text, matcher, job_header, is_single_record)
    else:
        layout = layouts.detect_layout(text, matcher)
        needs_scan = layout.delimiter == ";" or values.has_decimal_commas(text, layout.delimiter)
        if not matcher.options.decimal:
            decimals = values.scan_decimals(text, layout, matcher) if needs_scan else {"."}
    number_format = choose_number_format(decimals, layout.delimiter, matcher.options.decimal)
    return _parse_table(text, layout, matcher, number_format, is_batch_job)


def _parse_table(
    text: str, layout: TableLayout, matcher: ColumnMatcher, numbers: NumberFormat, is_job: bool
) -> Payload:
    converter = values.CellConverter(layout, matcher, numbers)
    matrix_shape = _get_matrix_shape(layout, matcher, is_job)
    error_lines = matcher.options.error_lines and not matrix_shape
    empty_row_status = None if converter.is_empty_row_valid() else BLANK if is_job else EMPTY_ROW
    reader = RowReader(text, layout, empty_row_status, is_job)
    # In a batch job, each input line has an output line.
    lines: list[LineStatus | None] = [BLANK] * (len(layout.preamble) * is_job)
    if is_job and layout.has_header:
        lines[-1] = LineStatus("header", layout.preamble[-1].strip())
    parts: dict[str, list[Any]] = {name: [] for name in layout.columns.inputs}
    passthrough = {name: [""] * len(lines) for name in layout.columns.passthrough}
    while chunk_text := reader.peek_chunk():
        if arrays := fast_path.parse_numeric_chunk(chunk_text, layout, matcher, numbers):
            lines += [None] * len(reader.skip_chunk(len(next(iter(arrays.values())))))
        else:
            with budget.borrow_memory(
                converter.estimate_cell_bytes(chunk_text), "The table's cells"
            ):
                chunk = reader.split_chunk(chunk_text)
                arrays, statuses = converter.convert_chunk(chunk)
            budget.reserve_memory(converter.estimate_value_bytes(chunk), "The table")
            if not error_lines and any(statuses):
                _raise_first_error(zip(chunk.line_numbers, statuses, strict=True), layout)
            lines += statuses if is_job else [status for status in statuses if status is not BLANK]
            for name, index in layout.columns.passthrough.items():
                passthrough[name] += _get_passthrough_cells(chunk, index, layout.width, is_job)
        for name, array in arrays.items():
            parts[name].append(array)
    if not lines:
        raise BadRequest("The table has no rows: it is empty, or only a header. Send a record.")
    inputs = {name: _join_chunks(parts.pop(name), name, layout, matcher) for name in list(parts)}
    if matrix_shape:
        return Payload({name: rows.reshape(1, -1, *matrix_shape) for name, rows in inputs.items()})
    last = next((index for index in reversed(range(len(lines))) if lines[index] is not BLANK), 0)
    if not lines[last] and (line_number := _find_totals_row(text, layout, inputs, is_job)):
        if not error_lines:
            _raise_first_error([(line_number, _TOTALS_ROW)], layout)
        lines[last], inputs = _TOTALS_ROW, {name: rows[:-1] for name, rows in inputs.items()}
    has_statuses = len(lines) > len(next(iter(inputs.values())))
    texts = {name: make_object_array(column) for name, column in passthrough.items()}
    return Payload(
        inputs,
        RequestLayout.RECORDS,
        line_statuses=lines if has_statuses else None,
        passthrough_columns=texts,
    )


def _raise_first_error(
    statuses: Iterable[tuple[int, LineStatus | None]], layout: TableLayout
) -> None:
    for line_number, status in statuses:
        if status and status is not BLANK:
            may_be_header = line_number == 1 and not any(layout.columns.names)
            hint = " If it is a header, set --header." * may_be_header
            raise BadRequest(f"On line {line_number} of the table, {status.text}{hint}")


def _find_totals_row(text: str, layout: TableLayout, inputs: Any, is_job: bool) -> int | None:
    """Return the last row's line number, if it has a label such as "Total" and a column's sum."""
    end = find_content_end(text, f" \r\n{layout.delimiter}")
    start = text.rfind("\n", 0, end) + 1 or text.rfind("\r", 0, end) + 1
    # The label is the first cell, the second (after a pandas index), or the last.
    offsets = start, *(find(layout.delimiter, start, end) + 1 for find in (text.find, text.rfind))
    if not any(_TOTALS_LABEL.match(text, offset or start, end) for offset in offsets):
        return None
    for array in inputs.values():
        if isinstance(array, np.ndarray) and array.dtype.kind in "iuf":
            last, sums = abs(array[-1]), abs(np.nansum(array[:-1], axis=0))
            is_partial = is_job and not layout.has_header  # the chunk may lack the first rows
            is_total = last >= 0.99 * sums if is_partial else np.isclose(last, sums, rtol=0.01)
            if np.any(is_total & (last > 0)):
                return (text.count("\n", 0, end) or text.count("\r", 0, end)) + 1
    return None


def _get_matrix_shape(layout: TableLayout, matcher: ColumnMatcher, is_job: bool) -> tuple[int, ...]:
    """Return the shape of a line if the entire table is one record, else ()."""
    spec, width = matcher.single_spec, len(next(iter(layout.columns.inputs.values())))
    if not (spec and spec.shape and matcher.is_matrix_row(width) and matcher.single_width != width):
        return ()
    if is_job:
        raise BadRequest(f"In a batch job each line is a record. Write all of {spec} on one line.")
    return spec.shape[2:]


def _get_passthrough_cells(
    chunk: RowChunk, index: int, width: int, is_batch_job: bool
) -> list[str]:
    """Return a column's text per response line. A row of another width has only its first cell."""
    if not chunk.raw_rows:
        return chunk.cells[index::width] or [""] * (len(chunk.statuses) * is_batch_job)
    cells = iter(chunk.cells[index::width])
    return [
        (row[0] if row and isinstance(row, list) and not index else "") if status else next(cells)
        for status, row in zip(chunk.statuses, chunk.raw_rows, strict=True)
        if is_batch_job or status is not BLANK
    ]


def _join_chunks(parts: list[Any], name: str, layout: TableLayout, matcher: ColumnMatcher) -> Any:
    if layout.is_ragged or not parts:
        return list(chain.from_iterable(parts))
    if name in matcher.optional_features and any(part.dtype == object for part in parts):
        rows = chain.from_iterable(part.tolist() for part in parts)
        if len(layout.columns.inputs[name]) == 1:
            return [row[0] for row in rows]
        return [[value for value in row if value is not None] or None for row in rows]
    with budget.borrow_memory(sum(part.nbytes for part in parts), "The table"):
        columns = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return reshape_columns(columns, matcher.specs[name])
