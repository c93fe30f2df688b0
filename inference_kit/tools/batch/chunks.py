"""Splits a file into requests as SageMaker does, holding one chunk in memory at a time."""

import codecs
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from inference_kit.codecs import tfrecord
from inference_kit.errors import UsageError
from inference_kit.tools.batch.rules import MB, JobRules


class Chunk(NamedTuple):
    body: bytes
    first_record: int  # in the file, from 1
    record_count: int


def split_into_chunks(file: BinaryIO, rules: JobRules) -> Iterator[Chunk]:
    split = {"Line": _split_lines, "TFRecord": _split_tfrecords, "None": _read_file}[rules.split]
    first_record = 1
    for body, record_count in split(file, rules.payload_mb * MB, rules.single_record):
        yield Chunk(body, first_record, record_count)
        first_record += record_count


def _split_lines(file: BinaryIO, max_bytes: int, is_single: bool) -> Iterator[tuple[bytes, int]]:
    remainder = file.read(2)
    if remainder in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        raise UsageError("The file is UTF-16, which cannot be split into lines. Save it as UTF-8.")
    # Reading one extra byte shows whether the file ends within this chunk.
    while data := remainder + file.read(max_bytes + 1 - len(remainder)):
        end = len(data) if len(data) <= max_bytes else data.rfind(b"\n", 0, max_bytes) + 1
        if end == 0:
            raise _make_size_error("A line", max_bytes)
        body, remainder = data[:end], data[end:]
        del data
        if is_single:
            yield from ((line + b"\n", 1) for line in body.removesuffix(b"\n").split(b"\n"))
        else:
            yield body, body.count(b"\n") + (not body.endswith(b"\n"))


def _split_tfrecords(
    file: BinaryIO, max_bytes: int, is_single: bool
) -> Iterator[tuple[bytes, int]]:
    frames: list[bytes] = []
    byte_count = index = 0
    while frame := file.read(tfrecord.HEADER_BYTES):
        if (length := tfrecord.parse_length(frame)) is None:
            raise tfrecord.make_record_error(index)
        if (frame_bytes := len(frame) + length + tfrecord.FOOTER_BYTES) > max_bytes:
            raise _make_size_error("A record", max_bytes)
        if len(frame := frame + file.read(frame_bytes - len(frame))) != frame_bytes:
            raise tfrecord.make_record_error(index)
        index += 1
        if is_single:
            yield tfrecord.parse_records(frame).values[0], 1
            continue
        if byte_count + frame_bytes > max_bytes:
            yield b"".join(frames), len(frames)
            frames, byte_count = [], 0
        frames.append(frame)
        byte_count += frame_bytes
    if frames:
        yield b"".join(frames), len(frames)


def _read_file(file: BinaryIO, max_bytes: int, is_single: bool) -> Iterator[tuple[bytes, int]]:
    if len(body := file.read(max_bytes + 1)) > max_bytes:
        raise _make_size_error("The file", max_bytes)
    if body:
        yield body, 1


def _make_size_error(description: str, max_bytes: int) -> UsageError:
    return UsageError(f"{description} exceeds --payload-mb={max_bytes // MB}. Raise --payload-mb.")
