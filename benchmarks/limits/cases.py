"""The heaviest bodies of up to 25 MB for each format, and ordinary ones of that size."""

import gzip
import io
import zipfile
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import urllib3
from PIL import Image

from inference_kit.codecs import media, npy, tfrecord
from inference_kit.codecs.media import CSV, IMAGE, JSON, JSON_LINES, NPY, NPZ, PARQUET, TFRECORD

SIZE = 25_000_000
ROW = b"5.1,3.5,1.4,0.2"
NAMED_ROW = b'{"a":5.1,"b":3.5,"c":1.4,"d":0.2}'
FORM = f"{media.MULTIPART}; boundary=" + "b" * 32


@dataclass(frozen=True)
class Case:
    name: str
    model: str
    content_type: str
    body: Callable[[], bytes]
    status: int
    script: str = "plain"

    @property
    def accept(self) -> str:
        return JSON_LINES if self.script == "errors" else JSON

    @property
    def attributes(self) -> str:
        return f"tfs-model-name={self.model},script={self.script}"


def repeat_lines(line: bytes, last: bytes = b"", size: int = SIZE) -> Callable[[], bytes]:
    return lambda: (line + b"\n") * (size // (len(line) + 1)) + last


def repeat_rows(row: bytes, last: bytes = b"", start: bytes = b"[", end: bytes = b"]") -> Callable:
    return lambda: start + (row + b",") * (SIZE // (len(row) + 1) - 9) + (last or row) + end


def encode_image(mode: str, size: tuple[int, int], format: str, **settings) -> bytes:
    stream = io.BytesIO()
    Image.new(mode, size).save(stream, format, **settings)
    return stream.getvalue()


def generate_large_jpeg() -> bytes:
    noise = np.random.default_rng(0).integers(0, 256, (1500, 2000, 3), "u1")
    stream = io.BytesIO()
    Image.fromarray(noise).resize((8000, 6000), Image.BILINEAR).save(stream, "JPEG", quality=85)
    return stream.getvalue()


def generate_blank_webp(side: int) -> bytes:
    """Lossless, with one colour: every pixel takes no bits, so only the header says the size."""
    small = encode_image("RGB", (1, 1), "WEBP", lossless=True)
    return small[:21] + ((side - 1) << 14 | (side - 1)).to_bytes(4, "little") + small[25:]


def generate_gif_form(count: int) -> bytes:
    part = ("x", ("part", encode_image("P", (1, 1), "GIF"), "image/gif"))
    return urllib3.encode_multipart_formdata([part] * count, boundary=FORM[-32:])[0]


def generate_zeros_npz(name: str, dtype: str, count: int) -> bytes:
    stream = io.BytesIO()
    archive = zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, compresslevel=1)
    with archive, archive.open(f"{name}.npy", "w") as file:
        np.save(file, np.broadcast_to(np.zeros((), dtype), count))
    return stream.getvalue()


def generate_ragged_rows(count: int) -> bytes:
    return b"[" + b"[1]," * count + b"[" + b"1," * (count - 1) + b"1]]"


def compress_repeated(chunk: bytes, millions: int) -> bytes:
    return gzip.compress(chunk * (1_000_000 // len(chunk))) * millions


def generate_shared_context() -> bytes:
    return b'{"context":{"tag":"%b"},"examples":[%b{}]}' % (b"a" * 10**6, b"{}," * 10**5)


def generate_distinct_names() -> bytes:
    return b"".join(b'{"%x":1}\n' % number for number in range(2_000_000))


def generate_repeated_parquet(value: float | str, count: int) -> bytes:
    import pyarrow as pa
    import pyarrow.parquet

    column = pa.DictionaryArray.from_arrays(np.zeros(count, "i1"), [value])
    stream = io.BytesIO()
    pa.parquet.write_table(pa.table({"x": column}), stream, store_schema=False)
    return stream.getvalue()


def generate_tokens() -> bytes:
    return npy.write_array(np.ones((24_000, 512), "i2"))


# ruff: noqa: E501
# fmt: off
ORDINARY = [
    Case("CSV rows, a string label each", "label", CSV, repeat_lines(ROW), 200),
    Case("CSV rows through top_k", "classes", CSV, repeat_lines(ROW), 200, "top_k"),
    Case("CSV rows, one bad, with error lines", "label", CSV, repeat_lines(ROW, b"?"), 200, "errors"),
    Case("CSV rows as tf.Examples", "examples", CSV, lambda: b"a,b,c,d\n" + repeat_lines(ROW)(), 200),
    Case("JSON rows, a string label each", "label", JSON, repeat_rows(b"[%b]" % ROW), 200),
    Case("JSON rows of named features", "examples", JSON, repeat_rows(NAMED_ROW), 200),
    Case("JSON sentences", "text", JSON, repeat_rows('"a café, or two"'.encode(), start=b'{"instances":[', end=b"]}"), 200),
    Case("JSON lines, one short, with error lines", "label", JSON_LINES, repeat_lines(b"[%b]" % ROW, b"[1]"), 200, "errors"),
    Case("npy of floats, with a JSON response", "numbers", NPY, lambda: npy.write_array(np.linspace(0, 1, SIZE // 4, dtype="f4")), 200),
    Case("48-megapixel photo, to a classifier", "classifier", IMAGE, generate_large_jpeg, 200),
]
WORST_CASE = [
    Case("9400x9400 PNG, to a float detector", "detector", IMAGE, lambda: encode_image("P", (9400, 9400), "PNG"), 413),
    Case("14000x14000 WebP", "classifier", IMAGE, lambda: generate_blank_webp(14_000), 413),
    Case("Form of 1,780 one-pixel GIFs", "classifier", FORM, lambda: generate_gif_form(1780), 413),
    Case("Form of 510 one-pixel GIFs", "classifier", FORM, lambda: generate_gif_form(510), 200),
    Case("npz of 1 GB of zeros", "numbers", NPZ, lambda: generate_zeros_npz("x", "f4", 250_000_000), 413),
    Case("npz of 170 MB of zeros", "numbers", NPZ, lambda: generate_zeros_npz("x", "f4", 42_000_000), 200),
    Case("npz of 25 million tf.Examples", "examples", NPZ, lambda: generate_zeros_npz("a", "f2", SIZE), 413),
    Case("npy of 25 million strings", "text", NPY, lambda: npy.write_array(np.full(SIZE, b"a")), 413),
    Case("npy of 12 million tokens, 768 floats each", "encoder", NPY, generate_tokens, 413),
    Case("11,000 rows padded to 11,000", "ids", JSON, lambda: generate_ragged_rows(11_000), 413, "padding"),
    Case("6,000 rows padded to 6,000", "ids", JSON, lambda: generate_ragged_rows(6000), 200, "padding"),
    Case("CSV with one quoted cell", "pairs", CSV, repeat_lines(b"1,2", b'"1",2'), 200),
    Case("CSV of blank lines", "pairs", CSV, repeat_lines(b"", b"1,2"), 200),
    Case("CSV of `1,?` with error lines", "pairs", CSV, repeat_lines(b"1,?"), 200, "errors"),
    Case("CSV of one-letter strings", "text", CSV, repeat_lines(b"a"), 413),
    Case("JSON lines of `1`", "numbers", JSON_LINES, repeat_lines(b"1"), 200),
    Case("JSON lines of `?` with error lines", "numbers", JSON_LINES, repeat_lines(b"?"), 413, "errors"),
    Case('JSON lines of `[1,"?"]` with error lines', "pairs", JSON_LINES, repeat_lines(b'[1,"?"]'), 200, "errors"),
    Case("JSON lines of `[1,1e99]` with error lines", "pairs", JSON_LINES, repeat_lines(b'[1,1e99]'), 504, "errors"),
    Case("JSON lines of distinct names, with error lines", "pairs", JSON_LINES, generate_distinct_names, 413, "errors"),
    Case("JSON of `1`, and one NaN", "numbers", JSON, repeat_rows(b"1", b"NaN"), 200),
    Case("JSON of empty lists", "pairs", JSON, repeat_rows(b"[]"), 400),
    Case("JSON of empty objects", "examples", JSON, repeat_rows(b"{}"), 413),
    Case("JSON of lists nested 30 deep", "pairs", JSON, repeat_rows(b"[" * 30 + b"]" * 30), 400),
    Case("JSON of two-letter strings", "text", JSON, repeat_rows(b'"ab"', start=b'{"instances":[', end=b"]}"), 413),
    Case("A 1 MB context for 100,000 examples", "examples", JSON, generate_shared_context, 413),
    Case("gzip of 25 GB of JSON lines", "numbers", JSON_LINES, lambda: compress_repeated(b"1\n", 24_000), 413),
    Case("gzip of 100 MB of JSON lines", "numbers", JSON_LINES, lambda: compress_repeated(b"1\n", 100), 413),
    Case("gzip of 900 MB of CSV with an emoji", "pairs", CSV, lambda: gzip.compress("🙂".encode()) + compress_repeated(b"a", 900), 413),
    Case("gzip of 130 MB of control characters", "text", "text/plain", lambda: compress_repeated(b"\1", 130), 413),
    Case("gzip of 50 million TFRecords", "examples", TFRECORD, lambda: compress_repeated(tfrecord.write_records([b"ab"]), 900), 413),
    Case("Text of control characters", "text", "text/plain", lambda: b"\1" * SIZE, 200),
    Case("Parquet of 20 million zeros", "numbers", PARQUET, lambda: generate_repeated_parquet(0.0, 20_000_000), 200),
    Case("Parquet of a 1 MB text, 50,000 times", "text", PARQUET, lambda: generate_repeated_parquet("a" * 10**6, 50_000), 413),
    Case("Empty TFRecords", "examples", TFRECORD, lambda: tfrecord.write_records([b""]) * (SIZE // 16), 200),
]
# fmt: on
CASES = ORDINARY + WORST_CASE
