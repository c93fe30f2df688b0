"""Identifies the height, width and channel axes of a model's input or a request's array."""

from dataclasses import dataclass

import numpy as np

from inference_kit.errors import BadRequest
from inference_kit.options import Options
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.signature import TensorSpec

_CHANNEL_COUNTS = (1, 2, 3, 4)


@dataclass(frozen=True)
class ImageLayout:
    height: int  # -1 if variable, as is the width
    width: int
    channels: int
    channel_axis: int | None  # 3, 1 or None, counting a batch axis
    is_batched: bool

    def convert_from_nhwc(self, batch: Array) -> Array:
        if self.channel_axis != 3:
            batch = batch[..., 0] if self.channel_axis is None else np.moveaxis(batch, 3, 1)
        return batch if self.is_batched or len(batch) != 1 else batch[0]

    def convert_to_nhwc(self, array: Array, subject: str) -> Array:
        """Return an array of one or more images as [images, height, width, channels]."""
        shape = array.shape
        if array.ndim in (2, 3) and self._is_grayscale(shape):
            return (array if array.ndim == 3 else array[None])[..., None]
        if array.ndim in (3, 4) and all(shape[-3:]):
            batch = array if array.ndim == 4 else array[None]
            is_nchw = shape[-3:] == (self.channels, self.height, self.width)
            is_nhwc = shape[-1] in _CHANNEL_COUNTS
            if self.channel_axis == 1 and shape[-3] in _CHANNEL_COUNTS and (is_nchw or not is_nhwc):
                return np.moveaxis(batch, 1, 3)
            if is_nhwc:
                return batch
        raise BadRequest(
            f"{subject} got uint8 pixels of shape {list(shape)}; expected [height, width, "
            "channels] or [images, height, width, channels]."
        )

    def _is_grayscale(self, shape: tuple[int, ...]) -> bool:
        """Return whether the last two axes are height and width, unlike in flattened images."""
        if self.channels != 1 or not all(shape[-2:]):
            return False
        other_sizes = (self.height * self.width,) if len(shape) == 2 else _CHANNEL_COUNTS
        return shape[-2:] == (self.height, self.width) or shape[-1] not in other_sizes


def get_image_layout(spec: TensorSpec, options: Options) -> ImageLayout | None:
    """Return None if the input is not shaped like an image."""
    shape = (-1, -1, -1, 3) if spec.shape is None else spec.shape
    is_batched = len(shape) != 2 and not (len(shape) == 3 and shape[2] in _CHANNEL_COUNTS)
    axes = shape[1:] if is_batched else shape
    if len(axes) == 2 and (is_batched or min(axes) > 0):
        (height, width), channels, axis = axes, 1, None
    elif len(axes) == 3 and axes[0] in (1, 3) and axes[2] not in _CHANNEL_COUNTS:
        (channels, height, width), axis = axes, 1
    elif len(axes) == 3 and axes[2] in (-1, *_CHANNEL_COUNTS):
        (height, width, channels), axis = axes, 3
    else:
        return None
    default_height, default_width = options.image_size or (-1, -1)
    height, width = max(height, 0) or default_height, max(width, 0) or default_width
    return ImageLayout(height, width, channels if channels > 0 else 3, axis, is_batched)
