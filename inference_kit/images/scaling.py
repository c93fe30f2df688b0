"""Normalizes pixel levels to the range that a model was trained on."""

import numpy as np
from numpy.typing import ArrayLike

from inference_kit.errors import BadRequest
from inference_kit.options import Options
from inference_kit.tensors.dtypes import Array

# In levels of 0 to 255. The last three are keras.applications' modes "tf", "torch" and "caffe".
_MEAN_AND_STD: dict[str, tuple[ArrayLike, ArrayLike]] = {
    "0-255": (0.0, 1.0),
    "0-1": (0.0, 255.0),
    "signed": (127.5, 127.5),
    "imagenet": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "caffe": ((103.939, 116.779, 123.68), 1.0),
}


def normalize_pixels(batch: Array, options: Options, subject: str) -> None:
    """Normalize a contiguous float32 [images, height, width, channels] in place."""
    (mean, std), (width, channels) = _MEAN_AND_STD[options.pixels or "0-255"], batch.shape[2:]
    mean = np.ravel(mean if options.mean is None else np.multiply(options.mean, std))
    std = np.ravel(std if options.std is None else np.multiply(options.std, std))
    if counts := {len(mean), len(std)} - {1, channels}:
        raise BadRequest(
            f"{subject} has {channels} channel(s); pixels, mean or std is for {max(counts)}."
        )
    if options.pixels == "caffe":
        batch[..., 0], batch[..., 2] = batch[..., 2].copy(), batch[..., 0].copy()
    rows = batch.reshape(-1, width * channels)  # numpy broadcasts slowly over a last axis of 3
    for operation, values, identity in ((np.subtract, mean, 0), (np.divide, std, 1)):
        if (values != identity).any():
            operation(rows, np.tile(values.astype("f4"), width * channels // len(values)), out=rows)
