"""Determines a table's delimiter, header and column map from its first lines."""

import csv
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import islice, takewhile
from typing import Any, NamedTuple

from inference_kit.codecs import media
from inference_kit.codecs.table import header as headers
from inference_kit.codecs.table.columns import ColumnMap, ColumnMatcher, strip_trailing_blank_cells
from inference_kit.codecs.table.header import Line
from inference_kit.codecs.table.numbers import is_number_or_missing
from inference_kit.errors import BadRequest, TooLarge, format_names, format_value
from inference_kit.options import Options

LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_DELIMITERS = ",;\t|"
_SAMPLE_LINES, _SAMPLE_LENGTH, _SAMPLE_LINE_LENGTH = 16, 1 << 19, 1 << 12
_MAX_COLUMNS = 2_000_000
_BLANK_LINES = re.compile(r"[ \r\n]*[\r\n]")
_EXCEL_DELIMITER = re.compile(r'"?sep=([,;\t|])"?\s*')
_CONTENT_TYPE_PARAMETERS: dict[str, dict[str, Any]] = {
    "header": {"present": True, "absent": False},  # RFC 4180
    "separator": {",": ",", ";": ";", "tab": "\t", "|": "|"},
    "decimal": {".": ".", ",": ","},
}


class TableStart(NamedTuple):
    delimiter: str
    lines: list[Line]  # the first lines that are not blank
    directive_line: int  # the line number of Excel's `sep=;`, or 0


class TableLayout(NamedTuple):
    delimiter: str
    preamble: list[str]  # the lines before the first record
    has_header: bool  # as the last line of the preamble
    columns: ColumnMap
    width: int
    is_ragged: bool = False  # rows may have any length, and are padded later
    preserves_spaces: bool = False  # after a delimiter, as AWS's handler does for text


def apply_content_type(options: Options, content_type: media.MediaType) -> Options:
    """Return `options`, overridden by the Content-Type's parameters."""
    overrides: dict[str, Any] = {"separator": "\t"} if content_type.name == media.TSV else {}
    for name, values in _CONTENT_TYPE_PARAMETERS.items():
        if (text := content_type.parameters.get(name)) is None:
            continue
        if text.lower() not in values:
            raise BadRequest(
                f"Content-Type has {name}={format_value(text)}; expected {format_names(values)}."
            )
        overrides[name] = values[text.lower()]
    return replace(options, **overrides) if overrides else options


def detect_layout(text: str, matcher: ColumnMatcher) -> TableLayout:
    """Return the layout of a complete table."""
    start = parse_table_start(text, matcher)
    header = headers.find_header(start.lines, matcher, may_infer=True)
    if matcher.options.header and start.lines:
        header = header or start.lines[0]
    return _make_layout(text, start, header, header, matcher)


def detect_chunk_layout(
    text: str, matcher: ColumnMatcher, job_header: str, is_single_record: bool
) -> TableLayout:
    """Return the layout of a batch job's chunk, which may start at any line of a file."""
    start, header = parse_table_start(text, matcher), None
    if job_header:
        (expected,) = _parse_lines([job_header], start.delimiter)
        header = headers.find_job_header(start.lines, expected)
        return _make_layout(text, start, header, expected, matcher)
    with suppress(BadRequest):  # a header below records is an invalid record
        # With one record per request, every invalid record is a first line.
        may_infer = bool(matcher.options.header) or not is_single_record
        header = headers.find_header(start.lines, matcher, may_infer)
    layout = _make_layout(text, start, header, header, matcher)
    if header is None:
        return layout
    with suppress(BadRequest):  # the later chunks have no header, and must be read the same way
        records = start._replace(lines=start.lines[start.lines.index(header) + 1 :] or [header])
        if _make_layout(text, records, None, None, matcher).columns[1:] == layout.columns[1:]:
            return layout
    raise BadRequest(
        "In a batch job only a file's first chunk has the header, so all files must have the job's "
        f"columns in the same order. Set {','.join(layout.columns.names)!r} as --columns or "
        "INFERENCE_KIT_COLUMNS, or run a separate job for this file."
    )


def skip_blank_lines(text: str, offset: int) -> tuple[int, int]:
    """Return the offset after the blank lines at `offset`, and their count."""
    blank = match[0] if (match := _BLANK_LINES.match(text, offset)) else ""
    return offset + len(blank), blank.count("\n") + blank.count("\r") - blank.count("\r\n")


def parse_table_start(text: str, matcher: ColumnMatcher) -> TableStart:
    offset, blank_count = skip_blank_lines(text, 0)
    matches = islice(LINE.finditer(text, offset), _SAMPLE_LINES)
    texts = [line[0] for line in takewhile(lambda m: m.start() < offset + _SAMPLE_LENGTH, matches)]
    if texts and len(texts[-1]) > _MAX_COLUMNS < max(map(texts[-1].count, _DELIMITERS)):
        raise TooLarge(f"The table has over {_MAX_COLUMNS:,} columns. Send the values as npy.")
    if texts and (directive := _EXCEL_DELIMITER.fullmatch(texts[0])):
        lines = _parse_lines(texts[1:], directive[1], blank_count + 1)
        return TableStart(directive[1], lines, blank_count + 1)
    if (delimiter := matcher.options.separator) is None:
        # One column of numbers with decimal commas has no delimiter at all.
        present = "".join([",;" if matcher.options.decimal == "," else ",", *texts])
        delimiter, *others = (candidate for candidate in _DELIMITERS if candidate in present)
        if others:
            delimiter = max(
                delimiter, *others, key=lambda d: _compute_delimiter_score(d, texts, matcher)
            )
    return TableStart(delimiter, _parse_lines(texts, delimiter, blank_count), 0)


def _parse_lines(texts: list[str], delimiter: str, skipped_count: int = 0) -> list[Line]:
    lines, reader = [], csv.reader(texts, delimiter=delimiter, skipinitialspace=True)
    with suppress(csv.Error):  # RowReader reports it, with the line number
        for cells in reader:
            if any(map(str.strip, cells)):
                lines.append(Line(skipped_count + reader.line_num, cells))
    return lines


def _compute_delimiter_score(
    delimiter: str, texts: list[str], matcher: ColumnMatcher
) -> tuple[int, int]:
    """Return the width of the header that `delimiter` yields, and the number of valid rows."""
    texts = [text[:_SAMPLE_LINE_LENGTH].rstrip("\r\n") + "\n" for text in texts]
    rows = [line.cells for line in _parse_lines(texts, delimiter)]
    header_rows = filter(matcher.is_header, rows[:1] if matcher.is_single_text else rows)
    width = len(matcher.options.columns or ()) or matcher.single_width
    if matcher.is_single_numeric and not matcher.options.columns:
        numeric_rows = (row for row in rows if all(map(is_number_or_missing, row)))
        valid_count = sum((len(row) > 1) == (width != 1) for row in numeric_rows)
    else:
        valid_count = sum(len(row) == width for row in rows)
    return max(map(len, header_rows), default=1), valid_count


def _make_layout(
    text: str, start: TableStart, header: Line | None, names: Line | None, matcher: ColumnMatcher
) -> TableLayout:
    """`header` is the header line in `text`. `names` is that line, or the batch job's header."""
    spec, options = matcher.single_spec, matcher.options
    if names:
        columns = matcher.match_names(list(map(str.strip, strip_trailing_blank_cells(names.cells))))
    elif options.columns:
        columns = matcher.match_names([name or "" for name in options.columns])
    elif spec is None or options.keep:
        raise BadRequest(
            f"The table has no header that names {format_names(options.keep or matcher.specs)}. "
            "Add one, or set --columns. For a preprocess that takes other columns, set "
            "request_inputs."
        )
    else:
        width = _infer_width(start.lines, matcher, is_vector=len(spec.shape or ()) < 3)
        columns = ColumnMap([""] * width, {spec.name: list(range(width))}, {})
    line_count = header.number if header else start.directive_line
    preamble = [line[0] for line in islice(LINE.finditer(text), line_count)]
    is_ragged = (
        options.pad_value is not None
        and (spec is not None and matcher.single_width != 1 and len(spec.shape or ()) < 3)
        and columns[1:] == ({spec.name: list(range(len(columns.names)))}, {})
    )
    preserves_spaces = matcher.is_single_text and not any(columns.names)
    row_format = len(columns.names), is_ragged, preserves_spaces
    return TableLayout(start.delimiter, preamble, bool(header), columns, *row_format)


def _infer_width(lines: list[Line], matcher: ColumnMatcher, is_vector: bool) -> int:
    """Return the width of a table with no column names: the input's, else the most common."""
    if matcher.single_width and is_vector and not matcher.options.loose_shapes:
        return matcher.single_width
    width = Counter(len(line.cells) for line in lines).most_common(1)[0][0] if lines else 1
    if matcher.is_single_numeric and matcher.options.missing is None:  # a trailing delimiter
        rows = (line.cells for line in lines if len(line.cells) == width)
        width = max(map(len, map(strip_trailing_blank_cells, rows)), default=1)
    if matcher.options.loose_shapes or (matcher.is_matrix_row(width) and len(lines) > 1):
        return width
    return matcher.single_width or width
