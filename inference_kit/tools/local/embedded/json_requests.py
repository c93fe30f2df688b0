"""Parses REST request bodies with TF Serving's validation rules."""

import base64
import json
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import tensorflow as tf
from grpc import StatusCode
from tensorflow_serving.apis.input_pb2 import Input

from inference_kit.tools.local.embedded.status import StatusError
from inference_kit.tools.local.embedded.tensors import Array, format_dtype

# The small integers are read as int32, and then wrap around.
_READ_AS = {
    **dict.fromkeys(("int8", "int16", "int32", "uint8"), "int32"),
    **dict.fromkeys(("float32", "float64"), "float64"),
    **{name: name for name in ("int64", "uint32", "uint64", "bool")},
}
_ACCEPTED: dict[str, set[type]] = {"bool": {bool}, "float64": {int, float}}
_JSON_TYPES = {int: "Number", float: "Number", str: "String", dict: "Object", list: "Array"}


def parse_request(body: bytes) -> dict[str, Any]:
    text = body.decode("utf-8-sig", "surrogateescape").lstrip(" \t\r\n")
    if not text:
        raise StatusError("JSON Parse error: The document is empty")
    try:
        request, _ = json.JSONDecoder().raw_decode(text)  # what follows the document is ignored
    except (ValueError, RecursionError) as error:
        offset = getattr(error, "pos", 0)
        raise StatusError(f"JSON Parse error: Invalid value. at offset: {offset}") from None
    if not isinstance(request, dict):
        raise _make_value_error(request, "Is not object")
    if not isinstance(request.get("signature_name", ""), str):
        raise _make_value_error(
            request, "not formatted correctly. 'signature_name' key must be a string value."
        )
    return request


def parse_tensors(request: dict[str, Any], infos: Mapping[str, Any]) -> dict[str, Array]:
    if not infos:
        name = request.get("signature_name") or "DEFAULT"
        raise StatusError(f"Failed to get input map for signature: {name}")
    dtypes = {name: tf.as_dtype(info.dtype).name for name, info in infos.items()}
    if "instances" in request and "inputs" in request:
        raise _make_value_error(
            request,
            "Not formatted correctly expecting only one of 'inputs' or 'instances' keys to exist ",
        )
    if "instances" in request:
        if not isinstance(request["instances"], list):
            raise _make_value_error(request, "Expecting 'instances' to be an list/array")
        if not request["instances"]:
            raise _make_value_error(request, "No values in 'instances' array")
        return _parse_rows(request["instances"], dtypes)
    if "inputs" in request:
        return _parse_columns(request["inputs"], dtypes)
    raise StatusError("Missing 'inputs' or 'instances' key")


def _parse_columns(inputs: Any, dtypes: Mapping[str, str]) -> dict[str, Array]:
    if not _is_named(inputs):
        if len(dtypes) > 1:
            raise StatusError(
                "inputs is a plain value/list, but expecting an object as multiple "
                "input tensors required as per tensorinfo_map"
            )
        inputs = dict.fromkeys(dtypes, inputs)
    for name in dtypes:
        if name not in inputs:
            raise StatusError(f"Missing named input: {name} in 'inputs' object.")
    return {name: _parse_tensor(inputs[name], dtype) for name, dtype in dtypes.items()}


def _parse_rows(rows: list[Any], dtypes: Mapping[str, str]) -> dict[str, Array]:
    if not isinstance(rows[0], dict) and len(dtypes) > 1:
        raise StatusError(
            "instances is a plain list, but expecting list of objects as multiple "
            "input tensors required as per tensorinfo_map"
        )
    named = _is_named(rows[0])
    columns: dict[str, list[Array]] = {name: [] for name in dtypes}
    for index, row in enumerate(rows):
        if _is_named(row) != named:
            mismatch = "object but got list" if named else "value/list but got object"
            raise StatusError(f"Expecting {mismatch} at item {index} of input list")
        for name, value in row.items() if named else [(next(iter(dtypes)), row)]:
            try:
                if name not in dtypes:
                    raise StatusError(f"JSON object: does not have named input: {name}")
                _append_row(columns[name], _parse_tensor(value, dtypes[name]))
            except StatusError as error:
                key = f" key: {name}" if named else ""
                raise StatusError(
                    f"Failed to process element: {index}{key} of 'instances' list. "
                    f"Error: {error.code.name}: {error}"
                ) from None
        if named and len(row) != len(dtypes):
            raise StatusError(
                f"Failed to process element: {index} of 'instances' list. JSON object: "
                f"{_format_json(row)} keys must be equal to: {','.join(sorted(dtypes))}"
            )
    return {name: np.stack(column) for name, column in columns.items() if column}


def _append_row(column: list[Array], row: Array) -> None:
    if column and row.size != column[0].size:
        raise StatusError(f"Expecting tensor size: {column[0].size} but got: {row.size}")
    if column and row.shape != column[0].shape:
        expected, actual = (str(list(array.shape)).replace(" ", "") for array in (column[0], row))
        raise StatusError(f"Expecting shape {expected} but got: {actual}")
    column.append(row)


def _parse_tensor(value: Any, dtype: str) -> Array:
    shape: list[int] = []
    level = [value]
    while level and isinstance(level[0], list):
        size = len(level[0])
        for item in level:
            if not isinstance(item, list):
                raise _make_value_error(
                    item, f"found at incorrect level: {len(shape) + 1} in the JSON DOM."
                )
            if len(item) != size:
                raise StatusError(
                    f"Encountered list at unexpected size: {len(item)} "
                    f"at level: {len(shape)} expected size: {size}"
                )
        shape.append(size)
        level = list(chain.from_iterable(level))
    value_types = set(map(type, level))
    if list in value_types:
        raise StatusError(
            f"Encountered list at unexpected level: {len(shape)} expected < {len(shape)}"
        )
    if dtype == "string":
        return np.array([_parse_string(item) for item in level], object).reshape(shape)
    return _parse_numbers(level, value_types, dtype).reshape(shape)


def _parse_numbers(values: list[Any], value_types: set[type], dtype: str) -> Array:
    if dtype not in _READ_AS:
        raise StatusError(
            f"Conversion of JSON Value: {_format_json(values[0] if values else [])} "
            f"to type: {format_dtype(dtype)}",
            StatusCode.UNIMPLEMENTED,
        )
    read_as = _READ_AS[dtype]
    allowed = _ACCEPTED.get(read_as, {int})
    if not value_types <= allowed:
        raise _make_type_error(next(item for item in values if type(item) not in allowed), dtype)
    if allowed == {int} and values:
        for extreme in (min(values), max(values)):
            if not np.iinfo(read_as).min <= extreme <= np.iinfo(read_as).max:
                raise _make_type_error(extreme, dtype)
    with np.errstate(over="ignore"):
        return np.array(values, read_as).astype(dtype)


def _parse_string(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode(errors="surrogateescape")
    if not isinstance(value, dict):
        raise _make_type_error(value, "string")
    if _is_named(value):
        raise _make_value_error(value, "not formatted correctly for base64 data")
    text = "".join(value["b64"].split())
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise StatusError("Unable to base64 decode") from None


def parse_examples(request: dict[str, Any]) -> Any:
    """Return the Input message of a classify or regress request."""
    if "examples" not in request:
        raise _make_value_error(
            request, "When method is classify, key 'examples' is expected and was not found"
        )
    if not isinstance(request["examples"], list):
        raise _make_value_error(request, "Expecting 'examples' value to be an list/array")
    if not request["examples"]:
        raise _make_value_error(request, "'examples' value is an empty array")
    return Input(
        example_list_with_context={
            "context": _parse_example(request.get("context", {})),
            "examples": [_parse_example(features) for features in request["examples"]],
        }
    )


def _parse_example(features: Any) -> Any:
    if not isinstance(features, dict):
        raise StatusError(f"Example must be JSON object but got JSON {_get_json_type(features)}")
    example = tf.train.Example()
    for name, values in features.items():
        feature = example.features.feature[name]
        for value in values if isinstance(values, list) else [values]:
            if value is None or isinstance(value, list) or _is_named(value):
                raise StatusError(
                    f"Feature: {name} has element with unexpected JSON type: "
                    f"{_get_json_type(value)}"
                )
            kind = {float: "float", int: "int64", bool: "int64"}.get(type(value), "bytes")
            previous_kind = (feature.WhichOneof("kind") or kind).removesuffix("_list")
            if kind != previous_kind:
                raise StatusError(
                    f"Unexpected element type in feature: {name} expecting type: {previous_kind}"
                )
            if kind == "int64" and not -(2**63) <= value < 2**63:
                raise StatusError(
                    f"Feature: {name} has uint64_t element. Only int64_t is supported."
                )
            convert: Any = {"float": float, "int64": int, "bytes": _parse_string}[kind]
            getattr(feature, f"{kind}_list").value.append(convert(value))
    return example


def _is_named(value: Any) -> bool:
    """Return whether `value` is an object other than {"b64": "..."}."""
    return isinstance(value, dict) and not (len(value) == 1 and isinstance(value.get("b64"), str))


def _get_json_type(value: Any) -> str:
    return _JSON_TYPES.get(type(value)) or ("Null" if value is None else str(value))


def _format_json(value: Any) -> str:
    return json.dumps(value)[:256]


def _make_value_error(value: Any, description: str) -> StatusError:
    return StatusError(f"JSON Value: {_format_json(value)} {description}")


def _make_type_error(value: Any, dtype: str) -> StatusError:
    expected = format_dtype(dtype)
    return _make_value_error(
        value, f"Type: {_get_json_type(value)} is not of expected type: {expected}"
    )
