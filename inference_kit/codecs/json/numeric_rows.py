"""Parses many rows of numbers into arrays, with no Python object per row.

Each function returns what parsing row by row would, or None.
"""

import re

import numpy as np

from inference_kit.codecs.json import reading
from inference_kit.runtime import budget
from inference_kit.tensors.dtypes import Array

_FIRST_NUMBER = re.compile(rb"(\[*)[-\d]")
# Keys are printable ASCII with no escapes.
_FIRST_OBJECT = re.compile(rb'\{(?:"[ !#-\[\]-~]*": ?\[*[-\d][^"{}]*){1,256}\}')


def parse_lines(text: bytes, max_depth: int) -> Array | None:
    """Parse `[1,2]\\n[3,4]` as one array."""
    first = _FIRST_NUMBER.match(text)
    if first is None or (depth := len(first[1])) > max_depth:
        return None
    with budget.borrow_memory(2 * len(text), "The parsed JSON"):
        array: Array | None
        array = reading.parse_numeric_json(b"[%b]" % text.replace(b"\n", b","), depth + 1)
    if array is None or len(array) != reading.count_byte(text, "\n") + 1:
        return None
    # Each line must close `depth` lists, or a row could span two lines.
    codes = np.frombuffer(text, np.uint8)
    ends = np.flatnonzero(codes == ord("\n")) if depth else np.empty(0, int)
    is_closed = all((codes[ends - offset] == ord("]")).all() for offset in range(1, depth + 1))
    return array if is_closed else None


def parse_objects(text: bytes, separator: bytes, max_depth: int) -> dict[str, Array] | None:
    """Parse objects like `{"a": 1, "b": [2]}`, joined by `separator`, as an array per key."""
    if max_depth < 1 or (first := _FIRST_OBJECT.match(text)) is None:
        return None
    step = first[0].count(b'"')
    if len(text) < step * reading.MIN_SIMDJSON_BYTES // 2:
        return None
    with budget.borrow_memory(
        3 * len(text) + 48 * reading.count_byte(text, '"'), "The parsed JSON"
    ):
        parts = text.split(b'"')  # "{", then each key and the text after it
        parts[-1] += separator + b"{"
        row_count, remainder = divmod(len(parts) - 1, step)
        columns = {}
        for index in range(1, step, 2):
            keys, values = parts[index::step], parts[index + 1 :: step]
            prefix = b": " if values[0].startswith(b": ") else b":"
            suffix = b"}" + separator + b"{" if index + 1 == step else b"," + prefix[1:]
            lines = b'"'.join([suffix, *values, prefix]).replace(suffix + b'"' + prefix, b"\n")
            if remainder or keys.count(keys[0]) != row_count or lines[:1] + lines[-1:] != b"\n\n":
                return None
            array = parse_lines(lines[1:-1], max_depth - 1)
            if array is None or len(array) != row_count:
                return None
            columns[keys[0].decode()] = array
    return columns
