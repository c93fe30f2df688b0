"""Vectorized decoding of packed varints, which TF Serving uses for integer and float16 outputs."""

from typing import Any

import numpy as np
import numpy.typing as npt

_CHUNK_BYTES = 1 << 16  # every temporary array fits in the CPU cache


def decode(packed: memoryview, out: npt.NDArray[Any]) -> None:
    """Fill the flat unsigned array `out` with each value's low bits."""
    data = np.frombuffer(packed, np.uint8)
    if len(data) == len(out):
        out[:] = data
        return
    # The extra bytes allow reading a complete word at the chunk's last value.
    chunk = np.zeros(min(_CHUNK_BYTES, len(data)) + 16, np.uint8)
    read_offset = write_offset = 0
    while read_offset < len(data):
        size = min(_CHUNK_BYTES, len(data) - read_offset)
        chunk[:size] = data[read_offset : read_offset + size]
        # A byte below 0x80 ends a value. Truncate the chunk after its last complete value.
        complete_bytes = size
        while complete_bytes > max(size - 10, 0) and chunk[complete_bytes - 1] >= 0x80:
            complete_bytes -= 1
        is_start = np.ones(complete_bytes + 1, bool)
        np.less(chunk[:complete_bytes], 0x80, out=is_start[1:])
        bounds = is_start.nonzero()[0]
        count = len(bounds) - 1
        if not count or bounds[-1] != complete_bytes or write_offset + count > len(out):
            break
        convert = _decode_bytes if out.itemsize == 1 else _decode_words
        out[write_offset : write_offset + count] = convert(chunk, bounds, out.itemsize)
        read_offset += complete_bytes
        write_offset += count
    if read_offset != len(data) or write_offset != len(out):
        raise ValueError("the values of a tensor do not match its shape")


def _decode_bytes(chunk: npt.NDArray[Any], bounds: npt.NDArray[Any], width: int) -> Any:
    """Bit 7 of a value is bit 0 of the next byte, if the continuation bit is set."""
    values = chunk[1:] * np.uint8(0x80)
    values |= np.uint8(0x7F)
    values &= chunk[:-1]
    return values.take(bounds[:-1])


def _decode_words(chunk: npt.NDArray[Any], bounds: npt.NDArray[Any], width: int) -> Any:
    """Read a word at each value's offset, mask later values and remove continuation bits."""
    starts = bounds[:-1]
    max_length = int(np.diff(bounds).max()) if width > 2 else 3
    word = np.dtype("<u4" if max_length <= 4 else "<u8")
    values = _remove_continuation_bits(_read_words(chunk, starts, word))
    if max_length > 8 and width == 8:
        tails = _read_words(chunk[8:], starts, np.dtype("<u4"))
        tails = _remove_continuation_bits(tails).astype(word)
        tails *= np.diff(bounds) > 8
        values |= tails << word.type(56)
    return values


def _read_words(chunk: npt.NDArray[Any], starts: npt.NDArray[Any], word: np.dtype[Any]) -> Any:
    overlapping = np.ndarray(int(starts[-1]) + 1, word, chunk, strides=(1,))
    return overlapping.take(starts)


def _remove_continuation_bits(words: Any) -> Any:
    def repeat_hex(pattern: str) -> Any:
        return words.dtype.type(int(pattern * (2 * words.itemsize // len(pattern)), 16))

    word_type = words.dtype.type
    stops = ~words & repeat_hex("80")
    words &= stops ^ (stops - word_type(1))
    words = words & repeat_hex("007f") | (words & repeat_hex("7f00")) >> word_type(1)
    words = words & repeat_hex("00003fff") | (words & repeat_hex("3fff0000")) >> word_type(2)
    if words.itemsize == 8:
        words = words & word_type(0xFFFFFFF) | (words >> word_type(32)) << word_type(28)
    return words
