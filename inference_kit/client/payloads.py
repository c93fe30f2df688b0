"""Encodes request data and decodes response bodies, without the container's native libraries."""

import base64
import io
import json
import os
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from urllib3 import encode_multipart_formdata

from inference_kit.client import frames
from inference_kit.codecs import media, npy
from inference_kit.errors import BadRequest, UsageError, format_value

# JSON is for values that npz cannot hold, and for endpoints without the kit.
ACCEPT = f"{media.NPZ}, {media.JSON};q=0.5"


class _Files(list[bytes]):
    """The contents of the files for one input."""


def encode_request(data: Any, has_content_type_header: bool = True) -> tuple[bytes, str]:
    """Return the request body and its content type.

    If `has_content_type_header` is false, use only formats that the endpoint can detect.
    """
    if (columns := frames.extract_columns(data)) is not None:
        if has_content_type_header and frames.has_scalar_cells(columns):
            return frames.write_csv(columns), frames.CSV_CONTENT_TYPE
        if not all(name.isdigit() for name, _ in columns):  # pandas' default names are indices
            return dump_json({"instances": frames.convert_to_records(columns)}), media.JSON
    if isinstance(data, Mapping):
        if _is_rest_request(data):
            return dump_json(data), media.JSON
        values = {name: _convert_value(value) for name, value in data.items()}
        if list(values) == ["inputs"]:  # REST's key for an unnamed value, and Keras's input name
            return _encode_unnamed_input(values["inputs"], has_content_type_header)
        return _encode_named_inputs(values, has_content_type_header)
    if _is_record_list(data):
        return dump_json({"instances": data}), media.JSON
    if _is_file(data) or isinstance(data, bytes | bytearray):
        body = _read_file(data)
        content_type = detect_content_type(
            Path(data if isinstance(data, os.PathLike) else ""), body
        )
        if not has_content_type_header and content_type in (media.CSV, media.TSV):
            raise UsageError(f"{data} needs a Content-Type header. Send it with Client.predict.")
        return body, content_type
    return _encode_unnamed_input(_convert_value(data), has_content_type_header)


def decode_response(body: bytes, content_type: str) -> Any:
    """Return an array, a dict of arrays, or the parsed JSON if it does not hold tensors."""
    # A user's output_handler may copy the Accept header to Content-Type, so detect the format.
    detected_type = media.detect_by_magic_bytes(body)
    if detected_type == media.NPY:
        return _read_npy(body)
    if detected_type == media.NPZ:
        with zipfile.ZipFile(io.BytesIO(body)) as archive:
            arrays = {
                name.removesuffix(".npy"): _read_npy(archive.read(name))
                for name in archive.namelist()
            }
        return next(iter(arrays.values())) if len(arrays) == 1 else arrays
    try:
        document = json.loads(body, object_hook=_decode_b64_object)
    except ValueError:
        raise UsageError(
            f"The response ({format_value(content_type)}) is not npz, npy or JSON. "
            "Client.invoke returns the body unchanged."
        ) from None
    return _extract_outputs(document)


def detect_content_type(path: Path, body: bytes) -> str:
    return media.detect_by_magic_bytes(body) or media.detect_by_file_name(path)


def dump_json(document: Any) -> bytes:
    """Serialize `document`. Arrays become lists; bytes become text, or b64 if not UTF-8."""
    try:
        return json.dumps(
            document, default=_convert_for_json, ensure_ascii=False, separators=(",", ":")
        ).encode()
    except (TypeError, ValueError) as error:
        raise BadRequest(
            f"The data cannot be sent: {error}. Pass arrays, lists, text, bytes or images, with "
            "one type for each input."
        ) from None


def _convert_for_json(value: Any) -> Any:
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            return value.decode()
        return {"b64": base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "__array__") and (array := np.asarray(value)).dtype.kind not in "mM":
        if array.dtype == np.float32:  # write 0.1, not 0.10000000149011612
            array = array.astype(str).astype(float)
        return array.tolist()
    raise TypeError(f"JSON cannot represent {format_value(value)}")


def _decode_b64_object(value: dict[str, Any]) -> Any:
    is_b64 = len(value) == 1 and isinstance(value.get("b64"), str)
    return base64.b64decode(value["b64"]) if is_b64 else value


def _extract_outputs(document: Any) -> Any:
    keys = {"predictions", "outputs", "results"} & set(document) if type(document) is dict else ()
    if len(keys) != 1:
        return document
    outputs = columns = document[next(iter(keys))]
    if _is_record_list(outputs):
        if not all(type(row) is dict and row.keys() == outputs[0].keys() for row in outputs):
            return outputs
        columns = {name: [row[name] for row in outputs] for name in outputs[0]}
    try:
        if isinstance(columns, dict):
            return {name: _convert_to_array(column) for name, column in columns.items()}
        return _convert_to_array(columns)
    except ValueError:
        return outputs


def _convert_to_array(value: Any) -> Any:
    """Convert without changing a value. Raise ValueError for ragged lists and mixed types.

    tensors.nested is not used, because it decodes b64 objects with pybase64.
    """
    if hasattr(value, "__array__") and (array := np.asarray(value)).dtype != object:
        return array
    rows = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(rows, list) and {type(row) for row in rows} == {np.ndarray}:
        dtypes = {row.dtype for row in rows}
        if len(dtypes) == 1 and np.dtype(object) not in dtypes:
            return np.stack(rows)
    items = np.array(rows, object)
    types = set(map(type, items.ravel()))
    dtype_kinds = {np.dtype(item_type).kind for item_type in types}
    if dtype_kinds and dtype_kinds <= set("SU"):
        return items
    if dtype_kinds == {"b"}:
        return items.astype(bool)
    if not dtype_kinds <= set("iufc"):
        raise ValueError("ragged lists or mixed types")
    try:
        if dtype_kinds and dtype_kinds <= set("iu"):
            is_uint64 = items.max() >= 2**63 and items.min() >= 0
            return items.astype(np.uint64 if is_uint64 else np.int64)
        return items.astype(complex if "c" in dtype_kinds else float)
    except OverflowError as error:
        raise ValueError(error) from None


def _is_rest_request(data: Mapping[str, Any]) -> bool:
    """Return whether `data` is a TF Serving REST request, as opposed to a dict of inputs."""
    return (
        "instances" in data
        or data.keys() == {"inputs", "signature_name"}
        or isinstance(data.get("inputs"), Mapping)
        or _is_record_list(data.get("examples"))
    )


def _is_record_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], Mapping)


def _encode_unnamed_input(value: Any, has_content_type_header: bool) -> tuple[bytes, str]:
    if _is_npy_array(value):
        return npy.write_array(value), media.NPY
    if isinstance(value, _Files) and has_content_type_header:
        return _encode_multipart(("file", media.BINARY, content) for content in value)
    return dump_json({"inputs": value}), media.JSON


def _encode_named_inputs(
    values: dict[str, Any], has_content_type_header: bool
) -> tuple[bytes, str]:
    if all(map(_is_npy_array, values.values())):
        stream = io.BytesIO()
        with zipfile.ZipFile(stream, "w") as archive:
            for name, array in values.items():
                archive.writestr(zipfile.ZipInfo(f"{name}.npy"), npy.write_array(array))
        return stream.getvalue(), media.NPZ
    has_binary = any(isinstance(value, _Files) or _is_npy_array(value) for value in values.values())
    if not (has_content_type_header and has_binary):
        return dump_json({"inputs": values}), media.JSON
    parts = []
    for name, value in values.items():
        if isinstance(value, _Files):
            parts += [(name, media.BINARY, content) for content in value]
        elif _is_npy_array(value):
            parts.append((name, media.NPY, npy.write_array(value)))
        else:
            parts.append((name, media.JSON, dump_json(value)))
    return _encode_multipart(parts)


def _encode_multipart(parts: Iterable[tuple[str, str, bytes]]) -> tuple[bytes, str]:
    fields = [(name, ("part", content, content_type)) for name, content_type, content in parts]
    return encode_multipart_formdata(fields)


def _convert_value(value: Any) -> Any:
    """Return files or an array. Return any other value unchanged: the endpoint validates it."""
    items = value if isinstance(value, list | tuple) else [value]
    if items and all(map(_is_file, items)):
        return _Files(map(_read_file, items))
    try:
        return _convert_to_array(value)
    except ValueError:
        return value


def _is_file(value: Any) -> bool:
    if isinstance(value, bytes):
        return media.detect_by_magic_bytes(value) == media.IMAGE
    return isinstance(value, os.PathLike) or hasattr(value, "getexif")  # a Pillow image


def _read_file(file: Any) -> bytes:
    if isinstance(file, bytes | bytearray):
        return bytes(file)
    if isinstance(file, os.PathLike):
        return Path(file).read_bytes()
    # Send a Pillow image as PNG, so that the endpoint resizes and normalizes it like an upload.
    stream = io.BytesIO()
    image = file.convert("RGB") if file.mode in ("CMYK", "YCbCr", "HSV") else file
    image.save(stream, "PNG", compress_level=1, exif=file.getexif())
    return stream.getvalue()


def _is_npy_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype != object


def _read_npy(body: bytes) -> Any:
    """Return a writable array. Strings get the object dtype, as they do from JSON."""
    array = npy.read_array(body)
    return array.astype(object) if array.dtype.kind in "SU" else array.copy()
