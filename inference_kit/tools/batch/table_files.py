"""Checks that a job's files have the same columns, and derives the job's table variables.

The variables are visible to other users of the AWS account, so they contain no record.
"""

import gzip
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

from inference_kit.codecs import media
from inference_kit.codecs.table import layout as layouts
from inference_kit.codecs.table.columns import ColumnMap, ColumnMatcher, normalize_names
from inference_kit.codecs.table.header import is_sequence
from inference_kit.codecs.table.job_header import encode_job_header
from inference_kit.codecs.table.layout import TableLayout
from inference_kit.codecs.table.numbers import choose_number_format, is_number_or_missing
from inference_kit.codecs.table.values import scan_decimals
from inference_kit.errors import BadRequest, UsageError, format_value
from inference_kit.tools.archive.sample import build_sample_request
from inference_kit.tools.batch import column_names
from inference_kit.tools.batch.rules import MB, JobRules

_PREFIX_BYTES = 1 << 18
_MAX_SCANNED_FILES = 20  # for the decimal separator
_MAX_VARIABLE_LENGTH = 10_240  # in CreateTransformJob
_YEARS = range(1900, 2100)


@dataclass
class TableInspection:
    environment: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)  # by file name; these must not be sent


def inspect_table_files(
    root: Path, files: Iterable[tuple[str, BinaryIO]], rules: JobRules, env: Mapping[str, str]
) -> TableInspection:
    """Read the start of each file, and close it. `root` is the unpacked archive."""
    content_type = media.parse_media_type(rules.content_type)
    if content_type.name not in column_names.TABLE_TYPES:
        return TableInspection()
    signature = build_sample_request(root, env).signature
    matcher = column_names.make_matcher(root, signature, content_type, env)
    return inspect_with_matcher(matcher, files, rules) if matcher else TableInspection()


def inspect_with_matcher(
    matcher: ColumnMatcher, files: Iterable[tuple[str, BinaryIO]], rules: JobRules
) -> TableInspection:
    is_parquet = media.parse_media_type(rules.content_type).name == media.PARQUET
    if is_parquet and (matcher.single_spec is None or matcher.options.columns):
        return TableInspection()  # the container matches each file by name
    inspection, decimals, header = TableInspection(), set[str](), ""
    first: tuple[str, ColumnMap] | None = None
    mismatches = {}
    for index, (name, file) in enumerate(files):
        try:
            with file:
                if is_parquet:
                    columns = column_names.match_parquet_columns(file, matcher)
                    _compare_columns(columns, *(first := first or (name, columns)), by_name=True)
                    continue
                text = _read_prefix(file, rules)
            if not text.strip():
                continue
            layout = _detect_file_layout(text, matcher, rules)
            _compare_columns(layout.columns, *(first := first or (name, layout.columns)))
            if matcher.options.separator not in (None, layout.delimiter) and first[0] != name:
                raise UsageError(f"The file's delimiter differs from that of {first[0]}.")
            matcher = ColumnMatcher(
                matcher.signature, replace(matcher.options, separator=layout.delimiter)
            )
            header = header or (layout.preamble[-1] if layout.has_header else "")
            if index < _MAX_SCANNED_FILES and not matcher.options.decimal:
                decimals |= scan_decimals(text, layout, matcher)
        except BadRequest as error:
            mismatches[name] = str(error)
        except (UsageError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            inspection.errors[name] = str(error)
    if first is None:  # the container reports the mismatch, unless the script decodes the files
        return inspection
    inspection.errors |= mismatches
    if not is_parquet:
        inspection.environment = _make_environment(
            header, matcher.options.separator or ",", decimals
        )
    return inspection


def _read_prefix(file: BinaryIO, rules: JobRules) -> str:
    """Return the complete lines in the first _PREFIX_BYTES, or else the first line."""
    stream = gzip.GzipFile(fileobj=file) if rules.gzip else file
    data = stream.read(_PREFIX_BYTES)
    if len(data) == _PREFIX_BYTES:
        if b"\n" not in data:
            data += stream.read(rules.payload_mb * MB)
        data = data[: data.rfind(b"\n") + 1] or data
    return media.decode_text(data, media.parse_media_type(rules.content_type))


def _detect_file_layout(text: str, matcher: ColumnMatcher, rules: JobRules) -> TableLayout:
    """Like `detect_layout`, but raise UsageError if the first line may be a header or a record."""
    layout, options = layouts.detect_layout(text, matcher), matcher.options
    lines = layouts.parse_table_start(text, matcher).lines
    records = [line.cells for line in lines if line.number > len(layout.preamble)]
    if options.header is not None or not lines:
        is_ambiguous = False
    elif layout.has_header:  # unknown names are a header only above a row of numbers
        has_numbers = not records or any(all(map(is_number_or_missing, r[1:])) for r in records)
        is_ambiguous = not (has_numbers or matcher.is_header(layout.columns.names))
    else:
        is_ambiguous = not options.columns and _is_possible_header(records[0], matcher)
    if is_ambiguous:
        raise UsageError(
            f"Line {lines[0].number} could be a header or a record. Pass --header or --no-header."
        )
    if layout.has_header and any("\n" in name or "\r" in name for name in layout.columns.names):
        raise UsageError("A column name has a line break, at which SageMaker may split the file.")
    has_title = layout.has_header and lines[0].number < len(layout.preamble)
    if has_title and rules.split == "Line" and rules.single_record:
        raise UsageError(
            "With --single-record, the header must be the first line. Remove the title."
        )
    return layout


def _is_possible_header(cells: list[str], matcher: ColumnMatcher) -> bool:
    """Return whether the cells could be names: text, pandas' default `0,1`, or years."""
    if matcher.is_single_text or not any(map(is_number_or_missing, cells)):
        return True
    start = int(cells[0]) if cells[0].isdecimal() and len(cells[0]) < 5 else -1
    return (start == 0 or (start in _YEARS and len(cells) > 1)) and is_sequence(cells, start)


def _compare_columns(
    actual: ColumnMap, first_name: str, expected: ColumnMap, by_name: bool = False
) -> None:
    """Compare the names that feed the model and, unless `by_name`, the columns' positions."""

    def describe_columns(columns: ColumnMap) -> object:
        indices = [index for indices in columns.inputs.values() for index in indices]
        names = normalize_names(columns.names[index] for index in indices)
        return (
            names if by_name else (names, len(columns.names), columns.inputs, columns.passthrough)
        )

    if describe_columns(actual) != describe_columns(expected):
        names = [
            format_value(",".join(c.names)) if any(c.names) else "no header"
            for c in (actual, expected)
        ]
        raise UsageError(
            f"The file has {names[0]}, but {first_name} has {names[1]}. All files of a job must "
            "have the same columns in the same order. Run a separate job for this file."
        )


def _make_environment(header: str, delimiter: str, decimals: set[str]) -> dict[str, str]:
    environment = {
        "INFERENCE_KIT_HEADER": str(bool(header)).lower(),
        "INFERENCE_KIT_SEPARATOR": delimiter,
    }
    decimal, ambiguous = choose_number_format(decimals, delimiter, None)
    if decimal and decimal not in ambiguous and not decimals >= {".", ","}:
        environment["INFERENCE_KIT_DECIMAL"] = decimal
    if header and len(value := encode_job_header(header)) <= _MAX_VARIABLE_LENGTH:
        environment["INFERENCE_KIT_TABLE_SAMPLE"] = value
    return environment
