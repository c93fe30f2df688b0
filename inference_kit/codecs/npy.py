"""application/x-npy: one array. Pickles are never loaded."""

import io
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from inference_kit.codecs import media
from inference_kit.errors import BadRequest, NotAcceptable, format_names
from inference_kit.options import Options
from inference_kit.runtime import budget
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.ndarrays import count_json_values, make_object_array
from inference_kit.tensors.payload import Payload, ResponseLayout, Source, make_source

_DEFAULT_OPTIONS = Options()
_MAX_HEADER_BYTES = 10_000  # numpy's limit


def decode_npy(body: bytes, content_type: media.MediaType, options: Options) -> Source:
    array = read_array(body, options)
    fields = {name: _validate_array(array[name]) for name in array.dtype.names or ()}
    return make_source(Payload(fields or array))


def encode_npy(outputs: Mapping[str, Array], layout: ResponseLayout) -> bytes:
    validate_output_names(list(outputs))
    return write_array(*outputs.values())


def validate_output_names(names: list[str]) -> None:
    if len(names) != 1:
        raise NotAcceptable(
            f"{media.NPY} holds one array, but the outputs are {format_names(names)}. Accept "
            f"{media.NPZ} or {media.JSON}, or select one with the custom attribute tfs-outputs."
        )


def read_array(body: bytes, options: Options = _DEFAULT_OPTIONS) -> Array:
    """Return a read-only view of `body`."""
    length_bytes = 2 if body[6:7] == b"\x01" else 4
    offset = 8 + length_bytes + int.from_bytes(body[8 : 8 + length_bytes], "little")
    shape, is_fortran, dtype = _parse_header(body[: min(offset, _MAX_HEADER_BYTES)])
    if dtype.hasobject:
        raise BadRequest(
            "The npy contains pickled objects, which are never loaded. The SDK's NumpySerializer "
            f"pickles a dict: send named arrays as {media.NPZ} (numpy.savez), and text as str."
        )
    options.check_bytes(
        count_json_values(shape) * max(dtype.itemsize, 1), f"An npy of shape {list(shape)}"
    )
    if len(body) - offset != (byte_count := prod(shape) * dtype.itemsize):
        raise BadRequest(
            f"The npy has {max(len(body) - offset, 0):,} bytes of data; expected {byte_count:,} "
            f"for {dtype} {list(shape)}. Send one complete file, as numpy.save writes it."
        )
    if dtype.kind == "S" and not shape:  # bytes sent by the SDK, whose trailing zeros are data
        return make_object_array([body[offset:]], ())
    try:
        array: Array = np.ndarray(shape, dtype, body, offset, order="F" if is_fortran else "C")
    except (ValueError, TypeError) as error:
        raise BadRequest(f"The npy's shape {list(shape)} is invalid: {error}.") from None
    return array if dtype.names else _validate_array(array)


def write_array(array: Array) -> bytes:
    return budget.join_chunks(serialize_array(array), "The response")


def serialize_array(array: Array) -> tuple[bytes, memoryview]:
    """Return the npy file's header and data."""
    if array.dtype == object:
        array = _convert_to_fixed_width(array)
    elif not array.flags.c_contiguous:
        budget.reserve_memory(array.nbytes, "The response")
    return _format_header(array.dtype, array.shape), array.ravel().view("u1").data


@lru_cache(maxsize=256)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    with suppress(Exception):  # numpy evaluates the header as Python, which fails in many ways
        if header[6] == 3:  # version 2 in UTF-8, for which numpy has no public reader
            text = header[12:].decode().encode("ascii", "backslashreplace")
            header = header[:6] + b"\2\0" + len(text).to_bytes(4, "little") + text
        is_v1 = npy_format.read_magic(stream := io.BytesIO(header)) == (1, 0)
        parse = npy_format.read_array_header_1_0 if is_v1 else npy_format.read_array_header_2_0
        shape, is_fortran, dtype = parse(stream, max_header_size=len(header))
        if min(shape, default=0) >= 0:
            return shape, is_fortran, dtype
    raise BadRequest("The body has no valid npy header. Send numpy.save's output, not raw bytes.")


@lru_cache(maxsize=256)
def _format_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    fields = {"descr": npy_format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy_format.write_array_header_1_0(stream := io.BytesIO(), fields)
    return stream.getvalue()


def _validate_array(array: Array) -> Array:
    """Return the array in native byte order, with booleans normalized to 0 and 1."""
    if array.dtype.kind not in "biufcSU":
        raise BadRequest(f"The npy has dtype {array.dtype}; expected numbers, booleans or text.")
    if not array.dtype.isnative:
        budget.reserve_memory(array.nbytes, "The npy")
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype.kind == "b":
        budget.reserve_memory(array.nbytes, "The npy")
        return np.asarray(array.view("u1") != 0)
    if array.dtype.kind == "U" and array.nbytes and array.ravel().view("u4").max() > 0x10FFFF:
        raise BadRequest("The npy's text is not valid Unicode. Send it as numpy.save writes it.")
    return array


def _convert_to_fixed_width(array: Array) -> Array:
    """Convert objects to a U, S or numeric dtype, if that is lossless."""
    items, converted = array.ravel().tolist(), None
    if (types := set(map(type, items))) <= {str, bytes}:
        try:
            items = [item if type(item) is str else item.decode() for item in items]
        except UnicodeDecodeError:
            items = [item if type(item) is bytes else item.encode() for item in items]
        max_length = max(map(len, items), default=1)
        if 4 * max_length * len(items) <= _DEFAULT_OPTIONS.max_bytes:
            budget.reserve_memory(
                (4 * max_length + 128) * len(items), "The response's fixed-width text"
            )
            converted = np.array(items, None if items else "U1")
    elif types <= {int, float}:
        converted = np.array(items)
    if converted is not None and converted.dtype != object and converted.tolist() == items:
        return converted.reshape(array.shape)
    raise NotAcceptable(
        "npy and npz cannot hold objects, or strings that end in a zero byte or differ greatly in "
        f"length. Use {media.JSON}."
    )
