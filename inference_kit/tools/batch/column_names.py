"""Matches a table to an archive's inputs outside the container, by the container's rules."""

import io
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from inference_kit.codecs import media
from inference_kit.codecs.table import layout as layouts
from inference_kit.codecs.table.columns import ColumnMap, ColumnMatcher
from inference_kit.codecs.table.numbers import is_number_or_missing
from inference_kit.errors import BadRequest
from inference_kit.options import Options, parse_environment_options
from inference_kit.tensors.signature import REQUEST_INPUTS_SIGNATURE, Signature
from inference_kit.tools.archive.sample import get_declared_inputs
from inference_kit.tools.archive.script import read_script
from inference_kit.tools.batch.archive_compatibility import TABLE_OPTIONS

TABLE_TYPES = (media.CSV, media.TSV, media.PARQUET)


def make_matcher(
    root: Path, signature: Signature, content_type: media.MediaType, env: Mapping[str, str]
) -> ColumnMatcher | None:
    """Return None if the script lacks the kit, or computes its `request_inputs` at run time."""
    script = read_script(root)
    if script.names and not script.uses_kit:
        return None
    if "request_inputs" in script.options:
        if not (specs := get_declared_inputs(script)):
            return None
        signature = Signature(
            REQUEST_INPUTS_SIGNATURE, specs, {}, column_names=signature.column_names
        )
    values = parse_environment_options(env) | {
        k: v for k, v in script.options.items() if v is not None
    }
    names = values.keys() & {*TABLE_OPTIONS, "loose_shapes", "pad_value"}
    options = Options(**{name: values[name] for name in names})
    return ColumnMatcher(signature, layouts.apply_content_type(options, content_type))


def match_parquet_columns(file: BinaryIO, matcher: ColumnMatcher) -> ColumnMap:
    import pyarrow.parquet  # the [parquet] extra

    from inference_kit.codecs.parquet import match_schema

    try:
        return match_schema(pyarrow.parquet.read_schema(file), matcher)
    except pyarrow.ArrowException as error:
        raise BadRequest(f"The file is not valid Parquet: {error}") from None


def find_column_names(
    root: Path, body: bytes, content_type: str, signature: Signature
) -> tuple[str, ...]:
    """Return the names of a sample's columns, if they feed a single input by position."""
    declared = media.parse_media_type(content_type)
    signature = replace(signature, column_names=())
    matcher = make_matcher(root, signature, declared, {}) if declared.name in TABLE_TYPES else None
    if not (matcher and (width := matcher.single_width)) or matcher.options.columns:
        return ()
    try:
        if declared.name == media.PARQUET:
            columns = match_parquet_columns(io.BytesIO(body), matcher)
        else:
            text = media.decode_text(body, declared)
            lines = layouts.parse_table_start(text, matcher).lines
            # A sample is a valid request, so words above its numbers can only be a header.
            has_words = lines and not all(map(is_number_or_missing, lines[0].cells))
            if has_words and matcher.is_single_numeric and matcher.options.header is None:
                matcher = ColumnMatcher(matcher.signature, replace(matcher.options, header=True))
            columns = layouts.detect_layout(text, matcher).columns
    except BadRequest:  # `check` reports it
        return ()
    names = tuple(columns.names[index] for indices in columns.inputs.values() for index in indices)
    is_tensor_column = len(names) == 1 < width
    return names if all(names) and not (is_tensor_column or matcher.has_input_names(names)) else ()
