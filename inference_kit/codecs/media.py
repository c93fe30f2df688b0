"""Media types: constants, header parsing, and detection by magic bytes or file name."""

import codecs
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import PurePath
from typing import NamedTuple

from inference_kit.errors import BadRequest, format_value

JSON = "application/json"
JSON_LINES = "application/jsonlines"
NPY = "application/x-npy"
NPZ = "application/x-npz"
CSV = "text/csv"
TSV = "text/tab-separated-values"
PARQUET = "application/x-parquet"
IMAGE = "application/x-image"
PNG = "image/png"
MULTIPART = "multipart/form-data"
TFRECORD = "application/x-tfrecord"
TFEXAMPLE = "application/x-tfexample"
BINARY = "application/octet-stream"
GZIP = "application/gzip"
URL_ENCODED = "application/x-www-form-urlencoded"

_ALIASES = {
    **dict.fromkeys(("text/json", "application/x-json"), JSON),
    **{f"application/{name}": JSON_LINES for name in ("jsons", "jsonl", "x-jsonl", "json-lines")},
    **{f"application/{name}": JSON_LINES for name in ("x-jsonlines", "ndjson", "x-ndjson")},
    **dict.fromkeys(("application/csv", "application/x-csv", "text/x-csv"), CSV),
    # Browsers on Windows and on Android declare these for a .csv file.
    **dict.fromkeys(("application/vnd.ms-excel", "text/comma-separated-values"), CSV),
    **dict.fromkeys(("application/parquet", "application/vnd.apache.parquet"), PARQUET),
    "text/tsv": TSV,
    "application/x-gzip": GZIP,
    "file-path/raw-bytes": BINARY,  # the SageMaker SDK's DataSerializer
}
_MAGIC = re.compile(
    rb"(\x93NUMPY)|(PK\x03\x04|PK\x05\x06)|(PAR1[\x00-\x1f])"
    rb"|(\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*)",
    re.DOTALL,
)
_MAGIC_TYPES = (NPY, NPZ, PARQUET, IMAGE)  # by group
_SUFFIXES = {
    ".json": JSON,
    ".npy": NPY,
    ".npz": NPZ,
    ".csv": CSV,
    ".tsv": TSV,
    **dict.fromkeys((".jsonl", ".ndjson"), JSON_LINES),
    **dict.fromkeys((".parquet", ".pq"), PARQUET),
    **dict.fromkeys((".tfrecord", ".tfrecords"), TFRECORD),
    **dict.fromkeys((".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"), IMAGE),
}
_REJECTED_CODECS = ("punycode", "idna")  # for domain names; they take quadratic time
_PARAMETER = re.compile(r';\s*([^\s=;]+)\s*=\s*(?:"([^"]*)"|([^\s;]*))')


class MediaType(NamedTuple):
    name: str
    parameters: Mapping[str, str]


@lru_cache(maxsize=256)
def parse_media_type(header: str) -> MediaType:
    name = header.partition(";")[0].strip().lower()
    parameters = {key.lower(): quoted or bare for key, quoted, bare in _PARAMETER.findall(header)}
    return MediaType(_ALIASES.get(name, name), parameters)


def detect_by_magic_bytes(body: bytes) -> str | None:
    match = _MAGIC.match(body)
    return _MAGIC_TYPES[match.lastindex - 1] if match and match.lastindex else None


def detect_by_file_name(path: str | PurePath) -> str:
    return _SUFFIXES.get(PurePath(path).suffix.lower(), BINARY)


def decode_text(body: bytes, media_type: MediaType) -> str:
    charset = media_type.parameters.get("charset", "utf-8")
    try:
        if charset.lower() != "utf-8":
            if codecs.lookup(charset).name in _REJECTED_CODECS:
                raise LookupError(charset)
            body = body.decode(charset).encode()  # rejects the lone surrogates that UTF-7 allows
        return body.decode().removeprefix("\ufeff")
    except (ValueError, LookupError):
        raise BadRequest(
            f"The {media_type.name} body is not valid {format_value(charset)} text. Save it as "
            f"UTF-8, or declare its charset: {media_type.name}; charset=windows-1252."
        ) from None


@lru_cache(maxsize=256)
def rank_accepted_types(accept: str, media_types: tuple[str, ...]) -> tuple[str, ...]:
    """Return those of `media_types` that the Accept header allows, best first (RFC 9110)."""
    ranges: dict[str, tuple[float, int]] = {}
    for index, (name, parameters) in enumerate(
        map(parse_media_type, (accept.strip() or "*/*").split(","))
    ):
        try:
            quality = float(parameters.get("q", 1))
        except ValueError:
            quality = 1
        ranges.setdefault("*/*" if name == "*" else name, (quality, index))
    ranks = {}
    for media_type in media_types:
        patterns = (media_type, media_type.partition("/")[0] + "/*", "*/*")
        pattern = next(filter(ranges.__contains__, patterns), None)
        if pattern and ranges[pattern][0] > 0:
            ranks[media_type] = -ranges[pattern][0], pattern.count("*"), ranges[pattern][1]
    return tuple(sorted(ranks, key=ranks.__getitem__))
