"""application/x-tfrecord (framed records with checksums) and x-tfexample (one record)."""

import struct
from collections.abc import Iterable
from functools import lru_cache
from itertools import compress
from typing import Any

import numpy as np
from google_crc32c import value as crc32c

from inference_kit.codecs import media
from inference_kit.errors import BadRequest
from inference_kit.options import Options
from inference_kit.runtime import budget
from inference_kit.runtime.scope import check_deadline
from inference_kit.tensors.payload import LineStatus, Payload, RequestLayout, Source, make_source

HEADER_BYTES, FOOTER_BYTES = 12, 4  # the length and its checksum; the data's checksum
_CHUNK_RECORDS = 1 << 14
_CHECKSUM_ERROR = LineStatus("error", "The record fails its checksum. Write it again.")


def decode_tfrecord(body: bytes, content_type: media.MediaType, options: Options) -> Source:
    return Source(lambda signature: parse_records(body, options.error_lines))


def decode_example(body: bytes, content_type: media.MediaType, options: Options) -> Source:
    return make_source(Payload([body], RequestLayout.RECORDS))


def write_records(records: Iterable[bytes]) -> bytes:
    parts = (part for record in records for part in (struct.pack("<Q", len(record)), record))
    return b"".join(part + _compute_checksum(part) for part in parts)


@lru_cache(maxsize=4096)
def parse_length(header: bytes) -> int | None:
    """Return the record's length, or None if `header` is not a valid TFRecord header."""
    is_valid = len(header) == HEADER_BYTES and _compute_checksum(header[:8]) == header[8:]
    return int.from_bytes(header[:8], "little") if is_valid else None


def parse_records(body: bytes, error_lines: bool = False) -> Payload:
    """An invalid length fails the entire body, because the next record's offset is unknown."""
    budget.reserve_memory(len(body), "The TFRecords")
    records: list[bytes] = []
    checksums, offset, end = bytearray(), 0, len(body)
    while offset < end:
        start = offset + HEADER_BYTES
        length = parse_length(body[offset:start])
        if length is None or (offset := start + length + FOOTER_BYTES) > end:
            raise make_record_error(len(records))
        records.append(body[start : offset - FOOTER_BYTES])
        checksums += body[offset - FOOTER_BYTES : offset]
        if not len(records) % _CHUNK_RECORDS:
            check_deadline()
            budget.reserve_memory(
                80 * _CHUNK_RECORDS, "The TFRecords"
            )  # object overhead and checksums
    actual = _mask_crc(np.fromiter(map(crc32c, records), np.int64, len(records)))
    if (is_valid := actual == np.frombuffer(checksums, "<u4")).all():
        return Payload(records, RequestLayout.RECORDS)
    if not error_lines:
        raise make_record_error(int(is_valid.argmin()))
    lines = [None if valid else _CHECKSUM_ERROR for valid in is_valid.tolist()]
    return Payload(list(compress(records, is_valid)), RequestLayout.RECORDS, line_statuses=lines)


def make_record_error(index: int) -> BadRequest:
    return BadRequest(
        f"TFRecord record {index} is truncated or fails its checksum. Send complete, uncompressed "
        f"records, or one tf.Example with no framing as {media.TFEXAMPLE}."
    )


def _mask_crc(crc: Any) -> Any:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _compute_checksum(data: bytes) -> bytes:
    return struct.pack("<I", _mask_crc(crc32c(data)))
