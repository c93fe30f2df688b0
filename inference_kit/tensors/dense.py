"""Fast paths for small numeric requests that already have the signature's names and shapes.

Each returns the arrays that `arrays.for_model` would, or None to defer to it.
"""

import re
import struct
from functools import lru_cache
from typing import Any

import numpy as np
import orjson

from inference_kit.options import Options
from inference_kit.tensors.arrays import Converted
from inference_kit.tensors.casting import cast_array
from inference_kit.tensors.ndarrays import Arrays
from inference_kit.tensors.payload import Payload, RequestLayout, ResponseLayout
from inference_kit.tensors.shapes import matches_shape
from inference_kit.tensors.signature import Shape, Signature

MAX_JSON_BYTES = 1 << 15
# The first row ends where "instances" does. An object does not start with a string value.
_NUMERIC_ROW = re.compile(
    rb'\{"instances": ?\[(?:\[[-\d][^]]*+\]|[-\d][^],]*+|\{"[^"]*+": ?[-\d[][^}]*+\})\]\}\s*\Z'
)
_MAX_VALUES = 1 << 14
_STRUCT_CODES = {"float32": "f", "float64": "d", "int32": "i", "int64": "q"}


def is_supported(signature: Signature, options: Options) -> bool:
    specs = signature.inputs.values()
    return (
        not (signature.composites or options.columns or options.pixels)
        and options.missing is None
        and options.max_bytes >= 8 * _MAX_VALUES
        and options.max_json_depth >= 4
        and all(s.dtype.name in _STRUCT_CODES and s.shape and not s.composite for s in specs)
    )


def convert_array(payload: Payload, signature: Signature) -> Converted | None:
    """Convert an unnamed array, as decoded from npy or CSV, for a signature with one input."""
    array, form = payload.values, payload.layout
    if (
        type(array) is not np.ndarray
        or len(signature.inputs) != 1
        or form is RequestLayout.INSTANCE
    ):
        return None
    (spec,) = signature.inputs.values()
    is_small = 0 < array.size <= _MAX_VALUES and array.dtype.kind in "fiu"
    if not is_small or form is RequestLayout.EXAMPLES or not matches_shape(array.shape, spec.shape):
        return None
    layout = ResponseLayout("columns" if form is RequestLayout.COLUMNS else "rows", len(array))
    array = cast_array(array, spec.dtype, spec.label, form is not RequestLayout.ARRAYS)
    return Converted({spec.name: array}, layout, form)


def parse_single_row(body: bytes) -> Any:
    """Return ROW from `{"instances": [ROW]}`, if it has no booleans, which `struct` accepts."""
    if not _NUMERIC_ROW.match(body) or b"true" in body or b"false" in body:
        return None
    try:
        document = orjson.loads(body)
        (row,) = document["instances"]
    except ValueError:
        return None
    return row if len(document) == 1 else None


def convert_row(row: Any, signature: Signature) -> Arrays | None:
    """Convert a number, a list of numbers, or an object of those by input name."""
    specs, arrays = signature.inputs, {}
    if type(row) is not dict:
        row = dict.fromkeys(specs, row) if len(specs) == 1 else {}
    if len(row) != len(specs) or not row:
        return None
    try:
        for name, value in row.items():
            spec = specs[name]
            if type(value) is list:
                shape: Shape = (1, len(value))
            else:
                value, shape = [value], (1, 1) if len(specs) > 1 and spec.shape == (-1, 1) else (1,)
            if not (packer := _get_packer(spec.dtype.name, spec.shape, shape)):
                return None
            arrays[name] = np.ndarray(shape, spec.dtype.numpy, packer.pack(*value))
    except (KeyError, struct.error, OverflowError):  # an unknown name, wrong type or overflow
        return None
    return arrays


@lru_cache(maxsize=1024)
def _get_packer(dtype_name: str, declared: Shape, shape: Shape) -> struct.Struct | None:
    if not shape[-1] or not matches_shape(shape, declared):
        return None
    return struct.Struct(f"={shape[-1]}{_STRUCT_CODES[dtype_name]}")
