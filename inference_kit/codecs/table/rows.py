"""Splits a table into cells, one chunk of lines at a time."""

import csv
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

from inference_kit.codecs.table.columns import COLUMNS_HINT, strip_trailing_blank_cells
from inference_kit.codecs.table.layout import LINE, TableLayout, skip_blank_lines
from inference_kit.runtime.scope import check_deadline
from inference_kit.tensors.payload import LineStatus

CHUNK_LENGTH = 1 << 19  # characters; fits the CPU cache
BLANK = LineStatus("blank")
EMPTY_ROW = LineStatus(
    "error", 'the row is empty. Remove it, set --missing, or write "" for empty text.'
)
_OPEN_QUOTE = LineStatus("error", "a quote is never closed. Add the closing quote.")
_LINE_BREAK = LineStatus(
    "error", "a cell has a line break. In a batch job, use JSON lines or Parquet."
)
_OTHER_BYTES = {delimiter: bytes(set(range(256)) - {ord(delimiter), 10}) for delimiter in ",;\t|"}

csv.field_size_limit(2**31 - 1)  # a cell may hold a complete document


class RowChunk(NamedTuple):
    cells: list[str]  # of the rows with no status, concatenated
    statuses: list[LineStatus | None]  # per row
    line_numbers: Sequence[int]  # per row
    row_lengths: Sequence[int] = ()  # of the rows with no status, if the table is ragged
    raw_rows: Sequence[
        list[str] | LineStatus
    ] = ()  # before validation, if any row may have a status


def find_content_end(text: str, blank: str) -> int:
    """Return `len(text.rstrip(blank))`, usually without copying `text`."""
    tail = text[-4096:] if text[-4096:].rstrip(blank) else text
    return len(text) - len(tail) + len(tail.rstrip(blank))


class RowReader:
    """A cursor over the records of `text`. After `peek_chunk`, call `skip_chunk` or `split_chunk`.

    `empty_row_status` is the status of a row of empty cells, or None if that is a valid record.
    """

    def __init__(
        self,
        text: str,
        layout: TableLayout,
        empty_row_status: LineStatus | None,
        is_batch_job: bool,
    ) -> None:
        self._text, self._layout, self._empty_row_status = text, layout, empty_row_status
        self._offset, self._line_number = sum(map(len, layout.preamble)), len(layout.preamble) + 1
        self._is_batch_job, self._chunk_end, self._single_line_end = is_batch_job, 0, 0
        self._end = len(text)
        if is_batch_job:
            return
        # Skip trailing empty rows, which shift no prediction, and leading blank lines.
        blank = " \r\n" + (layout.delimiter if empty_row_status and layout.width > 1 else "")
        last_line = (end := find_content_end(text, blank)) and LINE.match(text, end - 1)
        self._end = last_line.end() if last_line else 0
        if not layout.has_header:
            self._offset, blank_count = skip_blank_lines(text, self._offset)
            self._line_number += blank_count

    def peek_chunk(self, length: int = CHUNK_LENGTH) -> str:
        """Return the next chunk's text, or "" at the end of the table."""
        check_deadline()
        line = LINE.match(self._text, self._offset + length, self._end)
        self._chunk_end = line.end() if line else self._end
        return self._text[self._offset : self._chunk_end]

    def skip_chunk(self, line_count: int) -> range:
        """Advance past the chunk, and return its line numbers."""
        self._offset, self._line_number = self._chunk_end, self._line_number + line_count
        return range(self._line_number - line_count, self._line_number)

    def split_chunk(self, chunk: str) -> RowChunk:
        layout = self._layout
        if (cells := self._split_regular_rows(chunk)) is not None:
            row_count = len(cells) // layout.width
            return RowChunk(cells, [None] * row_count, self.skip_chunk(row_count))
        if not chunk.strip("\r\n") and (layout.width > 1 or self._empty_row_status is BLANK):
            row_count = len(chunk) - chunk.count("\r\n")
            return RowChunk([], [BLANK] * row_count, self.skip_chunk(row_count))
        lines = LINE.findall(chunk)
        line_numbers: Sequence[int]
        if (rows := self._parse_single_line_rows(lines)) is None:
            rows, line_numbers = self._parse_multiline_rows(lines)
        else:
            line_numbers = self.skip_chunk(len(lines))
            is_regular = not layout.is_ragged and set(map(len, rows)) == {layout.width}
            if is_regular and all(map(any, rows)):
                return RowChunk(list(chain.from_iterable(rows)), [None] * len(rows), line_numbers)
        results = list(map(self._validate_row, rows))
        valid_rows = [row for row in results if type(row) is list]
        statuses = [row if type(row) is LineStatus else None for row in results]
        cells = list(chain.from_iterable(valid_rows))
        return RowChunk(cells, statuses, line_numbers, list(map(len, valid_rows)), rows)

    def _split_regular_rows(self, chunk: str) -> list[str] | None:
        """Fast path: one `split`, if no row has quotes, padding, another width or no values."""
        delimiter, width = self._layout.delimiter, self._layout.width
        if self._layout.is_ragged or '"' in chunk:
            return None
        text = chunk.replace("\r\n", "\n").replace("\r", "\n") if "\r" in chunk else chunk
        text = text.removesuffix("\n")
        structure = text.encode().translate(None, _OTHER_BYTES[delimiter]) + b"\n"
        if structure != (delimiter * (width - 1) + "\n").encode() * (len(structure) // width):
            return None
        text = delimiter + text.replace("\n", delimiter) + delimiter
        is_padded = " " in text and (delimiter + " " in text or " " + delimiter in text)
        return None if is_padded or delimiter * (width + 1) in text else text[1:-1].split(delimiter)

    def _has_trailing_space(self, text: str) -> bool:
        return text[-1:] == " " or any(" " + end in text for end in self._layout.delimiter + "\n\r")

    def _make_reader(self, lines: Any, strict: bool = False) -> Any:
        delimiter, skips_spaces = self._layout.delimiter, not self._layout.preserves_spaces
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=skips_spaces, strict=strict)

    def _parse_single_line_rows(self, lines: list[str]) -> list[Any] | None:
        """Return a row per line, or None if a line ends inside quotes."""
        if self._layout.preserves_spaces and self._layout.delimiter == ",":
            lines = list(map(str.strip, lines))  # as AWS's handler does
        elif not self._layout.preserves_spaces and self._has_trailing_space("".join(lines)):
            spaces = re.compile(f'("[^"]*")|(?<! ) +(?=[{self._layout.delimiter}\r\n]|$)')
            lines = [spaces.sub(r"\1", line) for line in lines]
        try:  # the appended line yields an empty row, unless an open quote consumes it
            rows = list(self._make_reader([*lines, ""]))
        except csv.Error:
            return None
        return rows[:-1] if len(rows) == len(lines) + 1 else None

    def _parse_multiline_rows(self, lines: list[str]) -> tuple[list[Any], list[int]]:
        """A quoted cell may extend past the chunk. An unclosed quote invalidates one line."""
        rows: list[Any] = []
        line_numbers: list[int] = []
        reader, first_line_number, end = None, self._line_number, self._offset

        def iterate_lines() -> Iterator[str]:
            nonlocal end
            for match in LINE.finditer(self._text, self._offset):
                end = match.end()
                yield match[0]

        while self._offset < self._chunk_end:
            row, line_count = None, 1
            if self._offset >= self._single_line_end:
                reader = reader or self._make_reader(iterate_lines(), strict=True)
                try:
                    line_count, row = -reader.line_num, next(reader)
                    line_count += reader.line_num
                except csv.Error:  # parse these lines one by one, to avoid quadratic time
                    reader, self._single_line_end = None, end
            line = lines[self._line_number - first_line_number]
            is_padded = line_count == 1 and (line[0] == " " or self._has_trailing_space(line))
            if row is None or is_padded:
                row = (self._parse_single_line_rows([line]) or [_OPEN_QUOTE])[0]
                end = self._offset + len(line)
            # SageMaker may split a file at any line break, so in a job each line is a record.
            is_split = line_count > 1 and self._is_batch_job
            new_rows = [_LINE_BREAK] * line_count if is_split else [row]
            rows += new_rows
            line_numbers += range(self._line_number, self._line_number + len(new_rows))
            self._offset, self._line_number = end, self._line_number + line_count
        return rows, line_numbers

    def _validate_row(self, row: list[str] | LineStatus) -> list[str] | LineStatus:
        width, is_ragged = self._layout.width, self._layout.is_ragged
        if isinstance(row, LineStatus):
            return row
        # csv yields [] for a blank line, and [""] for `""`, which is a cell.
        if not "".join(row).strip() and (is_ragged or not width == 1 == len(row)):
            is_blank = is_ragged or len(row) < 2 <= width
            return BLANK if is_blank else self._empty_row_status or [""] * width
        if is_ragged:
            return strip_trailing_blank_cells(row)
        if len(row) == width or len(row) > width >= len(strip_trailing_blank_cells(row)):
            return row[:width]
        return _make_column_count_error(min(len(row), width), width)


@lru_cache(maxsize=256)
def _make_column_count_error(cell_count: int, width: int) -> LineStatus:
    if cell_count < width:
        return LineStatus("error", f"column {cell_count + 1} of {width} is missing.")
    hint = "For decimal commas, set --decimal. " * (width == 1) + COLUMNS_HINT
    return LineStatus(
        "error", f"column {width + 1} is extra. Quote a cell with the delimiter. {hint}"
    )
