"""Encodes arrays as JSON. Floats round-trip.

A large array is encoded in chunks, which bounds memory use and the time that the GIL is held.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import orjson
from pybase64 import b64encode

from inference_kit.codecs import media
from inference_kit.errors import InternalError, NotAcceptable, format_value
from inference_kit.runtime import budget
from inference_kit.runtime.scope import check_deadline
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.ndarrays import copy_into, count_json_values, make_object_array

_NON_FINITE = np.array([b"NaN", b"Infinity", b"-Infinity"], object)
_CHUNK_VALUES = 1 << 17
_CHUNK_ROWS = 1 << 12  # each result of orjson.dumps allocates at least 4 KiB
_WIDE_ROW_VALUES = 256
_LONG_TEXT_BYTES = 1 << 24
_SEPARATOR = b"\x7f"  # rare in text, and not escaped in JSON


def encode_array(array: Array, name: str = "") -> bytes:
    if (kind := array.dtype.kind) in "OSU":
        if strings := _join_strings(array, name):
            return b'["%b"]' % strings.replace(_SEPARATOR, b'","')
        return encode_value(decode_byte_strings(array, name).tolist())
    if kind == "c":
        raise NotAcceptable(
            f"Text formats cannot hold the complex {format_value(name)}. Use {media.NPZ}."
        )
    if not array.size:
        return orjson.dumps(array.tolist())
    if not array.ndim:
        return encode_array(array[None], name)[1:-1]
    flags, is_native = array.flags, array.dtype.isnative
    if array.dtype.char == "e" or not (flags.c_contiguous and flags.aligned and is_native):
        source, dtype = array, array.dtype.newbyteorder("=")
        array = np.empty(array.shape, np.float32 if dtype == np.float16 else dtype)
        copy_into(array, source)
    text = orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY)
    if b"n" not in text:
        return text
    non_finite = array[~np.isfinite(array)]  # orjson wrote each as null
    parts: list[bytes] = [b""] * (2 * len(non_finite) + 1)
    parts[::2] = text.split(b"null")
    parts[1::2] = _NON_FINITE[(non_finite > 0) + 2 * (non_finite < 0)].tolist()
    return b"".join(parts)


def iterate_chunks(array: Array, name: str) -> Iterator[bytes | memoryview]:
    """Yield `encode_array(array, name)` in chunks."""
    if (size := count_json_values(array.shape)) <= _CHUNK_VALUES or not len(array):
        yield encode_array(array, name)
        return
    step = _CHUNK_VALUES * len(array) // size
    for start in range(0, len(array), step or 1):
        check_deadline("encode")
        yield b"," if start else b"["
        if step:
            yield memoryview(encode_array(array[start : start + step], name))[1:-1]
        else:
            yield from iterate_chunks(array[start], name)
    yield b"]"


def iterate_rows(outputs: Mapping[str, Array], separator: bytes) -> Iterator[bytes | memoryview]:
    """Yield the rows in chunks. A row is the only output's value, or an object of all outputs."""
    prefixes, suffix = [b""], b""
    if len(outputs) > 1:
        prefixes, suffix = [b",%b:" % orjson.dumps(name) for name in outputs], b"}"
        prefixes[0] = b"{" + prefixes[0][1:]
    width = sum(count_json_values(array.shape[1:]) for array in outputs.values())
    step = min(_CHUNK_VALUES // width, _CHUNK_ROWS)
    for start in range(0, len(next(iter(outputs.values()))), step or 1):
        check_deadline("encode")
        if start:
            yield separator
        if step:
            columns = [_encode_rows(a[start : start + step], name) for name, a in outputs.items()]
            yield _join_columns(columns, prefixes, suffix + separator)
        else:
            for prefix, (name, array) in zip(prefixes, outputs.items(), strict=True):
                yield prefix
                yield from iterate_chunks(array[start, ...], name)
        yield suffix


def decode_byte_strings(array: Array, name: str) -> Array:
    """Convert bytes to str; or to b64 if not UTF-8 or, as in TF Serving, `name` ends in _bytes."""
    items = array.ravel().tolist()
    if bytes not in (types := set(map(type, items))):
        return array
    if types == {bytes} and not name.endswith("_bytes"):
        with suppress(UnicodeDecodeError):
            return make_object_array(list(map(bytes.decode, items)), array.shape)
    convert = encode_b64_object if name.endswith("_bytes") else _convert_to_builtin
    return make_object_array(
        [convert(item) if type(item) is bytes else item for item in items], array.shape
    )


def encode_value(value: Any) -> bytes:
    """Encode any value that a script may return."""
    try:
        text = orjson.dumps(value, _convert_to_builtin, orjson.OPT_NON_STR_KEYS)
        if b"null" not in text:
            return text
        # orjson writes NaN as null; the standard library preserves it.
        return json.dumps(value, default=_convert_to_builtin, separators=(",", ":")).encode()
    except TypeError as error:
        raise InternalError(f"The script's result cannot be written as JSON: {error}.") from None


def encode_b64_object(value: bytes) -> dict[str, str]:
    return {"b64": b64encode(value).decode()}


def _encode_rows(array: Array, name: str) -> list[bytes]:
    if array.dtype.kind in "OSU":
        if strings := _join_strings(array, name):
            return (b'"%b"' % strings.replace(_SEPARATOR, b'"\n"')).split(b"\n")
        array = decode_byte_strings(array, name)
        is_text = set(map(type, array.ravel().tolist())) == {str}
        return list(map(orjson.dumps if is_text else encode_value, array.tolist()))
    if not array.size or array[0].size >= _WIDE_ROW_VALUES:
        return [encode_array(row, name) for row in array]
    boundary = b"]" * (array.ndim - 1) + b"," + b"[" * (array.ndim - 1)
    rows = encode_array(array, name)[1:-1]
    return rows.replace(boundary, boundary.replace(b",", b"\n")).split(b"\n")


def _join_columns(columns: list[list[bytes]], prefixes: list[bytes], separator: bytes) -> bytes:
    step = 2 * len(columns)
    parts = [b""] * (step * len(columns[0]))
    for index, (prefix, column) in enumerate(zip(prefixes, columns, strict=True)):
        parts[2 * index :: step] = [prefix if index else separator + prefix] * len(column)
        parts[2 * index + 1 :: step] = column
    parts[0] = prefixes[0]
    return b"".join(parts)


def _join_strings(array: Array, name: str) -> bytes | None:
    """Fast path: join a 1-D array of UTF-8 bytes with _SEPARATOR, and escape it in one call."""
    if array.ndim != 1 or name.endswith("_bytes") or not len(array) or type(array[0]) is not bytes:
        return None
    try:
        joined = _SEPARATOR.join(array.tolist())
        codes = np.frombuffer(joined, np.uint8)
        if len(joined) > _LONG_TEXT_BYTES:  # a control character takes 6 bytes in each of 3 copies
            byte_count = 8 * len(joined) + 15 * int(np.count_nonzero(codes < 32))
            budget.check_memory_limit(byte_count, "The response's text, with its copies,")
        text = joined.decode()
    except (TypeError, UnicodeDecodeError):
        return None
    if np.count_nonzero(codes == _SEPARATOR[0]) != len(array) - 1:
        return None
    needs_escapes = b'"' in joined or b"\\" in joined or codes.min(initial=32) < 32
    return orjson.dumps(text)[1:-1] if needs_escapes else joined


def _convert_to_builtin(value: Any) -> Any:
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return encode_b64_object(value)
    if isinstance(value, np.ndarray | np.generic):
        return json.loads(encode_array(np.asarray(value)))
    raise TypeError(f"it contains a {type(value).__name__}")
