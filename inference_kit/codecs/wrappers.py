"""Removes a body's transport encodings: base64 and gzip."""

import io
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import orjson
from isal import igzip, isal_zlib

from inference_kit.codecs import media, tfrecord
from inference_kit.errors import BadRequest
from inference_kit.options import Options
from inference_kit.runtime import budget
from inference_kit.runtime.scope import check_deadline
from inference_kit.tensors.nested import decode_base64

GZIP_MAGIC = b"\x1f\x8b\x08"
_CHUNK_BYTES = 1 << 20
# Decoders copy a text, at up to 4 bytes per character, before they reserve memory for it.
_TEXT_COPIES = 5
_GZIP_ERRORS: tuple[Any, ...] = (OSError, EOFError, isal_zlib.error)


def detect_binary_type(body: bytes) -> str | None:
    is_tfrecord = body[5:8] == b"\0\0\0" and tfrecord.parse_length(body[:12]) is not None
    return media.detect_by_magic_bytes(body) or (media.TFRECORD if is_tfrecord else None)


def remove_base64(body: bytes, declared: media.MediaType) -> bytes:
    """API Gateway and Lambda forward a binary body as base64, and a JSON serializer quotes it."""
    if media.detect_by_magic_bytes(body):
        return body
    with suppress(ValueError):
        text = orjson.loads(body).encode() if body[:64].lstrip().startswith(b'"') else body
        encoded = text[:256].partition(b"base64,")[2] if text.startswith(b"data:") else text
        prefix = decode_base64(encoded[:32])
        boundary = declared.parameters.get("boundary", "")
        is_form = boundary and prefix.startswith(f"--{boundary}".encode()[:16])
        if is_form or prefix.startswith(GZIP_MAGIC) or detect_binary_type(prefix):
            budget.reserve_memory(len(text), "The base64-decoded body")
            return decode_base64(text)
    return body


def decompress_gzip(body: bytes, options: Options, is_text: bool) -> bytes:
    def iterate_chunks() -> Iterator[bytes]:
        with igzip.open(io.BytesIO(body)) as file:  # type: ignore[no-untyped-call]
            while chunk := file.read(_CHUNK_BYTES):
                check_deadline()
                options.check_bytes(file.tell(), "The start of the decompressed gzip body")
                budget.reserve_memory(
                    _TEXT_COPIES * len(chunk) * is_text, "The decompressed gzip body"
                )
                yield chunk

    try:
        return budget.join_chunks(iterate_chunks(), "The decompressed gzip body")
    except _GZIP_ERRORS as error:
        raise BadRequest(f"The body is not valid gzip ({error}). Send the complete file.") from None


def decompress_gzip_prefix(body: bytes) -> bytes:
    """Return enough bytes to detect the content's type, or none if the body is malformed."""
    with suppress(*_GZIP_ERRORS):
        return isal_zlib.decompressobj(wbits=31).decompress(body[: 1 << 17], 64)
    return b""
