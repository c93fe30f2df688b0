"""Synthetic images, including formats that Pillow cannot write, and shortcuts to decode them."""

import io
import struct
import zlib
from contextlib import contextmanager

import numpy as np
from PIL import Image

from inference_kit.images import convert_to_pixels
from inference_kit.options import Options
from inference_kit.runtime.scope import RequestScope, current_scope
from inference_kit.tensors.dtypes import DTYPES
from inference_kit.tensors.signature import TensorSpec


def generate_noise(height, width, channels=3, dtype="u1", seed=0):
    shape = (height, width, channels)
    return np.random.default_rng(seed).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def generate_photo(height, width):
    """Return pixels with detail at several scales, as in a photograph."""
    layers = [Image.fromarray(generate_noise(side, side, seed=side)) for side in (8, 40, 300)]
    return np.mean([layer.resize((width, height)) for layer in layers], 0).astype("u1")


def make_spec(shape, dtype):
    return TensorSpec("x", DTYPES[dtype], shape)


def load_images(value, shape=(-1, -1, -1, 3), dtype="uint8", for_hook=False, /, **options):
    """Return the tensor and the Picture objects for a file, a list of files or an array."""
    value = [value] if isinstance(value, bytes | str) else value
    return convert_to_pixels(value, make_spec(shape, dtype), Options(**options), for_hook)


def load_pixels(value, shape=(-1, -1, -1, 3), dtype="uint8", /, **options):
    return load_images(value, shape, dtype, **options)[0]


@contextmanager
def enter_scope(**keywords):
    token = current_scope.set(scope := RequestScope(**keywords))
    try:
        yield scope
    finally:
        current_scope.reset(token)


def encode_image(pixels, format="PNG", **save_options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(stream := io.BytesIO(), format, **save_options)
    return stream.getvalue()


def encode_with_orientation(pixels, orientation, format="PNG", **save_options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode_image(pixels, format, exif=exif, **save_options)


def open_image(file):
    return Image.open(io.BytesIO(file))


def build_png(width, height, bits, color_type, rows=b"", **chunks):
    header = struct.pack(">IIBBBBB", width, height, bits, color_type, 0, 0, 0)
    chunks = {"IHDR": header, **chunks, "IDAT": zlib.compress(rows), "IEND": b""}
    bodies = [name.encode() + data for name, data in chunks.items()]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
        for body in bodies
    )


def encode_16_bit_png(array):
    height, width, channels = array.shape
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in array)
    return build_png(width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], rows)


def encode_tiff(array, order="<", deflate=False, alpha=2):
    height, width, channels = array.shape
    data = array.astype(array.dtype.newbyteorder(order)).tobytes()
    data = zlib.compress(data) if deflate else data
    data += bytes(len(data) % 2)
    tags = {256: width, 257: height, 258: array.itemsize * 8, 259: 8 if deflate else 1}
    tags |= {262: 2 if channels > 2 else 1, 273: 8, 277: channels, 278: height, 279: len(data)}
    tags |= {338: alpha} if channels == 4 else {}
    tags[339] = {"u": 1, "i": 2, "f": 3}[array.dtype.kind]
    entries = [struct.pack(order + "HHIH2x", tag, 3, 1, value) for tag, value in tags.items()]
    header = (b"II" if order == "<" else b"MM") + struct.pack(order + "HI", 42, 8 + len(data))
    return header + data + struct.pack(order + "H", len(tags)) + b"".join(entries) + bytes(4)
