"""Decodes a file as a request's only value, and encodes an image-shaped output as PNG."""

import io
from collections.abc import Mapping

import numpy as np

from inference_kit.codecs import media
from inference_kit.errors import NotAcceptable, format_names
from inference_kit.images.files import PNG_SIGNATURE, import_pillow
from inference_kit.options import Options
from inference_kit.runtime import budget
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.payload import Payload, ResponseLayout, Source, make_source


def decode_file(body: bytes, content_type: media.MediaType, options: Options) -> Source:
    """Input conversion later passes the bytes to a string input, or pixels to a numeric one."""
    return make_source(Payload([body]))


def validate_output_names(names: list[str]) -> None:
    if len(names) != 1:
        raise _make_error(f"the outputs {format_names(names)}; select one with tfs-outputs")


def encode_png(outputs: Mapping[str, Array], layout: ResponseLayout) -> bytes:
    """Encode the only output, or return the one output that already is a PNG file."""
    values = [array.item() for array in outputs.values() if array.size == 1]
    files = [
        value for value in values if isinstance(value, bytes) and value.startswith(PNG_SIGNATURE)
    ]
    if len(files) == 1:
        return files[0]
    validate_output_names(list(outputs))
    (array,) = outputs.values()
    shape = list(array.shape)
    if array.ndim == 4 or (array.ndim == 3 and len(array) in (1, layout.row_count)):
        array = array[0] if len(array) == 1 else np.empty(0)
    elif array.ndim == 2 and len(array) == layout.row_count == 1:
        array = np.empty(0)  # a row of scores
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)):
        raise _make_error(f"shape {shape}, which is not one image")
    budget.reserve_memory(array.size * (16 if array.dtype.kind == "f" else 6), "The PNG response")
    image = import_pillow().fromarray(_convert_to_levels(array))
    image.save(stream := io.BytesIO(), "PNG", compress_level=1)
    return stream.getvalue()


def _convert_to_levels(array: Array) -> Array:
    """Return the array as uint8 or uint16, if that is lossless."""
    if array.dtype.kind == "b":
        return array.astype(np.uint8) * np.uint8(255)
    if array.dtype.kind == "f":
        with np.errstate(all="ignore"):
            levels = np.rint(scaled := array.astype(np.float32) * np.float32(255))
            is_exact = abs(scaled - levels) <= 255 * max(np.finfo(array.dtype).eps, 1e-6)
            if is_exact.all() and 0 <= levels.min() <= levels.max() <= 255:
                return np.asarray(levels, np.uint8)
        raise _make_error("floats other than 0/255 to 255/255; convert to uint8 in postprocess")
    max_level = 65535 if array.ndim == 2 else 255
    if array.dtype.kind in "iu" and 0 <= array.min() <= (maximum := array.max()) <= max_level:
        return array.astype(np.uint8 if maximum <= 255 else np.uint16)
    raise _make_error(f"these {array.dtype} values")


def _make_error(description: str) -> NotAcceptable:
    return NotAcceptable(f"{media.PNG} cannot hold {description}. Use {media.NPZ} or {media.JSON}.")
