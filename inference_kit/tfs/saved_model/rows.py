"""A static proof that each output row depends only on the same row of the inputs.

The proof knows the operations of dense, embedding and convolutional networks. Any other operation
on request data ends it, so a negative result means only that there is no proof.
"""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from math import prod
from typing import Any, NamedTuple

from inference_kit.tfs.saved_model.graph import (
    CALL_OPERATIONS,
    Body,
    MetaGraph,
    get_output_shapes,
    get_producer_name,
    parse_attribute,
    parse_shape,
    read_integers,
)

_ELEMENTWISE = {
    *("Identity", "StopGradient", "EnsureShape", "Cast", "Abs", "Neg", "Sign", "Square", "Sqrt"),
    *(
        "Rsqrt",
        "Reciprocal",
        "Exp",
        "Expm1",
        "Log",
        "Log1p",
        "Sin",
        "Cos",
        "Floor",
        "Ceil",
        "Round",
    ),
    *("Erf", "Erfc", "Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Sigmoid", "Tanh", "Softplus"),
    *("Softsign", "IsNan", "Add", "AddV2", "AddN", "BiasAdd", "Sub", "Mul", "RealDiv", "DivNoNan"),
    *("FloorDiv", "FloorMod", "Pow", "Maximum", "Minimum", "SquaredDifference", "ClipByValue"),
    *("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual", "LogicalAnd"),
    *("LogicalOr", "LogicalNot", "SelectV2", "ZerosLike", "OnesLike", "Bucketize", "StringLower"),
    "StringToHashBucketFast",
}
# These process each row of their first input separately, if it has at least two axes.
_ROW_WISE = {
    *("Conv2D", "Conv3D", "DepthwiseConv2dNative", "MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D"),
    *("ResizeBilinear", "ResizeBicubic", "ResizeNearestNeighbor", "DepthToSpace", "SpaceToDepth"),
    *("LRN", "Softmax", "LogSoftmax", "TopKV2"),
}
# Their last input names the axes that they combine.
_ALONG_AXES = {"Sum", "Mean", "Max", "Min", "Prod", "All", "Any", "ArgMax", "ArgMin", "Cumsum"}
_SHAPE_ARITHMETIC = {"StridedSlice", "Pack", "ConcatV2", "Cast", "Identity", "Mul", "Prod"}


class _Source(Enum):
    CONSTANT = auto()  # equal for all requests
    ROWS = auto()  # row i depends only on row i of the request
    SHAPE = auto()  # depends on the request's shape


class _Tensor(NamedTuple):
    source: _Source
    shape: tuple[int, ...] | None

    @property
    def rank(self) -> int:
        return -1 if self.shape is None else len(self.shape)


class _NoProof(Exception):
    pass


def prove_row_independence(graph: MetaGraph, signature_name: str) -> bool:
    """Return True only for a proven signature. The signature must have no effects."""
    definition = graph.signature_defs[signature_name]
    arguments = {
        get_producer_name(info.name): _Tensor(_Source.ROWS, parse_shape(info.tensor_shape))
        for info in definition.inputs.values()
    }
    # The default of an optional input has its own rows.
    if definition.defaults or any(tensor.rank < 1 for tensor in arguments.values()):
        return False
    try:
        names = [info.name for info in definition.outputs.values()]
        return all(
            tensor.source is _Source.ROWS for tensor in _trace(graph, graph.main, arguments, names)
        )
    except _NoProof:
        return False


def _trace(
    graph: MetaGraph, body: Body, arguments: Mapping[str, _Tensor], names: Sequence[str]
) -> list[_Tensor]:
    """Classify the tensors in `names`, after every node of `body` that runs before them."""
    outputs = {name: [tensor] for name, tensor in arguments.items()}

    def get_tensor(name: str) -> _Tensor:
        node_name, *parts = name.split(":")
        index = int(parts[-1]) if parts else 0
        if len(parts) == 2 and len(outputs[node_name]) > 1:  # a function's node:argument:index
            definition = graph.op_defs.get(body.nodes[node_name].op)
            output_names = [output.name for output in definition.output_arg] if definition else []
            if parts[0] not in output_names:
                raise _NoProof
            index += output_names.index(parts[0])
        if index >= len(outputs[node_name]):
            raise _NoProof
        return outputs[node_name][index]

    pending, expanded = [*map(get_producer_name, names), *body.control_outputs], set()
    while pending:
        if (name := pending.pop()) in outputs:
            continue
        if (node := body.nodes.get(name)) is None:
            raise _NoProof
        if (
            missing := {get_producer_name(tensor.lstrip("^")) for tensor in node.input}
            - outputs.keys()
        ):
            if name in expanded:  # a TF1 loop
                raise _NoProof
            expanded.add(name)
            pending += [name, *missing]
            continue
        inputs = [get_tensor(tensor) for tensor in node.input if not tensor.startswith("^")]
        outputs[name] = _classify_outputs(graph, body, node, inputs)
    return list(map(get_tensor, names))


def _classify_outputs(
    graph: MetaGraph, body: Body, node: Any, inputs: list[_Tensor]
) -> list[_Tensor]:
    sources, shapes = {tensor.source for tensor in inputs}, get_output_shapes(node)
    if sources <= {_Source.CONSTANT}:
        return [_Tensor(_Source.CONSTANT, shape) for shape in shapes]
    if node.op in CALL_OPERATIONS and (
        callee := graph.get_function(parse_attribute(node, "f").func.name)
    ):
        return _trace(
            graph, callee, dict(zip(callee.arguments, inputs, strict=True)), callee.results
        )
    if node.op == "IdentityN":
        return inputs
    if node.op == "Shape" or (_Source.ROWS not in sources and node.op in _SHAPE_ARITHMETIC):
        return [_Tensor(_Source.SHAPE, shape) for shape in shapes]
    if node.op.startswith("FusedBatchNorm"):
        shapes = shapes[:1]  # the other outputs are statistics
    if (
        shapes
        and all(shape and shape[0] == -1 for shape in shapes)
        and (_Source.SHAPE not in sources or node.op in ("Reshape", "Conv2DBackpropInput"))
        and _preserves_rows(body, node, inputs, shapes[0] or ())
    ):
        return [_Tensor(_Source.ROWS, shape) for shape in shapes]
    raise _NoProof


def _preserves_rows(body: Body, node: Any, inputs: list[_Tensor], shape: tuple[int, ...]) -> bool:
    """Whether row i of the outputs of `node` depends only on row i of its inputs."""
    row_inputs = [index for index, tensor in enumerate(inputs) if tensor.source is _Source.ROWS]
    rank, input_shape, last = len(shape), inputs[0].shape or (), len(inputs) - 1

    def read_input(index: int) -> list[int]:
        return read_integers(body, node.input[index]) or []

    def excludes_batch_axis(axes: Sequence[int], tensor_rank: int) -> bool:
        return bool(axes) and all(axis % tensor_rank for axis in axes)

    match node.op, row_inputs:
        case op, _ if op in _ELEMENTWISE:
            return all(_broadcasts_by_row(tensor, rank) for tensor in inputs)
        case "ConcatV2", _:
            return row_inputs == list(range(last)) and excludes_batch_axis(read_input(last), rank)
        case "Pack", _:
            return len(row_inputs) == len(inputs) and parse_attribute(node, "axis").i % rank > 0
        case "LookupTableFindV2", [1]:
            return inputs[2].shape == ()
        case "ResourceGather" | "GatherV2", [1]:
            is_lookup = node.op == "ResourceGather" or read_input(2) == [0]
            return is_lookup and not parse_attribute(node, "batch_dims").i
        case "GatherV2", [0]:
            is_other_axis = excludes_batch_axis(read_input(2), len(input_shape))
            return is_other_axis and not parse_attribute(node, "batch_dims").i
        case "Split", [1]:
            return excludes_batch_axis(read_input(0), rank)
        case "Conv2DBackpropInput", [2]:  # transposed convolution
            return -1 not in shape[1:]
        case "BatchMatMulV2", [0, 1]:
            return inputs[0].rank == inputs[1].rank > 2
        case "BatchMatMulV2", [0]:
            return inputs[1].rank == 2 and not parse_attribute(node, "adj_x").b
        case "MatMul", [0]:
            return not parse_attribute(node, "transpose_a").b
        case "FusedBatchNorm" | "FusedBatchNormV2" | "FusedBatchNormV3", [0]:
            return "is_training" in node.attr and not parse_attribute(node, "is_training").b
        case op, [0] if op in _ROW_WISE:
            return rank > 1
        case op, [0] if op in _ALONG_AXES or op == "SplitV":
            return excludes_batch_axis(read_input(last), len(input_shape))
        case "ExpandDims", [0]:
            return excludes_batch_axis(read_input(1), rank)
        case "Squeeze", [0]:
            return excludes_batch_axis(
                parse_attribute(node, "squeeze_dims").list.i, len(input_shape)
            )
        case "Unpack", [0]:
            return excludes_batch_axis([parse_attribute(node, "axis").i], len(input_shape))
        case "OneHot", [0]:
            return "axis" not in node.attr or parse_attribute(node, "axis").i != 0
        case "Transpose", [0]:
            return read_input(1)[:1] == [0]
        case "Pad" | "PadV2" | "MirrorPad", [0]:
            return set(read_input(1)[:2]) == {0}
        case "StridedSlice", [0]:
            return _slices_all_rows(node, read_input(3), inputs[3].shape, len(input_shape))
        case "Reshape", [0]:
            is_static = min((*input_shape[1:], *shape[1:]), default=1) > 0
            return is_static and prod(input_shape[1:]) == prod(shape[1:])
    return False


def _broadcasts_by_row(tensor: _Tensor, rank: int) -> bool:
    """Whether broadcasting to `rank` keeps rows on axis 0, and repeats a constant for each."""
    if tensor.source is _Source.ROWS:
        return tensor.rank == rank
    return tensor.shape is not None and (tensor.rank < rank or tensor.shape[0] == 1)


def _slices_all_rows(
    node: Any, strides: list[int], strides_shape: tuple[int, ...] | None, rank: int
) -> bool:
    """Whether the slice starts with `:`, or with a `...` that includes axis 0."""
    begin, end, ellipsis, new_axis, shrink = (
        parse_attribute(node, f"{name}_mask").i
        for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    )
    if ellipsis & 1:
        return bool(strides_shape and 0 < strides_shape[0] - new_axis.bit_count() <= rank)
    return bool(begin & end & 1 and not (new_axis | shrink) & 1 and strides[:1] == [1])
