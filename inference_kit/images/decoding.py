"""Decodes an image into planes: EXIF-transposed Pillow images that are resized separately.

Alpha is a separate plane, because Pillow's resize would blacken transparent pixels. So is each
channel of more than 8 bits, which Pillow resizes only as grayscale floats.
"""

import io
import sys
from typing import Any

import numpy as np

from inference_kit.images.files import ImageFile, import_pillow
from inference_kit.tensors.dtypes import Array

_TRANSPOSE_BY_ORIENTATION = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}  # Pillow's enum values
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
# Pillow keeps the high byte of 16-bit color. Given the opposite byte order, it keeps the low one.
_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def decode_planes(file: ImageFile, channels: int) -> list[Any]:
    """Return 8-bit planes, or the stored values if the file has more bits."""
    if file.is_high_depth:
        bands = _decode_high_depth_bands(file, channels)
        dtype = np.int32 if file.bits == 32 else np.float32  # float32 cannot hold every int32
        return [
            _transpose_plane(import_pillow().fromarray(band.astype(dtype)), file) for band in bands
        ]
    image, mode = file.image, ("L", "LA", "RGB", "RGBA")[channels - 1]
    image.load()
    if not mode.endswith("A"):
        image.info.pop("transparency", None)  # Pillow would warn that it is dropped
    if image.mode != mode:
        image = image.convert(mode)
        file.image.close()  # frees its pixels
    planes = [image.convert(mode[:-1]), image.getchannel("A")] if mode.endswith("A") else [image]
    return [_transpose_plane(plane, file) for plane in planes]


def _decode_high_depth_bands(file: ImageFile, channels: int) -> list[Array]:
    values = _read_stored_values(file)
    color = values[..., :3] if values.shape[2] >= 3 else values[..., :1]
    bands = [color[..., band % color.shape[2]] for band in range(3)]
    if channels < 3:
        bands = [color @ _LUMA_WEIGHTS if color.shape[2] == 3 else color[..., 0]]
    if channels in (2, 4):
        opaque = np.broadcast_to(file.max_value, bands[0].shape)
        bands.append(values[..., -1] if values.shape[2] in (2, 4) else opaque)
    return bands


def _read_stored_values(file: ImageFile) -> Array:
    if file.image.mode.startswith("I"):
        return np.asarray(file.image)[..., None]
    decoder_args = file.image.tile[0].args
    raw_mode = decoder_args if file.image.format == "PNG" else decoder_args[0]
    if raw_mode == "LA;16B":  # four bytes a pixel, which RGBA leaves unchanged
        return _decode_with_raw_mode(file, "RGBA").view(">u2")
    values: Array = np.left_shift(file.image, 8, dtype=np.uint16)
    values |= _decode_with_raw_mode(file, raw_mode[:-1] + _OPPOSITE_BYTE_ORDER[raw_mode[-1]])
    return values


def _decode_with_raw_mode(file: ImageFile, raw_mode: str) -> Array:
    with import_pillow().open(io.BytesIO(file.data), formats=[file.image.format]) as image:
        image.tile = [
            tile._replace(args=raw_mode if image.format == "PNG" else (raw_mode, *tile.args[1:]))
            for tile in image.tile
        ]
        return np.asarray(image)


def _transpose_plane(plane: Any, file: ImageFile) -> Any:
    if file.orientation == 1:
        return plane
    transposed = plane.transpose(_TRANSPOSE_BY_ORIENTATION[file.orientation])
    plane.close()
    return transposed
