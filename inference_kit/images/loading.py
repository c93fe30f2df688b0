"""Decodes and resizes one image into its row of the batch, and estimates the memory for that."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from inference_kit.errors import BadRequest
from inference_kit.images import decoding, resizing
from inference_kit.images.files import ImageFile
from inference_kit.images.layout import ImageLayout
from inference_kit.images.placement import Placement
from inference_kit.options import Options
from inference_kit.runtime.scope import check_deadline
from inference_kit.tensors.dtypes import Array


@dataclass(frozen=True)
class ImageLoader:
    layout: ImageLayout
    dtype: np.dtype[Any]
    options: Options
    subject: str  # the input, as error messages name it
    for_hook: bool

    def estimate_peak_bytes(self, placement: Placement, file: ImageFile | None = None) -> int:
        """Bound the memory of `load_image`.

        Pillow holds 4 bytes a pixel, and a copy while it converts or transposes. It resizes one
        axis at a time, and passes pixels to numpy through two more copies.
        """
        channels, size, resized = self.layout.channels, placement.original, placement.resized
        decoder_bytes = file.estimate_decoder_bytes() if file else 0
        if file and file.is_high_depth:  # color is decoded twice
            stored_pixel_bytes = 12 if file.image.mode.startswith("I") else 28
            decoder_bytes += prod(size) * (stored_pixel_bytes + 4 * channels)
        is_tf = (self.options.interpolation or "").startswith("tf-")
        source_bytes = prod(size) * (8 + 5 * (channels in (2, 4)) + 2 * channels * is_tf)
        resized_pixels = prod(resized) + (max(size) * max(resized) if size != resized else 0)
        resized_bytes = resized_pixels * (10 * channels if is_tf else 4)
        return max(decoder_bytes, source_bytes) + resized_bytes + 2 * channels * prod(resized)

    def load_image(self, file: ImageFile, placement: Placement, row: Array) -> None:
        """Write levels of 0 to 255 to `row`, or the stored values if it has wider integers."""
        check_deadline()
        # A high-depth AVIF is a photograph, which may be rounded; a TIFF may hold measurements.
        is_photograph = self.dtype.kind == "f" and file.image.format == "AVIF"
        if file.bits > 8 and not (file.is_high_depth or is_photograph or self.dtype.itemsize == 1):
            raise BadRequest(
                f"{self.subject} got a {file.image.format} of {file.bits} bits per channel, of "
                "which only 8 can be decoded. Send it as PNG or application/x-npy."
            )
        with closing(file.image):  # frees its full-size pixels
            channel = 0
            for pixels in self._resize_planes(file, placement):
                pixels = self._convert_levels(resizing.paste_on_canvas(pixels, placement), file)
                row[..., channel : channel + pixels.shape[2]] = pixels
                channel += pixels.shape[2]

    def _resize_planes(self, file: ImageFile, placement: Placement) -> Iterator[Array]:
        channels, options = self.layout.channels, self.options
        # Naming a reference's resize requests exactly its pixels.
        is_default = options.interpolation is None and options.resize_to is None
        is_fast = is_default if options.fast_jpeg is None else options.fast_jpeg
        is_fast = is_fast and channels == 3 and options.interpolation in (None, "bilinear")
        if is_fast and (pixels := resizing.resize_jpeg(file, placement)) is not None:
            yield pixels
            return
        try:
            planes = decoding.decode_planes(file, channels)
        except Exception as error:  # Pillow's decoders raise many types
            raise BadRequest(f"{self.subject} got a corrupt image: {error}.") from None
        for plane in planes:
            if file.is_signed:
                self._check_range(*plane.getextrema())
            yield resizing.resize_plane(plane, placement, options.interpolation or "bilinear")

    def _convert_levels(self, pixels: Array, file: ImageFile) -> Array:
        """Bring resized pixels into the range of `dtype`."""
        is_wide_integer = self.dtype.kind != "f" and self.dtype.itemsize > 1
        if file.is_high_depth and not file.is_signed and not is_wide_integer:
            pixels = pixels / np.float32(file.max_value / 255)
        if self.dtype.kind not in "iu" or np.can_cast(pixels.dtype, self.dtype):
            return pixels
        if not file.is_signed:  # bicubic and Lanczos filters overshoot
            pixels = pixels.clip(0, file.max_value if is_wide_integer else 255)
            self._check_range(0, round(pixels.max()))
        return np.asarray(pixels.round().clip(np.iinfo(self.dtype).min, np.iinfo(self.dtype).max))

    def _check_range(self, low: Any, high: Any) -> None:
        limits = np.iinfo(self.dtype if self.dtype.kind in "iu" else np.uint8)
        is_limited = self.dtype.kind in "iu" or self.options.pixels not in (None, "0-255")
        if is_limited and (low < limits.min or high > limits.max):
            raise BadRequest(
                f"{self.subject} takes pixels of {limits.min} to {limits.max}, and got values of "
                f"{low:.0f} to {high:.0f}. Scale them, and send them as PNG or application/x-npy."
            )
