"""Length bucketing: splits padded token sequences into calls of similar length.

It is correct only for a graph that is independent of padding and of other rows. See
`Call.token_layout`.
"""

from collections.abc import Iterable

import numpy as np

from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.ndarrays import Arrays, get_row_count
from inference_kit.tfs.call import Call
from inference_kit.tfs.saved_model.records import TokenLayout

MAX_TOKENS_PER_CALL = 2048  # rows times width; bounds latency and the size of attention tensors


def get_max_padding(call: Call) -> int:
    """Return the number of padded positions that cost about as much as one more call."""
    return 256 if call.recorded_layout else 64  # a recorded graph pads only its attention


def compute_lengths(layout: TokenLayout, inputs: Arrays) -> Array | None:
    """Return each row's length up to its last unmasked token.

    Return None unless the token inputs have equal widths and every row starts with a token.
    """
    shapes = {inputs[name].shape[:2] if name in inputs else () for name in layout.inputs}
    if len(shapes) != 1 or len(shapes.pop()) != 2 or not get_row_count(inputs):
        return None
    mask = inputs[layout.inputs[0]] != 0
    if not mask.size or not mask[:, 0].all():
        return None
    lengths: Array = mask.shape[1] - mask[:, ::-1].argmax(axis=1)
    return lengths


def bucket_rows(lengths: Array, max_padding: int, max_rows: int | None) -> list[Array]:
    """Return the row indices of each call, in order of descending length."""
    order = np.argsort(-lengths, kind="stable")
    starts, width, padding = [0], int(lengths[order[0]]), 0
    for index, length in enumerate(lengths[order].tolist()[1:], 1):
        padding += width - length
        count = index - starts[-1]
        is_full = (count + 1) * width > MAX_TOKENS_PER_CALL or count == max_rows
        avoidable_padding = (width - length) * (len(order) - index)
        if is_full or min(padding, avoidable_padding) > max_padding:
            starts.append(index)
            width, padding = length, 0
    return np.split(order, starts[1:])


def resize_token_axis(arrays: Arrays, names: Iterable[str], width: int) -> Arrays:
    """Truncate or zero-pad axis 1 of the named arrays to `width`."""
    resized = dict(arrays)
    for name in names:
        array = arrays[name]
        resized[name] = array[:, :width]
        if array.shape[1] < width:
            shape = (len(array), width, *array.shape[2:])
            resized[name] = np.full(shape, b"" if array.dtype == object else 0, array.dtype)
            resized[name][:, : array.shape[1]] = array
    return resized


def list_token_outputs(layout: TokenLayout, outputs: Arrays, width: int) -> list[str]:
    """Return the names of the per-token outputs of a call whose inputs had `width` positions."""
    return [
        name for name in layout.outputs if name in outputs and outputs[name].shape[1:2] == (width,)
    ]
