"""Parses JSON into arrays where simdjson yields them exactly, and otherwise into Python objects."""

import json
import re
from collections.abc import Iterator
from itertools import accumulate, chain
from math import prod
from operator import mul
from typing import Any

import numpy as np
import orjson
import simdjson

from inference_kit.errors import BadRequest
from inference_kit.options import Options
from inference_kit.runtime import budget
from inference_kit.runtime.scope import check_deadline
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.nested import MAX_EXACT_FLOAT, MAX_RANK

MIN_SIMDJSON_BYTES = 2048
_MIN_COUNTED_BYTES = 1 << 20  # a shorter text reserves the worst case, without counting
_CHUNK_BYTES = 1 << 17
_LONG_LIST_BYTES = 200  # above this, querying each list's length is faster than scanning the text
_NON_NUMERIC_LIST = re.compile(rb'\[\s*[{"]')
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_CHANGES = np.zeros(256, np.int8)
_DEPTH_CHANGES[list(b"[{")], _DEPTH_CHANGES[list(b"]}")] = 1, -1

type _ShapedNode = tuple[Any, tuple[int, ...]]  # a simdjson array, and its presumed shape


def parse_json(text: bytes, options: Options) -> Any:
    """Raise ValueError for invalid JSON. NaN and Infinity are valid, as in TF Serving."""
    max_depth, is_large = options.max_json_depth, len(text) >= MIN_SIMDJSON_BYTES
    if is_large and (document := parse_numeric_json(text, max_depth)) is not None:
        return document
    if is_deeper_than(text, max_depth):
        raise BadRequest(
            f"The JSON is nested deeper than max_json_depth={max_depth}. Flatten it, or raise "
            "max_json_depth in inference.py."
        )
    if not is_large:
        return load_objects(text)
    budget.reserve_memory(byte_count := estimate_object_bytes(text), "The parsed JSON")
    try:
        with budget.borrow_memory(byte_count // 3, "The parsed JSON"):
            return load_objects(text)
    except ValueError:
        budget.release_memory(byte_count)
        raise


def load_objects(text: bytes) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        if b"NaN" not in text and b"Infinity" not in text:
            raise
    # Only the standard library reads NaN, but it also accepts 1e999 and lone surrogates.
    orjson.loads(text.replace(b"NaN", b"0").replace(b"Infinity", b"0"))
    return json.loads(text.decode())


def parse_numeric_json(text: bytes, max_depth: int) -> Any:
    """Return the document with arrays for its lists, if all are rectangular and numeric."""
    if _NON_NUMERIC_LIST.search(text, 0, 64):
        return None
    nodes: list[_ShapedNode] = []
    parser_bytes = 20 * len(text)  # simdjson's copy of the text, its index and its tape
    if len(text) > _MIN_COUNTED_BYTES:
        parser_bytes = 2 * len(text) + 32 * count_byte(text, ",") + 28 * count_byte(text, "[")
    with budget.borrow_memory(parser_bytes, "The parsed JSON"):
        try:
            document = _convert_node(simdjson.Parser().parse(text), max_depth, nodes)
            if not _has_rectangular_lists(text, document, nodes):
                return None
        except (ValueError, TypeError, KeyError, RuntimeError):
            return None
        array_bytes = sum(8 * prod(shape) for _, shape in nodes)
        nodes.clear()
    budget.reserve_memory(array_bytes, "The parsed JSON")
    return document


def estimate_object_bytes(text: bytes) -> int:
    sizes = {",": 40, "[": 88, "{": 200, '"': 12}
    return len(text) + sum(size * count_byte(text, character) for character, size in sizes.items())


def count_byte(text: bytes, character: str) -> int:
    """Like `text.count`, but several times as fast on a long text."""
    return sum(int(np.count_nonzero(chunk == ord(character))) for chunk in _iterate_chunks(text))


def is_deeper_than(text: bytes, max_depth: int) -> bool:
    """Return whether lists and objects nest deeper than `max_depth`, ignoring strings."""
    if len(text) < MIN_SIMDJSON_BYTES:
        opening_count = text.count(b"[") + text.count(b"{")
    else:  # "[" | 0x20 is "{", or 0x7B
        opening_count = sum(int(np.count_nonzero(c | 0x20 == 0x7B)) for c in _iterate_chunks(text))
    if opening_count <= max_depth:
        return False
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    depth, starts_in_string = 0, False
    for chunk in _iterate_chunks(text):
        codes = np.frombuffer(chunk.tobytes().translate(None, _NON_STRUCTURAL_BYTES), np.uint8)
        if len(codes):
            in_string = np.logical_xor.accumulate(codes == ord('"')) ^ starts_in_string
            depths = (_DEPTH_CHANGES.take(codes) * ~in_string).cumsum(dtype=np.int32)
            if depth + depths.max() > max_depth:
                return True
            depth, starts_in_string = depth + int(depths[-1]), bool(in_string[-1])
    return False


def _has_rectangular_lists(text: bytes, document: Any, nodes: list[_ShapedNode]) -> bool:
    """simdjson flattens a ragged list with no error, and the shapes come from first elements."""
    expected_count = sum(sum(accumulate(shape[:-1], mul, initial=1)) for _, shape in nodes)
    if len(text) > _LONG_LIST_BYTES * expected_count:
        return count_byte(text, "[") == expected_count and all(_has_shape(*node) for node in nodes)
    # `| 6` maps both brackets to 0x5F, and also Y and _, which keys may contain.
    chunks = _iterate_chunks(text)
    parts = [c.take((((c | 6) == 0x5F) | (c == ord(","))).nonzero()[0]) for c in chunks]
    return b"".join(parts).replace(b"_", b"").replace(b"Y", b"") == _format_structure(document)


def _has_shape(node: Any, shape: tuple[int, ...]) -> bool:
    level = [node]
    for size in shape[1:]:
        level = list(chain.from_iterable(level))
        if set(map(len, level)) != {size}:
            return False
    return True


def _format_structure(value: Any) -> bytes:
    """Return the square brackets and commas of the value's JSON."""
    if isinstance(value, dict):
        return b",".join(map(_format_structure, value.values()))
    structure = b""
    for size in reversed(getattr(value, "shape", ())):
        structure = b"[%b%b]" % ((structure + b",") * (size - 1), structure)
    return structure


def _iterate_chunks(text: bytes) -> Iterator[Array]:
    check_deadline()
    codes = np.frombuffer(text, np.uint8)
    return (codes[start : start + _CHUNK_BYTES] for start in range(0, len(text), _CHUNK_BYTES))


def _convert_node(node: Any, max_depth: int, nodes: list[_ShapedNode]) -> Any:
    """Append each list to `nodes`. Raise ValueError if the general parser is needed."""
    if isinstance(node, simdjson.Array):
        array = _convert_list(node, max_depth)
        nodes.append((node, array.shape))
        return array
    if isinstance(node, simdjson.Object):
        if not max_depth or len(node) > 256:  # each lookup is a linear search
            raise ValueError
        members = {key: _convert_node(node[key], max_depth - 1, nodes) for key in node}
        if len(members) != len(node):  # for a duplicate key, simdjson returns the first value
            raise ValueError
        _convert_node("".join(members), max_depth, nodes)  # validates the keys
        return members
    if isinstance(node, str) and any(character in node for character in "[],"):
        raise ValueError  # `_has_rectangular_lists` would count it as structure
    return node


def _convert_list(node: Any, max_depth: int) -> Array:
    shape, first = [], node
    while isinstance(first, simdjson.Array):
        shape.append(len(first))
        first = first[0] if shape[-1] else None
    if type(first) not in (int, float) or len(shape) > min(max_depth, MAX_RANK):
        raise ValueError
    try:
        flat = np.frombuffer(node.as_buffer(of_type="i"), np.int64)
    except TypeError:
        flat = np.frombuffer(node.as_buffer(of_type="d"), np.float64)
        if not -MAX_EXACT_FLOAT < flat.min() <= flat.max() < MAX_EXACT_FLOAT:
            raise ValueError from None  # it may be a rounded integer
    return flat.reshape(shape)
