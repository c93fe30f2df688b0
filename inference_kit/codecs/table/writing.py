"""Encodes outputs as CSV, one line per record."""

import re
from collections.abc import Mapping
from itertools import batched
from math import prod
from numbers import Real

from inference_kit.codecs import media
from inference_kit.codecs.json import writing as json_writing
from inference_kit.errors import NotAcceptable, format_value
from inference_kit.runtime import budget
from inference_kit.runtime.scope import check_deadline
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.payload import LineStatus, ResponseLayout

_CHUNK_CELLS = 1 << 16
# Text that a spreadsheet evaluates. It reads -5 and +1.5e3 as numbers, so those are not escaped.
_FORMULA = re.compile(r"\t|\s*(?![-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\Z)[-+=@].")


def encode_csv(outputs: Mapping[str, Array], layout: ResponseLayout) -> bytes:
    """Write the flattened outputs side by side, with no header."""
    tables = {name: a.reshape(len(a), -1) for name, a in outputs.items() if a[0:1].size}
    if not tables:
        raise NotAcceptable(f"{media.CSV} cannot hold empty rows. Use {media.JSON_LINES}.")
    step = max(_CHUNK_CELLS // sum([table.shape[1] for table in tables.values()]), 1)
    chunks = []
    for start in range(0, len(next(iter(tables.values()))), step):
        check_deadline("encode")
        columns = [_encode_rows(rows[start : start + step], name) for name, rows in tables.items()]
        if len(columns) > 1:
            rows = zip(*(column.split(b"\n") for column in columns), strict=True)
            columns = [b"\n".join(map(b",".join, rows))]
        budget.reserve_memory(2 * len(columns[0]), "The CSV response")
        chunks.append(columns[0])
    return b"\n".join(chunks)


def encode_status_line(status: LineStatus, outputs: Mapping[str, Array]) -> bytes:
    """Return the output line for a header, a blank line or an invalid record."""
    if status.line_type != "header":
        return _encode_cell(f"error: {status.text}") if status.text else b""
    return b",".join(
        _encode_cell(f"{name}_{index}" if prod(array.shape[1:]) > 1 else name)
        for name, array in outputs.items()
        for index in range(prod(array.shape[1:]))
    )


def add_passthrough_cells(line: bytes, passthrough: Mapping[str, str]) -> bytes:
    return b",".join([*map(_encode_cell, passthrough.values()), line])


def _encode_cell(text: str) -> bytes:
    return _escape_cell(" ".join(text.splitlines())).encode()


def _encode_rows(table: Array, name: str) -> bytes:
    if table.dtype.kind not in "OSU":
        if table.shape[1] == 1:
            return json_writing.encode_array(table[:, 0], name)[1:-1].replace(b",", b"\n")
        return json_writing.encode_array(table, name)[2:-2].replace(b"],[", b"\n")
    values = json_writing.decode_byte_strings(table, "").ravel().tolist()
    types = set(map(type, values))
    texts = set(values) if types == {str} else {v for v in values if isinstance(v, str)}
    has_objects = not all(issubclass(value_type, str | Real) for value_type in types)
    if has_objects or re.search("[\r\n\ud800-\udfff]", "".join(texts)):
        raise NotAcceptable(
            f"A line of {media.CSV} cannot hold {format_value(name)}, which has line breaks, "
            f"invalid UTF-8 or objects. Use {media.JSON_LINES}."
        )
    escaped = {text: _escape_cell(text) for text in texts}  # once per label
    cells = [escaped.get(value) or json_writing.encode_value(value).decode() for value in values]
    lines = cells if table.shape[1] == 1 else map(",".join, batched(cells, table.shape[1]))
    return "\n".join(lines).encode()


def _escape_cell(text: str) -> str:
    if not text[:1].isalnum() and _FORMULA.match(text):
        text = "'" + text
    needs_quotes = not text or "," in text or '"' in text or text != text.strip()
    return '"' + text.replace('"', '""') + '"' if needs_quotes else text
