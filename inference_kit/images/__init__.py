"""Converts image files and uint8 arrays to the tensor that a numeric input takes."""

from typing import Any

import numpy as np

from inference_kit.errors import BadRequest, format_names
from inference_kit.images import batch
from inference_kit.images.files import import_pillow, open_files
from inference_kit.images.layout import get_image_layout
from inference_kit.images.loading import ImageLoader
from inference_kit.images.placement import Picture
from inference_kit.options import CHOICES, Options
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.signature import TensorSpec

__all__ = ["Picture", "convert_to_pixels", "import_pillow", "is_image_array"]


def is_image_array(array: Array, spec: TensorSpec, options: Options) -> bool:
    """Return whether a request's array holds images, to be resized and scaled like a PNG."""
    takes_pixels = spec.dtype.numpy.kind == "f" or spec.dtype.name == "uint8"
    if array.dtype != np.uint8 or options.pixels is None or not takes_pixels:
        return False
    if spec.shape is None:
        return array.ndim in (3, 4) and array.shape[-1] <= 4
    layout = get_image_layout(spec, options)
    return layout is not None and 1 not in (layout.height, layout.width)  # [1, 30] is a table


def convert_to_pixels(
    value: list[Any] | Array, spec: TensorSpec, options: Options, for_hook: bool
) -> tuple[Array, list[Picture]]:
    """Return the tensor for files (bytes or base64) or a uint8 array, and each image's geometry.

    Only a hook gets floats without `options.pixels` (from 0 to 255), or `separate_pictures`.
    """
    subject, is_float = f"Input {spec}", spec.dtype.numpy.kind == "f"
    files = [] if isinstance(value, np.ndarray) else open_files(value, subject, options)
    if (layout := get_image_layout(spec, options)) is None:
        raise BadRequest(
            f"{subject} is not shaped like an image. Send its values as application/x-npy, or set "
            "request_inputs and preprocess in inference.py."
        )
    if is_float and options.pixels is None and not for_hook:
        raise BadRequest(
            f"{subject} has an unknown pixel scale. Package with --pixels (or set pixels in "
            f"inference.py) as one of {format_names(CHOICES['pixels'])}, or add a preprocess."
        )
    if not is_float and (options.mean is not None or options.std is not None):
        raise BadRequest(f"{subject} takes integers. Remove mean and std from inference.py.")
    dtype = np.dtype(np.float32) if is_float else spec.dtype.numpy
    images = layout.convert_to_nhwc(value, subject) if isinstance(value, np.ndarray) else files
    load = batch.load_separately if for_hook and options.separate_pictures else batch.load_batch
    return load(images, ImageLoader(layout, dtype, options, subject, for_hook))
