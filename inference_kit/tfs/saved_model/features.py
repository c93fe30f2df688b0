"""Reads a signature's tf.Example features from the operation that parses its string input."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from inference_kit.tensors import dtypes
from inference_kit.tensors.signature import Feature, Signature
from inference_kit.tfs.saved_model.graph import (
    CALL_OPERATIONS,
    Body,
    MetaGraph,
    get_producer_name,
    parse_attribute,
    parse_shape,
)

_PARSE_OPERATIONS = {"ParseExample", "ParseExampleV2", "ParseSingleExample"}
_LOOPS = {"While", "StatelessWhile"}
# Operations that forward strings unchanged, with the index of that input.
_PASSTHROUGH_INPUT_INDICES = {
    **dict.fromkeys(("Identity", "Reshape", "Squeeze", "ExpandDims", "EnsureShape"), 0),
    **dict.fromkeys(("StopGradient", "PlaceholderWithDefault", "StridedSlice", "Unpack"), 0),
    # tf.map_fn, in TF2 and in TF1
    **dict.fromkeys(("TensorListFromTensor", "TensorListGetItem", "Enter"), 0),
    **dict.fromkeys(("TensorArrayScatterV3", "TensorArrayReadV3"), 2),
}
_MAX_CALL_DEPTH = 32
_MAX_DEFAULT_VALUES = 1 << 16


@dataclass(frozen=True)
class _Frame:
    body: Body
    call: Any = None  # the node in `caller` that calls this body
    caller: "_Frame | None" = None
    depth: int = 0


def find_example_features(
    signature: Signature, tensors: Mapping[str, str], graph: MetaGraph
) -> dict[str, Any]:
    """Return `example_input` and `features`, if exactly one input is parsed as Examples."""
    # graph.operations omits the operations of loop bodies.
    if graph.operations and graph.operations.isdisjoint(_PARSE_OPERATIONS | _LOOPS):
        return {}
    parsed = {
        name: parsers
        for name, spec in signature.inputs.items()
        if spec.dtype.is_string
        and (
            parsers := list(
                _find_parse_nodes(
                    graph, _Frame(graph.main), get_producer_name(tensors.get(name, ""))
                )
            )
        )
    }
    if len(parsed) != 1:
        return {}
    ((name, parsers),) = parsed.items()
    features: dict[str, Feature] = {}
    for feature in (feature for node, frame in parsers for feature in _read_features(node, frame)):
        if feature.name not in features or feature.required:
            features[feature.name] = feature
    return {"example_input": name, "features": dict(sorted(features.items()))}


def _find_parse_nodes(graph: MetaGraph, frame: _Frame, start: str) -> Iterator[tuple[Any, _Frame]]:
    pending, seen = [start], {start}
    while pending:
        for node, input_index in frame.body.consumers.get(pending.pop(), ()):
            if node.op in _PARSE_OPERATIONS and input_index == 0:
                yield node, frame
            elif _PASSTHROUGH_INPUT_INDICES.get(node.op) == input_index and node.name not in seen:
                seen.add(node.name)
                pending.append(node.name)
            elif node.op in (*CALL_OPERATIONS, *_LOOPS) and frame.depth < _MAX_CALL_DEPTH:
                body = graph.get_function(
                    parse_attribute(node, "f" if node.op in CALL_OPERATIONS else "body").func.name
                )
                if body and input_index < len(body.arguments):
                    callee_frame = _Frame(body, node, frame, frame.depth + 1)
                    yield from _find_parse_nodes(graph, callee_frame, body.arguments[input_index])


def _read_features(node: Any, frame: _Frame) -> Iterator[Feature]:
    def get_list(name: str) -> Any:
        return parse_attribute(node, name).list

    def read_keys(tensors: list[str]) -> list[bytes]:
        constants = (_resolve_constant(frame, tensor) for tensor in tensors)
        return [key for tensor in constants if tensor is not None for key in tensor.string_val]

    inputs = [tensor for tensor in node.input if not tensor.startswith("^")]
    dense_types = get_list("Tdense").type
    list_types = [*get_list("sparse_types").type, *get_list("ragged_value_types").type]
    defaults = inputs[len(inputs) - len(dense_types) :]
    if node.op == "ParseSingleExample":
        list_keys, dense_keys = get_list("sparse_keys").s, get_list("dense_keys").s
    elif node.op == "ParseExampleV2":
        list_keys, dense_keys = read_keys([inputs[2], inputs[4]]), read_keys([inputs[3]])
    else:
        dense_start = 2 + len(list_types)
        list_keys = read_keys(inputs[2:dense_start])
        dense_keys = read_keys(inputs[dense_start : dense_start + len(defaults)])
    if (len(list_keys), len(dense_keys)) != (len(list_types), len(dense_types)):
        return  # the names are computed at run time
    for key, code in zip(list_keys, list_types, strict=True):
        yield Feature(_decode_text(key), dtypes.get_dtype_by_code(code), None)
    shapes = map(parse_shape, get_list("dense_shapes").shape)
    for key, code, shape, default in zip(dense_keys, dense_types, shapes, defaults, strict=True):
        feature = Feature(_decode_text(key), dtypes.get_dtype_by_code(code), shape)
        if shape is None or -1 in shape:  # a sequence, whose "default" is its padding
            yield replace(feature, shape=None)
        else:
            yield _add_default(feature, shape, _resolve_constant(frame, default))


def _add_default(feature: Feature, shape: tuple[int, ...], tensor: Any) -> Feature:
    if tensor is None:  # a variable or a computed value
        return feature
    size = math.prod(parse_shape(tensor.tensor_shape) or ())
    if size == 0 or size != math.prod(shape) or size > _MAX_DEFAULT_VALUES:
        return replace(feature, required=size == 0)
    values: list[Any]
    if feature.dtype.is_string:
        values = [_decode_text(value) for value in tensor.string_val] or [""]
    elif tensor.tensor_content:
        values = np.frombuffer(tensor.tensor_content, feature.dtype.numpy).tolist()
    else:
        values = [*tensor.float_val, *tensor.int64_val] or [0]
    values += values[-1:] * (size - len(values))  # a TensorProto omits trailing repeated values
    return replace(feature, default=np.array(values, feature.dtype.numpy).reshape(shape).tolist())


def _resolve_constant(frame: _Frame, tensor: str) -> Any:
    """Return a constant's TensorProto, following reshapes and function arguments."""
    for _ in range(4 * _MAX_CALL_DEPTH):
        name = get_producer_name(tensor)
        node = frame.body.nodes.get(name)
        if frame.caller and name in frame.body.arguments:
            frame, tensor = frame.caller, frame.call.input[frame.body.arguments.index(name)]
        elif node is not None and node.op in ("Identity", "Reshape", "Enter"):
            tensor = node.input[0]
        else:
            return parse_attribute(node, "value").tensor if node and node.op == "Const" else None
    return None


def _decode_text(value: bytes) -> str:
    return value.decode("utf-8", "surrogateescape")
