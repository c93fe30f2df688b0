"""Serializes a PredictRequest and parses a PredictResponse, copying each tensor at most once."""

from collections.abc import Iterable
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from inference_kit.errors import InternalError
from inference_kit.runtime import memory
from inference_kit.tensors import dtypes
from inference_kit.tensors.dtypes import BFLOAT16, Array, DType
from inference_kit.tensors.ndarrays import copy_into, make_object_array
from inference_kit.tensors.protos import varints, wire
from inference_kit.tensors.protos.messages import pb

_REQUEST_INPUTS, _RESPONSE_OUTPUTS = 2, 1
_KEY, _VALUE = 1, 2
_DTYPE, _SHAPE, _CONTENT = 1, 2, 4
_SMALL_REQUEST_BYTES = 4096  # below this, a second copy costs less than avoiding it
_VARINT_FIELDS = (7, 10, 13, 16, 17)
_COMMON_DTYPES = {"float32", "float64", "int32", "int64"}
# By length, the bytes before and after the values of a small response with one float output.
_response_templates: dict[int, tuple[bytes, bytes, str, tuple[int, ...], np.dtype[Any]]] = {}


def serialize_predict_request(prefix: bytes, inputs: Iterable[tuple[str, DType, Array]]) -> bytes:
    """Append `inputs` to the serialized PredictRequest `prefix`, casting each to its dtype."""
    chunks: list[bytes | tuple[Array, np.dtype[Any]]] = [prefix]
    size = len(prefix)
    content: bytes | tuple[Array, np.dtype[Any]]
    for name, dtype, array in inputs:
        if (
            array.dtype is dtype.numpy
            and array.nbytes < _SMALL_REQUEST_BYTES
            and dtype.name in _COMMON_DTYPES
        ):
            length, content = array.nbytes, array.tobytes()
            entry_prefix = _encode_numeric_prefix(name, dtype.code, array.shape, length)
        elif dtype.is_string:
            tensor = _make_tensor_proto(dtype.code, array.shape)
            tensor.string_val.extend(array.ravel().tolist())
            content = tensor.SerializeToString()
            entry_prefix, length = _encode_entry_prefix(name, len(content)), len(content)
        else:
            content = (array, dtype.numpy)
            if dtype is BFLOAT16:
                content = (convert_to_bfloat16(array), np.dtype("u2"))
            length = array.size * content[1].itemsize
            entry_prefix = _encode_numeric_prefix(name, dtype.code, array.shape, length)
        chunks += [entry_prefix, content]
        size += len(entry_prefix) + length

    if size < _SMALL_REQUEST_BYTES:
        return b"".join(
            [x if isinstance(x, bytes) else x[0].astype(x[1], copy=False).tobytes() for x in chunks]
        )

    def fill(view: memoryview) -> None:
        offset = 0
        for chunk in chunks:
            if isinstance(chunk, bytes):
                view[offset : offset + len(chunk)] = chunk
                offset += len(chunk)
            elif chunk[0].size:
                target: Array = np.ndarray(chunk[0].shape, chunk[1], view, offset)
                copy_into(target, chunk[0])
                offset += target.nbytes

    return memory.create_filled_bytes(size, fill)


def parse_predict_response(response: bytes) -> dict[str, Array]:
    """Return the outputs by name. Float arrays are read-only, and usually views of `response`."""
    if template := _response_templates.get(len(response)):
        prefix, suffix, name, shape, dtype = template
        if response.startswith(prefix) and response.endswith(suffix):
            values = response[len(prefix) : len(response) - len(suffix)]  # an aligned copy
            return {name: np.ndarray(shape, dtype, values)}
    outputs = {}
    for number, entry in wire.iterate_fields(memoryview(response)):
        if number == _RESPONSE_OUTPUTS:
            parts = dict(wire.iterate_fields(entry))
            outputs[str(parts.get(_KEY, b""), "utf-8")] = _parse_tensor(parts[_VALUE])
    if len(outputs) == 1 and len(response) < _SMALL_REQUEST_BYTES:
        ((name, array),) = outputs.items()
        start = array.ctypes.data - np.frombuffer(response, np.uint8).ctypes.data
        if array.size and 0 < start < len(response):  # `array` is a view of `response`
            framing = response[:start], response[start + array.nbytes :]
            _response_templates[len(response)] = (*framing, name, array.shape, array.dtype)
    return outputs


def convert_to_bfloat16(array: Array) -> Array:
    """Return the bfloat16 bit patterns, rounded to nearest even as in TensorFlow."""
    floats = np.array(array, np.float32, ndmin=1)
    bits = floats.view(np.uint32)
    rounded = (bits + np.uint32(0x7FFF) + (bits >> 16 & 1)) >> 16
    rounded[np.isnan(floats)] = 0x7FC0
    return rounded.astype(np.uint16).reshape(array.shape)


def _make_tensor_proto(code: int, shape: tuple[int, ...]) -> Any:
    return pb.Tensor(dtype=code, tensor_shape={"dim": [{"size": size} for size in shape]})


def _encode_entry_prefix(name: str, tensor_size: int) -> bytes:
    entry_prefix = wire.encode_field(_KEY, name.encode()) + wire.encode_field_header(
        _VALUE, tensor_size
    )
    return wire.encode_field_header(_REQUEST_INPUTS, len(entry_prefix) + tensor_size) + entry_prefix


@lru_cache(maxsize=1024)
def _encode_numeric_prefix(name: str, code: int, shape: tuple[int, ...], size: int) -> bytes:
    tensor: bytes = _make_tensor_proto(code, shape).SerializeToString()
    tensor += wire.encode_field_header(_CONTENT, size)
    return _encode_entry_prefix(name, len(tensor) + size) + tensor


@lru_cache(maxsize=1024)
def _parse_shape(serialized: bytes) -> tuple[int, ...]:
    return tuple(dim.size for dim in pb.Shape.FromString(serialized).dim)


def _parse_tensor(tensor: memoryview) -> Array:
    values = {}
    for number, value in wire.iterate_fields(tensor):
        if number == dtypes.STRING.field:
            break
        values[number] = value
    dtype = dtypes.get_dtype_by_code(values.get(_DTYPE, 0))
    shape = _parse_shape(bytes(values.get(_SHAPE, b"")))
    if dtype.is_string:
        return make_object_array(pb.Tensor.FromString(bytes(tensor)).string_val[:], shape)
    if not dtype.is_supported:
        raise InternalError(
            f"The model has an output of dtype {dtype.name}, which no response format supports. "
            "Select the other outputs with outputs= in inference.py."
        )
    storage_dtype = np.dtype("u2") if dtype is BFLOAT16 else dtype.numpy
    packed = values.get(_CONTENT) or values.get(dtype.field, memoryview(b""))
    if dtype.field in _VARINT_FIELDS and _CONTENT not in values:
        flat = np.empty(prod(shape), f"u{storage_dtype.itemsize}")
        varints.decode(packed, flat)
        flat = flat.view(storage_dtype)
    else:
        flat = np.frombuffer(packed, storage_dtype)
    if dtype is BFLOAT16:
        flat = (flat.astype(np.uint32) << 16).view(np.float32)
    return flat.reshape(shape)
