"""TensorProto to array and back, with responses in the typed fields."""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from inference_kit.tools.local.embedded.status import StatusError

Array = NDArray[Any]

_VARINT_FIELDS = {
    **dict.fromkeys(("int8", "int16", "int32", "uint8", "uint16"), "int_val"),
    **{name: f"{name}_val" for name in ("int64", "uint32", "uint64", "bool")},
}
_FIXED_WIDTH_FIELDS = {
    "float32": "float_val",
    "float64": "double_val",
    "complex64": "scomplex_val",
    "complex128": "dcomplex_val",
}


def format_dtype(dtype: str) -> str:
    """Return the name of `dtype` in TF Serving's error messages."""
    return {"float16": "half", "float32": "float", "float64": "double"}.get(dtype, dtype)


def to_array(name: str, tensor: Any) -> Array:
    try:
        shape = [dim.size for dim in tensor.tensor_shape.dim]
        if min(shape, default=0) < 0:
            raise ValueError(shape)
        dtype = tf.as_dtype(tensor.dtype)
        if content := tensor.tensor_content:
            return np.frombuffer(content, dtype.as_numpy_dtype).reshape(shape)
        if field := _VARINT_FIELDS.get(dtype.name):
            values = getattr(tensor, field)
            if len(values) == np.prod(shape):  # a value that does not fit wraps around
                wide = np.array(values, np.uint64 if field == "uint64_val" else np.int64)
                return wide.astype(dtype.as_numpy_dtype).reshape(shape)
        return np.asarray(tf.make_ndarray(tensor))
    except (ValueError, TypeError, OverflowError):
        raise StatusError(f"tensor parsing error: {name}") from None


def fill_tensor(tensor: Any, array: Array) -> None:
    dtype = tf.as_dtype(array.dtype)
    tensor.dtype = dtype.as_datatype_enum
    tensor.tensor_shape.CopyFrom(tf.TensorShape(array.shape).as_proto())
    flat = array.ravel()
    if field := _FIXED_WIDTH_FIELDS.get(dtype.name):
        # A packed field of floats is their bytes, which is also how tensor_content is framed.
        framed = type(tensor)(tensor_content=flat.tobytes()).SerializeToString()
        if framed:
            tag = tensor.DESCRIPTOR.fields_by_name[field].number << 3 | 2
            tensor.MergeFromString(bytes([tag]) + framed[1:])
    elif dtype.name in ("float16", "bfloat16"):
        tensor.half_val.extend(flat.view(np.uint16).tolist())
    else:
        getattr(tensor, _VARINT_FIELDS.get(dtype.name, "string_val")).extend(flat.tolist())
