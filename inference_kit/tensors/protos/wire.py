"""The protobuf wire format, for fields that are too large to copy."""

from collections.abc import Iterator
from typing import Any

_FIXED_WIDTH = {1: 8, 5: 4}


def encode_varint(value: int) -> bytes:
    value &= (1 << 64) - 1
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def encode_field_header(number: int, size: int) -> bytes:
    """Return the tag and length of a length-delimited field of `size` bytes."""
    if number < 16 and size < 128:
        return bytes((number << 3 | 2, size))
    return encode_varint(number << 3 | 2) + encode_varint(size)


def encode_field(number: int, content: bytes) -> bytes:
    return encode_field_header(number, len(content)) + content


def iterate_fields(message: memoryview) -> Iterator[tuple[int, Any]]:
    """Yield each field's number and value (an int or a view). Raise ValueError if malformed."""
    offset, end = 0, len(message)
    while offset < end:
        if (tag := message[offset]) < 0x80:
            offset += 1
        else:
            tag, offset = _read_varint(message, offset)
        wire_type = tag & 7
        if wire_type in (0, 2):
            if offset < end and (size := message[offset]) < 0x80:
                offset += 1
            else:
                size, offset = _read_varint(message, offset)
            if wire_type == 0:
                yield tag >> 3, size
                continue
        elif wire_type in _FIXED_WIDTH:
            size = _FIXED_WIDTH[wire_type]
        else:
            raise ValueError(f"unknown protobuf wire type {wire_type}")
        if offset + size > end:
            raise ValueError("a protobuf field is longer than its message")
        yield tag >> 3, message[offset : offset + size]
        offset += size


def _read_varint(message: memoryview, offset: int) -> tuple[int, int]:
    value = shift = 0
    for byte in message[offset : offset + 10]:
        offset += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, offset
        shift += 7
    raise ValueError("a protobuf varint is unterminated")
