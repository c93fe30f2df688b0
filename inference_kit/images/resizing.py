"""Resizes pixels as Pillow or `tf.image.resize` does."""

import platform
from typing import Any

import numpy as np

from inference_kit.images.files import ImageFile, import_pillow
from inference_kit.images.placement import Placement
from inference_kit.runtime.memory import create_filled_bytes
from inference_kit.tensors.dtypes import Array

# The only platform for which the kit installs simplejpeg and cykooz-resizer.
_IS_LINUX_X86 = (platform.system(), platform.machine()) == ("Linux", "x86_64")
_FLIPPING_ORIENTATIONS = ((3, 4, 7, 8), (2, 3, 6, 7))  # EXIF values that flip y, and that flip x


def resize_plane(plane: Any, placement: Placement, interpolation: str) -> Array:
    """Return the resized box as [height, width, channels]. The tf- methods return floats."""
    box, size = placement.box, placement.resized
    if not interpolation.startswith("tf-"):
        if size != plane.size or box != (0, 0, *size):
            plane = plane.resize(size, import_pillow().Resampling[interpolation.upper()], box)
        return np.atleast_3d(np.asarray(plane))
    left, top, right, bottom = map(round, box)
    pixels = np.atleast_3d(np.asarray(plane))[top:bottom, left:right]
    rows = _resample_first_axis(pixels, size[1], interpolation)
    return _resample_first_axis(rows.swapaxes(0, 1), size[0], interpolation).swapaxes(0, 1)


def resize_jpeg(file: ImageFile, placement: Placement) -> Array | None:
    """Match Pillow's RGB decode and bilinear resize within 1 level, or return None.

    Every pixel is decoded: a reduced-scale decode aliases fine patterns by several levels, and
    nothing cheaper than a full decode bounds that error.
    """
    if not (_IS_LINUX_X86 and file.is_jpeg and file.image.mode in ("RGB", "L")):
        return None
    import cykooz_resizer as simd
    from simplejpeg import decode_jpeg

    # The box is centered, so of the EXIF transposition only a swap of the axes affects it.
    step, (width, height) = -1 if file.orientation >= 5 else 1, file.image.size
    (left, top), size = placement.box[:2][::step], placement.resized[::step]
    try:
        rgb = create_filled_bytes(
            3 * width * height, lambda buffer: decode_jpeg(file.data, buffer=buffer)
        )
    except ValueError:  # libjpeg warned; Pillow decides whether the file is usable
        return None
    options = simd.ResizeOptions(simd.ResizeAlg.convolution(simd.FilterType.bilinear))
    options.crop_box = simd.CropBox(left, top, width - 2 * left, height - 2 * top)
    resized = simd.ImageData(*size, simd.PixelType.U8x3)
    simd.Resizer().resize(simd.ImageData(width, height, simd.PixelType.U8x3, rgb), resized, options)
    pixels = np.frombuffer(resized.get_buffer(), np.uint8).reshape(size[1], size[0], 3)
    y_step, x_step = (-1 if file.orientation in flips else 1 for flips in _FLIPPING_ORIENTATIONS)
    return (pixels.swapaxes(0, 1) if step < 0 else pixels)[::y_step, ::x_step]


def paste_on_canvas(pixels: Array, placement: Placement) -> Array:
    """Crop what lies outside the canvas, and pad the rest with zeros."""
    (width, height), (x, y) = placement.canvas, placement.offset
    visible = pixels[max(0, -y) : height - y, max(0, -x) : width - x]
    if visible.shape[:2] == (height, width):
        return visible
    canvas = np.zeros((height, width, pixels.shape[2]), pixels.dtype)
    canvas[max(0, y) :, max(0, x) :][: visible.shape[0], : visible.shape[1]] = visible
    return canvas


def _resample_first_axis(pixels: Array, length: int, method: str) -> Array:
    if length == len(pixels):
        return pixels
    indices, weights = _compute_taps(len(pixels), length, method)
    total = np.zeros((length, *pixels.shape[1:]), np.float32)
    for index, weight in zip(indices.astype(np.intp), weights.astype(np.float32), strict=True):
        total += pixels[index.clip(0, len(pixels) - 1)] * weight[:, None, None]
    return total


def _compute_taps(source_length: int, length: int, method: str) -> tuple[Array, Array]:
    """Return source indices and weights, each [taps, length], of TensorFlow's kernels.

    They have half-pixel centers, no antialiasing, and float32 positions, which decide ties.
    """
    scale, positions = np.float32(source_length) / np.float32(length), np.arange(length, dtype="f4")
    centers = (positions + np.float32(0.5)) * scale
    if method == "tf-nearest":
        return np.floor(centers)[None], np.ones((1, length))
    if method == "tf-area":
        start, stop = positions * scale, (positions + 1) * scale
        indices = np.floor(start) + np.arange(int(scale) + 2)[:, None]
        return indices, (np.minimum(indices + 1, stop) - np.maximum(indices, start)).clip(0) / scale
    lower, fraction = np.divmod(centers - np.float32(0.5), 1)
    if method == "tf-bilinear":
        return np.stack([lower, lower + 1]), np.stack([1 - fraction, fraction])
    # Keys' cubic, which TensorFlow reads from a table of 1024 steps. Taps outside get no weight.
    offsets = np.arange(-1, 3)[:, None]
    indices, x = lower + offsets, abs(offsets - np.rint(fraction * 1024) / 1024)
    weights = np.where(x <= 1, (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2)
    weights *= (indices >= 0) & (indices < source_length)
    return indices, weights / weights.sum(0)
