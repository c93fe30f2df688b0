"""Computes an image's position in a model's input, and maps predictions back to the image."""

from dataclasses import dataclass
from math import floor
from typing import Any, Literal, get_args

import numpy as np

from inference_kit.errors import UsageError, format_names
from inference_kit.images.layout import ImageLayout
from inference_kit.options import Options
from inference_kit.runtime import budget
from inference_kit.tensors.dtypes import Array

type Size = tuple[int, int]  # width, height
BoxOrder = Literal["xyxy", "yxyx", "xywh", "cxcywh"]
_MAX_NORMALIZED_COORDINATE = 4  # a detector's boxes may exceed its input, but not by this factor


@dataclass(frozen=True)
class Picture:
    """An image's size after EXIF transposition, and its edges in the model input's pixels.

    The edges lie outside the input if the image was cropped, and inside it if it was padded.
    """

    width: int
    height: int
    input_width: int
    input_height: int
    left: float
    top: float
    right: float
    bottom: float

    def boxes(self, boxes: Any, order: BoxOrder = "xyxy", normalized: bool = False) -> Array:
        """Map bounding boxes in the model's input to [left, top, right, bottom] in the image.

        `normalized` coordinates range from 0 to 1. The result is clipped to the image.
        """
        corners = np.array(boxes, np.float64)
        if order not in get_args(BoxOrder) or (corners.size and corners.shape[-1:] != (4,)):
            raise UsageError(
                f"boxes got shape {list(corners.shape)} and order {order!r}; expected a last axis "
                f"of 4 and one of {format_names(get_args(BoxOrder))}."
            )
        corners = corners if corners.size else corners.reshape(0, 4)
        if normalized and (largest := corners.max(initial=0)) > _MAX_NORMALIZED_COORDINATE:
            raise UsageError(f"Boxes that reach {largest:.0f} are in pixels. Set normalized=False.")
        if order == "yxyx":
            corners = corners[..., [1, 0, 3, 2]]
        if order == "cxcywh":
            corners[..., :2] -= corners[..., 2:] / 2
        if order.endswith("wh"):
            corners[..., 2:] += corners[..., :2]
        if normalized:
            corners *= [self.input_width, self.input_height] * 2
        size, span = [self.width, self.height] * 2, [self.right - self.left, self.bottom - self.top]
        return np.asarray((corners - [self.left, self.top] * 2) * size / (span * 2)).clip(0, size)

    def mask(self, mask: Any, fill: Any = 0) -> Array:
        """Map a [height, width, ...] mask of the model's input, at any resolution, to the image.

        Each pixel takes the nearest value, so classes never blend. Cropped pixels get `fill`.
        """
        if (mask := np.asarray(mask)).ndim < 2 or not mask.size:
            raise UsageError(f"mask has shape {list(mask.shape)}; expected [height, width, ...].")
        byte_count = (self.height + len(mask)) * self.width * mask[:1, :1].nbytes
        budget.reserve_memory(byte_count, f"A mask of {self.width}x{self.height} pixels")
        rows = _find_cells(self.height, self.top, self.bottom, mask.shape[0] / self.input_height)
        columns = _find_cells(self.width, self.left, self.right, mask.shape[1] / self.input_width)
        mapped: Array = mask.take(columns, 1, mode="clip").take(rows, 0, mode="clip")
        mapped[(rows < 0) | (rows >= mask.shape[0])] = fill
        mapped[:, (columns < 0) | (columns >= mask.shape[1])] = fill
        return mapped


def _find_cells(pixel_count: int, start: float, stop: float, cells_per_input_pixel: float) -> Array:
    """Return the index of the mask cell under the center of each image row or column."""
    centers = start + (np.arange(pixel_count) + 0.5) * ((stop - start) / pixel_count)
    return np.floor(centers * cells_per_input_pixel).astype(np.intp)


@dataclass(frozen=True)
class Placement:
    """The steps from an image to the input: resize its `box`, and paste that on a canvas."""

    original: Size
    box: tuple[float, float, float, float]  # left, top, right, bottom
    resized: Size
    canvas: Size
    offset: tuple[int, int] = (0, 0)  # of the resized image; negative where it is cropped

    @property
    def picture(self) -> Picture:
        (left, top, right, bottom), (width, height) = self.box, self.original
        x_scale, y_scale = self.resized[0] / (right - left), self.resized[1] / (bottom - top)
        x, y = self.offset[0] - left * x_scale, self.offset[1] - top * y_scale
        return Picture(width, height, *self.canvas, x, y, x + width * x_scale, y + height * y_scale)


def compute_placement(size: Size, layout: ImageLayout, options: Options) -> Placement:
    """Round as each option's reference does, because half a pixel changes a prediction."""
    full_box, resize_to, resized = (0, 0, *size), options.resize_to, size
    if isinstance(resize_to, int):
        resized = size[0] * resize_to // min(size), size[1] * resize_to // min(size)
    elif resize_to is not None:
        resized = resize_to[1], resize_to[0]
    canvas = max(layout.width, 0) or resized[0], max(layout.height, 0) or resized[1]
    if resize_to is not None:
        round_margin = round if options.resize == "crop-torchvision" else floor
        x, y = (-round_margin((resized[axis] - canvas[axis]) / 2) for axis in (0, 1))
        return Placement(size, full_box, resized, canvas, (x, y))
    if options.resize == "stretch":
        return Placement(size, full_box, canvas, canvas)
    is_tf = (options.interpolation or "").startswith("tf-")
    if options.resize == "pad":
        return _pad_to_canvas(size, canvas, is_tf)
    return _crop_to_canvas(size, canvas, is_keras=is_tf or options.interpolation == "nearest")


def _pad_to_canvas(size: Size, canvas: Size, is_tf: bool) -> Placement:
    if is_tf:  # tf.image.resize_with_pad rounds down, in float32
        sides, canvas_sides = np.array(size, np.float32), np.array(canvas, np.float32)
        scaled = sides / (sides / canvas_sides).max()
        width, height = (max(1, int(side)) for side in scaled)
        x, y = (max(0, int(margin / 2)) for margin in canvas_sides - scaled)
    else:
        scale = min(canvas[0] / size[0], canvas[1] / size[1])
        width, height = (max(1, round(side * scale)) for side in size)
        x, y = (canvas[0] - width) // 2, (canvas[1] - height) // 2
    return Placement(size, (0, 0, *size), (width, height), canvas, (x, y))


def _crop_to_canvas(size: Size, canvas: Size, is_keras: bool) -> Placement:
    """Select the largest centered box with the canvas's aspect ratio."""
    width = min(size[0], size[1] * canvas[0] / canvas[1])
    height = min(size[1], size[0] * canvas[1] / canvas[0])
    if is_keras:  # which crops at whole pixels
        width, height = max(1, int(width)), max(1, int(height))
        x, y = (size[0] - width) // 2, (size[1] - height) // 2
        return Placement(size, (x, y, x + width, y + height), canvas, canvas)
    left, top = (size[0] - width) / 2, (size[1] - height) / 2
    return Placement(size, (left, top, size[0] - left, size[1] - top), canvas, canvas)
