"""Finds a table's header among its first lines."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from inference_kit.codecs.table.columns import ColumnMatcher, normalize_names
from inference_kit.codecs.table.numbers import is_number, is_number_or_missing
from inference_kit.errors import BadRequest

_MAX_HEADER_CELLS = 100_000
# Has a letter and no standalone number: `x1` and `PM2.5`, but not `USD 5`, `12kg` or `#N/A`.
_NAME = re.compile(r"(?!.*(?<!\w)(?<!\d\.)\d|#.*[!?]$).*[^\W\d]", re.S)


class Line(NamedTuple):
    number: int  # from 1; the last line's, if a cell has line breaks
    cells: list[str]


def find_header(lines: Sequence[Line], matcher: ColumnMatcher, may_infer: bool) -> Line | None:
    """Return the line with known names or, with `may_infer`, a numeric input's line of words."""
    options, has_header = matcher.options, matcher.options.header
    if has_header is False or not lines or len(lines[0].cells) > _MAX_HEADER_CELLS:
        return None
    if matcher.is_single_numeric and is_number(lines[0].cells[0]):
        has_names = options.columns or options.keep or matcher.signature.column_names
        return lines[0] if has_names and matcher.is_header(lines[0].cells) else None
    min_cells = 1 if matcher.is_single_text else min(max(map(_count_cells, lines)), 2)
    candidates = [line for line in lines if min_cells <= _count_cells(line) < _MAX_HEADER_CELLS]
    for line in (line for line in candidates if matcher.is_header(line.cells)):
        if _has_only_titles_above(line, lines):
            return line
        if not has_header:
            raise BadRequest(
                f"The table's header is on line {line.number}, but the lines above it may be "
                "records. Remove them or, if that line is a record too, set --no-header."
            )
    if not (may_infer and matcher.is_single_numeric):
        return None
    if _is_pandas_header(lines, matcher.single_width):
        return lines[0]
    for line in reversed(candidates):  # a single word may be an invalid record, such as "error"
        is_unambiguous = has_header or _count_cells(line) > 1
        if is_unambiguous and _has_only_titles_above(line, lines) and _is_name_row(line.cells):
            return line
    return None


def find_job_header(lines: Sequence[Line], job_header: Line) -> Line | None:
    names = normalize_names(job_header.cells)
    header = next((line for line in lines if normalize_names(line.cells) == names), None)
    return header if header and _has_only_titles_above(header, lines) else None


def _has_only_titles_above(header: Line, lines: Sequence[Line]) -> bool:
    """A title is a `# ` comment, or starts with text and has fewer cells than the header."""
    above, width = lines[: lines.index(header)], _count_cells(header)
    if width == 1 and above and header.number - above[-1].number > 1:
        width = 2  # in one column, only a blank line distinguishes titles from records
    return all(
        line.cells[0].startswith("# ") or (_count_cells(line) < width and _has_leading_text(line))
        for line in above
    )


def is_sequence(cells: Sequence[str], start: int) -> bool:
    return all(cell == str(number) for number, cell in enumerate(cells, start))


def _count_cells(line: Line) -> int:
    return len(list(filter(str.strip, line.cells[:_MAX_HEADER_CELLS])))


def _has_leading_text(line: Line) -> bool:
    cell = next(filter(str.strip, line.cells))[:256]
    return any(map(str.isalpha, cell)) and not is_number(cell)


def _is_name_row(cells: list[str]) -> bool:
    """Return whether no cell is a number, and most are distinct words or `feature 1`, ...."""
    cells = [cell[:256].strip().casefold() for cell in cells if cell.strip()]
    names = {cell for cell in cells if _NAME.match(cell) and not is_number_or_missing(cell)}
    suffixes = [cell.rpartition(" ")[2] for cell in cells]
    is_numbered = len(cells) > 1 and (is_sequence(suffixes, 0) or is_sequence(suffixes, 1))
    return not any(map(is_number, cells)) and (is_numbered or 2 * len(names) > len(cells))


def _is_pandas_header(lines: Sequence[Line], width: int | None) -> bool:
    """Match `,0,1` if it has one cell more than a record, or precedes the row of index 0."""
    index_name, *names = lines[0].cells
    has_index = width == len(names) if width else len(lines) > 1 and lines[1].cells[0] == "0"
    return not index_name and has_index and is_sequence(names, 0)
