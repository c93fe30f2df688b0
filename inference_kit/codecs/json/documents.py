"""application/json, in TF Serving's layouts and the bare ones of AWS's default handler."""

import re
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import orjson

from inference_kit.codecs.json import numeric_rows, reading, writing
from inference_kit.errors import BadRequest, NotAcceptable, format_names, format_value
from inference_kit.options import Options
from inference_kit.runtime import budget
from inference_kit.tensors import nested
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.fields import PARAMETER_KEYS
from inference_kit.tensors.ndarrays import get_row_count
from inference_kit.tensors.payload import (
    Payload,
    RequestLayout,
    ResponseLayout,
    Source,
    make_source,
)
from inference_kit.tensors.signature import Signature

_DEFAULT_OPTIONS = Options()
_LIST_OF_OBJECTS = re.compile(rb'(\{"instances": ?)?\[(?=\{"[^"]*": ?[-\d\[])')
# Tracing keys cannot affect a prediction, and callers of AWS's default handler send them.
_TRACING_KEY = re.compile(r"((request|trace|correlation|session)[-_]?)?id|timestamp|metadata", re.I)
_LAYOUTS = {
    "instances": RequestLayout.ROWS,
    "inputs": RequestLayout.COLUMNS,
    "examples": RequestLayout.EXAMPLES,
}


def decode_numeric_objects(body: bytes, options: Options) -> Source | None:
    """Fast path: return the request if it is only a list of objects of numbers."""
    if (start := _LIST_OF_OBJECTS.match(body)) is None:
        return None
    suffix, depth = (b"]}", 2) if start[1] else (b"]", 1)
    text = body[start.end() :].rstrip(b" \r\n")
    separator = b", " if text.startswith(b", ", text.find(b"}") + 1) else b","
    columns = text.endswith(suffix) and numeric_rows.parse_objects(
        text[: -len(suffix)], separator, options.max_json_depth - depth
    )
    return make_source(Payload(columns, RequestLayout.RECORDS)) if columns else None


def is_request(document: Any) -> bool:
    """Return whether this is a complete request. A record may have a field named "inputs"."""
    keys = document.keys() if type(document) is dict else set[str]()
    return keys == {"inputs"} or not keys.isdisjoint({"instances", "examples", "signature_name"})


def decode_document(document: Any) -> Source:
    if type(document) is not dict:
        if type(document) is list and not document:
            raise BadRequest("The JSON list is empty. Send at least one row.")
        first = document[0] if isinstance(document, list | np.ndarray) else None
        has_rows = isinstance(first, list | np.ndarray | dict)
        return make_source(
            Payload(document, RequestLayout.ROWS if has_rows else RequestLayout.INSTANCE)
        )
    if not isinstance(signature_name := document.pop("signature_name", None), str | None):
        raise BadRequest(f'"signature_name" must be a string, got {format_value(signature_name)}.')
    if (key := next(filter(document.__contains__, _LAYOUTS), None)) is None:
        return Source(lambda signature: _decode_bare_object(document, signature), signature_name)
    values, layout = document.pop(key), _LAYOUTS[key]
    if layout is not RequestLayout.COLUMNS and not (
        isinstance(values, list | np.ndarray) and len(values)
    ):
        raise BadRequest(f'"{key}" must be a list that is not empty, got {format_value(values)}.')
    if not document:
        return make_source(Payload(values, layout), signature_name)
    context = document.pop("context", None) if layout is RequestLayout.EXAMPLES else None
    if not isinstance(context, dict | None):
        raise BadRequest(f'"context" must be an object of features, got {format_value(context)}.')
    members = {name: value for name, value in document.items() if not _TRACING_KEY.fullmatch(name)}
    if unknown := members.keys() - PARAMETER_KEYS:
        raise BadRequest(
            f'The JSON has {format_names(unknown)} beside "{key}", '
            "which the endpoint would ignore. "
            'Remove it, or put an option in "parameters".'
        )
    parameters = _merge_parameters(members)
    return make_source(Payload(values, layout, context, parameters=parameters), signature_name)


def _decode_bare_object(document: dict[str, Any], signature: Signature) -> Payload:
    keys = (PARAMETER_KEYS & document.keys()) - signature.column_specs.keys()
    values = {key: value for key, value in document.items() if key not in keys}
    return Payload(
        values, RequestLayout.INSTANCE, parameters=_merge_parameters({k: document[k] for k in keys})
    )


def _merge_parameters(members: dict[str, Any]) -> dict[str, Any] | None:
    if not isinstance(parameters := members.pop("parameters", None), dict | None):
        raise BadRequest(f'"parameters" must be an object, got {format_value(parameters)}.')
    merged = (parameters or {}) | members  # the fast parser returns a numeric list as an array
    return {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in merged.items()} or None


def encode_json(outputs: Mapping[str, Array], layout: ResponseLayout) -> bytes:
    prefix, suffix = b'{"predictions":', b"}"
    if layout.json_layout in ("classify", "regress"):
        prefix, chunks = b'{"results":', writing.iterate_chunks(make_results(outputs, layout), "")
    elif layout.json_layout == "columns" or get_row_count(outputs) is None:
        prefix, chunks = b'{"outputs":', _iterate_columns(outputs, is_bare=len(outputs) == 1)
    elif len(outputs) == 1:
        ((name, array),) = outputs.items()
        if 0 < array.size <= 1024 and array.dtype.kind != "O":  # too small to account for
            return b'{"predictions":%b}' % writing.encode_array(array, name)
        chunks = writing.iterate_chunks(array, name)
    else:
        prefix, chunks, suffix = prefix + b"[", writing.iterate_rows(outputs, b","), b"]}"
    return budget.join_chunks(chain([prefix], chunks, [suffix]), "The response")


def make_results(outputs: Mapping[str, Array], layout: ResponseLayout) -> Array:
    """Return each example's value (regress), or its [label, score] pairs (classify)."""
    if layout.json_layout == "regress" and "outputs" in outputs:
        return outputs["outputs"].reshape(-1)
    labels, scores = outputs.get("classes"), outputs.get("scores")
    if (present := scores if labels is None else labels) is None or layout.json_layout == "regress":
        raise NotAcceptable(
            f"tfs-method={layout.json_layout} cannot return {format_names(outputs)}. Omit it."
        )
    budget.reserve_memory(120 * present.size, "The response")
    pairs = np.empty((*present.shape, 2), object)
    pairs[..., 0] = "" if labels is None else labels
    # Converted through text, so that a float32 keeps its shortest representation.
    pairs[..., 1] = 0.0 if scores is None else reading.load_objects(writing.encode_array(scores))
    return pairs


def encode_json_request(inputs: Mapping[str, Array] | Array, signature: str | None = None) -> bytes:
    arrays = inputs if isinstance(inputs, Mapping) else {"": inputs}
    name = b'"signature_name":%b,' % orjson.dumps(signature) if signature else b""
    chunks = _iterate_columns(arrays, is_bare=arrays is not inputs, is_request=True)
    return budget.join_chunks(
        chain([b'{%b"inputs":' % name], chunks, [b"}"]), "The JSON for TF Serving"
    )


def parse_json_response(body: bytes) -> Any:
    """Return an array, a dict of arrays or, if the values are not tensors, the parsed JSON."""
    document = reading.parse_json(body, _DEFAULT_OPTIONS)
    keys = {"predictions", "outputs", "results"} & set(document) if type(document) is dict else ()
    if len(keys) != 1:
        return document
    columns = value = document[next(iter(keys))]
    if isinstance(value, list) and value and all(map(_is_object, value)):
        if any(row.keys() != value[0].keys() for row in value):
            return value
        columns = {name: [row[name] for row in value] for name in value[0]}
    arguments = "The response", None, None, _DEFAULT_OPTIONS
    try:
        if _is_object(columns):
            return {
                name: nested.convert_to_array(column, *arguments)
                for name, column in columns.items()
            }
        return nested.convert_to_array(columns, *arguments)
    except BadRequest:
        return value


def _is_object(value: Any) -> bool:
    return isinstance(value, dict) and not nested.is_b64(value)


def _iterate_columns(
    arrays: Mapping[str, Array], is_bare: bool, is_request: bool = False
) -> Iterator[bytes | memoryview]:
    """Yield the chunks of an object of arrays or, if `is_bare`, of the only array."""
    for index, (name, array) in enumerate(arrays.items()):
        if not is_bare:
            yield b"%b%b:" % (b"," if index else b"{", orjson.dumps(name))
        yield from writing.iterate_chunks(array, "" if is_request else name)
    if not is_bare:
        yield b"}" if arrays else b"{}"
