"""JSON lines. As in AWS's default handler, any JSON media type may hold lines or one document."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import orjson

from inference_kit.codecs import media
from inference_kit.codecs.json import documents, numeric_rows, reading, writing
from inference_kit.errors import BadRequest, TooLarge
from inference_kit.options import Options
from inference_kit.runtime import budget, settings
from inference_kit.runtime.scope import check_deadline
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.naming import get_single_input_name
from inference_kit.tensors.payload import LineStatus, Payload, RequestLayout, ResponseLayout, Source
from inference_kit.tensors.signature import Signature, TensorSpec

# Two values with a line break and no comma between them cannot be in one document.
_ADJACENT_VALUES = re.compile(rb"[^\s,:\[{][ \t\r]*\n\s*[^\s,:\]}]")
_ADJACENT_CONTAINERS = re.compile(rb"[\]}]\r?\n[\[{]")
_CHUNK_BYTES = 1 << 16
_BLANK = LineStatus("blank")
_NOT_A_RECORD = LineStatus(
    "error", 'The line is not one record. Send a row per line, not "instances".'
)


def decode_json(body: bytes, content_type: media.MediaType, options: Options) -> Source:
    if content_type.parameters.get("charset", "utf-8").lower() != "utf-8":
        body = media.decode_text(body, content_type).encode()
    body = body.removeprefix(BOM_UTF8)
    is_json_lines = content_type.name == media.JSON_LINES
    # A line must mean the same alone as among others: SageMaker splits a file at any line.
    is_line_based = is_json_lines and (options.error_lines or settings.is_batch_job())
    if 0 <= (end := body.find(b"\n")) < len(body) - 1 and (
        is_line_based or _ADJACENT_CONTAINERS.search(body, max(end - 2, 0), end + 2)
    ):
        return Source(lambda signature: _decode_lines(body, signature, options))
    may_be_columnar = len(body) >= reading.MIN_SIMDJSON_BYTES and not is_line_based
    if may_be_columnar and (source := documents.decode_numeric_objects(body, options)):
        return source
    try:
        document = reading.parse_json(body, options)
    except ValueError as error:
        is_indented = body.lstrip()[1:2] in b"\r\n"
        if is_line_based or (is_json_lines and not is_indented) or _ADJACENT_VALUES.search(body):
            return Source(lambda signature: _decode_lines(body, signature, options))
        raise BadRequest(
            f"The body is not valid JSON: {error}. Send UTF-8 JSON, or set the Content-Type of "
            "the body's format."
        ) from None
    if not is_line_based or documents.is_request(document):
        return documents.decode_document(document)
    rows = document[None] if isinstance(document, np.ndarray) else [document]
    return Source(lambda signature: Payload(rows, RequestLayout.RECORDS))


def encode_json_lines(outputs: Mapping[str, Array], layout: ResponseLayout) -> bytes:
    prefix = b'{"predictions":['
    if layout.json_layout in ("classify", "regress"):
        prefix, outputs = b'{"results":[', {"": documents.make_results(outputs, layout)}
    rows = writing.iterate_rows(outputs, b"]}\n" + prefix)
    return budget.join_chunks(chain([prefix], rows, [b"]}"]), "The response")


def encode_status_line(status: LineStatus, outputs: Mapping[str, Array]) -> bytes:
    is_blank = status.line_type == "blank"
    return b'{"predictions":[]}' if is_blank else orjson.dumps({status.line_type: status.text})


def add_passthrough_fields(line: bytes, passthrough: Mapping[str, str]) -> bytes:
    return b"%b,%b" % (orjson.dumps(passthrough)[:-1], line[1:])


def _decode_lines(body: bytes, signature: Signature, options: Options) -> Payload:
    if b"\r" in body:
        body = body.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    body = body.removesuffix(b"\n")
    budget.reserve_memory(len(body), "The JSON lines")
    if (array := numeric_rows.parse_lines(body, options.max_json_depth)) is not None:
        return Payload(array, RequestLayout.RECORDS)
    columns = numeric_rows.parse_objects(body, b"\n", options.max_json_depth)
    if columns and not documents.is_request(columns):
        return Payload(columns, RequestLayout.RECORDS)
    rows: list[Any] = []
    statuses: list[LineStatus | None] = []
    distinct_errors: dict[LineStatus, LineStatus] = {}
    is_batch_job, line_count = settings.is_batch_job(), 0
    for chunk in _iterate_chunks(body):
        lines = chunk.split(b"\n")
        line_count += len(lines)
        if len(chunk) < reading.MIN_SIMDJSON_BYTES * len(lines):  # parse_json counts long lines
            budget.reserve_memory(
                reading.estimate_object_bytes(chunk) + 48 * len(lines), "The JSON lines"
            )
            if (records := _parse_valid_lines(chunk, lines, options)) is not None:
                rows += records
                statuses += [None] * len(records)
                continue
        errors: dict[bytes, LineStatus] = {}  # a repeated invalid line is parsed once
        for number, line in enumerate(lines, line_count - len(lines) + 1):
            if (status := errors.get(line) if line.strip() else _BLANK) is None:
                if type(row := _parse_line(line, signature, options)) is not LineStatus:
                    rows.append(row)
                elif options.error_lines:
                    status = errors[line] = distinct_errors.setdefault(row, row)
                else:
                    raise BadRequest(f"Line {number}{row.text.removeprefix('The line')}")
            if is_batch_job or status is not _BLANK:
                statuses.append(status)
    return Payload(
        rows, RequestLayout.RECORDS, line_statuses=statuses if len(statuses) > len(rows) else None
    )


def _iterate_chunks(body: bytes) -> Iterator[bytes]:
    start = 0
    while (end := body.find(b"\n", start + _CHUNK_BYTES)) >= 0:
        check_deadline()
        yield body[start:end]
        start = end + 1
    yield body[start:]


def _parse_valid_lines(chunk: bytes, lines: list[bytes], options: Options) -> list[Any] | None:
    """Fast path: return the lines' values, or None if any line needs `_parse_line`."""
    if b'"instances"' not in chunk and b"nputs" not in chunk:  # a faster search than "inputs"
        with suppress(ValueError):
            rows = list(map(orjson.loads, lines))
            return None if reading.is_deeper_than(chunk, options.max_json_depth) else rows
    return None


def _parse_line(line: bytes, signature: Signature, options: Options) -> Any:
    """Return the line's record, or an error status."""
    try:
        row = reading.parse_json(line, options)
    except TooLarge:
        raise
    except BadRequest as error:
        return LineStatus("error", str(error).replace("The JSON", "The line", 1))
    except ValueError as error:
        reason = getattr(error, "msg", error)
        return LineStatus(
            "error", f"The line is not valid JSON: {reason}. Send one value per line."
        )
    if type(row) is dict and "instances" in row:
        rows = row["instances"]
        is_one_row = len(row) == 1 and isinstance(rows, list | np.ndarray) and len(rows) == 1
        return rows[0] if is_one_row else _NOT_A_RECORD
    specs = signature.column_specs
    if type(row) is not dict or row.keys() != {"inputs"}:
        return row
    value = row["inputs"]
    if type(value) is dict and value.keys() != {"b64"}:
        return {name: _remove_batch_axis(item, specs.get(name)) for name, item in value.items()}
    if "inputs" in specs:  # a field like any other, so other lines may have more fields
        return {"inputs": _remove_batch_axis(value, specs["inputs"])}
    return _remove_batch_axis(value, specs.get(get_single_input_name(signature) or ""))


def _remove_batch_axis(value: Any, spec: TensorSpec | None) -> Any:
    """Return the row of a one-row tensor. A value of lower rank than `spec` is a row already."""
    rank, element = 0, value
    while isinstance(element, list | np.ndarray) and len(element):
        rank, element = rank + 1, element[0]
    has_batch_axis = spec and spec.shape and rank == len(spec.shape)
    return value[0] if has_batch_axis and len(value) == 1 else value
