"""Detects whether an output holds logits or probabilities, from the operations that compute it."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from pathlib import Path
from typing import Any

from inference_kit.tensors.signature import Signature
from inference_kit.tfs.saved_model.graph import (
    CALL_OPERATIONS,
    Body,
    MetaGraph,
    get_producer_name,
    parse_attribute,
)
from inference_kit.tfs.saved_model.reader import open_serving_graph

# Softmax inverts a logarithm, so log-probabilities count as logits.
_LOGIT_OPS = {
    *("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum", "_FusedMatMul"),
    *("Conv2D", "LogSoftmax"),
}
# These preserve the score type of their first input.
_UNARY_OPS = {
    *("Identity", "Reshape", "Squeeze", "ExpandDims", "EnsureShape", "StopGradient", "Cast"),
    *("StridedSlice", "Slice", "GatherV2", "Transpose", "BiasAdd", "Mean", "Max", "Sum"),
    *("AvgPool", "MaxPool", "RealDiv", "FusedBatchNormV3", "CheckNumerics"),
}
# These preserve the score type that all inputs share: an ensemble, a temperature, a bias.
_COMBINING_OPS = {"Add", "AddV2", "AddN", "Sub", "Mul", "ConcatV2", "Pack", "Maximum", "Minimum"}
_CONSTANT_OPS = {"Const", "ReadVariableOp", "VariableV2", "Rsqrt"}

type _CallStack = tuple[tuple[Body, Any], ...]  # each caller and its call node, innermost last


class ScoreType(Enum):
    LOGITS = auto()
    PROBABILITIES = auto()
    SIGMOID = auto()  # probabilities that are independent for each class
    UNKNOWN = auto()

    @property
    def is_probability(self) -> bool:
        return self in (ScoreType.PROBABILITIES, ScoreType.SIGMOID)


def detect_score_type(model_directory: Path, signature: Signature, output_name: str) -> ScoreType:
    """Decide by the graph's last operations, and by `output_name` unless they are activations."""
    with open_serving_graph(model_directory) as graph:
        tensor_name = graph.signature_defs[signature.name].outputs[output_name].name
        ops = set(_find_source_ops(graph, tensor_name)) - _CONSTANT_OPS
    if ops and ops <= {"Softmax", "Sigmoid"}:
        return ScoreType.PROBABILITIES if "Softmax" in ops else ScoreType.SIGMOID
    if re.search("logit", output_name, re.I):
        return ScoreType.LOGITS
    if re.search("(?<!log)(?<!log_)prob", output_name, re.I):
        return ScoreType.UNKNOWN if ops <= _LOGIT_OPS else ScoreType.PROBABILITIES
    return ScoreType.LOGITS if ops and ops <= _LOGIT_OPS else ScoreType.UNKNOWN


def _find_source_ops(graph: MetaGraph, output_tensor: str) -> Iterator[str]:
    """Yield the last operations before `output_tensor` that determine its score type."""
    pending: list[tuple[str, Body, _CallStack]] = [(output_tensor, graph.main, ())]
    visited = set()
    while pending:
        tensor, body, calls = pending.pop()
        if (key := (tensor, *(call.name for _, call in calls))) in visited:
            continue
        visited.add(key)
        name = get_producer_name(tensor)
        node = body.nodes.get(name)
        output_index = int(suffix) if (suffix := tensor.rpartition(":")[2]).isdigit() else 0
        if calls and name in body.arguments:
            caller, call = calls[-1]
            pending.append((call.input[body.arguments.index(name)], caller, calls[:-1]))
        elif node is None:  # too large to have been parsed
            yield "Const"
        elif node.op in CALL_OPERATIONS and (
            callee := graph.get_function(parse_attribute(node, "f").func.name)
        ):
            pending.append((callee.results[output_index], callee, (*calls, (body, node))))
        elif node.op == "IdentityN":
            pending.append((node.input[output_index], body, calls))
        elif node.op in _UNARY_OPS | _COMBINING_OPS:
            inputs = node.input[:1] if node.op in _UNARY_OPS else node.input
            pending += [(source, body, calls) for source in inputs if not source.startswith("^")]
        else:
            yield node.op
