"""Folds the per-channel scale and shift that follow a convolution into its filter and one bias.

Keras 3 exports batch normalization as Mul and AddV2, and Keras 2 as FusedBatchNormV3. Each is a
pass over the feature map, and prevents TF Serving from fusing the convolution with its activation.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from inference_kit.tensors.dtypes import Array
from inference_kit.tfs.saved_model.graph import get_producer_name

_CONVOLUTION_OPS = ("Conv2D", "DepthwiseConv2dNative")
_ADDITION_OPS = ("Add", "AddV2", "BiasAdd")


def fold_into_convolutions(graph: Any, preserved_names: Collection[str]) -> None:
    """Modify a frozen GraphDef in place. Nodes in `preserved_names` keep their values."""
    nodes = [node for node in graph.node if node.name not in preserved_names]
    constants = {node.name: node for node in nodes if node.op == "Const"}
    consumers = defaultdict(list)
    for node in graph.node:
        for tensor in node.input:
            consumers[get_producer_name(tensor.lstrip("^"))].append(node)
    single_consumers = {
        node.name: consumers[node.name][0] for node in nodes if len(consumers[node.name]) == 1
    }
    # BiasAdd has one output, so it cannot replace a node whose other outputs are read.
    unfoldable_names = {
        get_producer_name(tensor) for node in graph.node for tensor in node.input if ":" in tensor
    }
    for node in nodes:
        if node.op in _CONVOLUTION_OPS and node.input[1] in constants and _is_float32_nhwc(node):
            chain = [node]
            while (consumer := single_consumers.get(chain[-1].name)) is not None:
                if consumer.name in unfoldable_names:
                    break
                chain.append(consumer)
            _fold_chain(graph, chain, constants)


def _fold_chain(graph: Any, chain: list[Any], constants: Mapping[str, Any]) -> None:
    """Fold the longest affine prefix of `chain[1:]` into the convolution `chain[0]`."""
    convolution = last_node = chain[0]
    kernel = _read_constant(constants[convolution.input[1]])
    channel_shape = kernel.shape[3:] if convolution.op == "Conv2D" else kernel.shape[2:]
    channel_count = int(np.prod(channel_shape))
    scale, shift = np.ones(channel_count), np.zeros(channel_count)
    for node in chain[1:]:
        operand_names = [name for name in node.input if name != last_node.name]
        if len(operand_names) != len(node.input) - 1 or {*operand_names} - constants.keys():
            break
        operands = [_read_constant(constants[name]) for name in operand_names]
        if not all(_is_per_channel(operand, channel_count) for operand in operands):
            break
        if (transform := _get_affine_transform(node, operands)) is None:
            break
        scale, shift, last_node = scale * transform[0], shift * transform[0] + transform[1], node
    if last_node is convolution:
        return
    kernel = kernel * scale.reshape(channel_shape)
    convolution.input[1] = _add_constant(graph, f"{convolution.name}/folded_filter", kernel)
    bias_name = _add_constant(graph, f"{last_node.name}/folded_bias", shift)
    last_node.op, last_node.input[:] = "BiasAdd", [convolution.name, bias_name]
    for key in set(last_node.attr) - {"T"}:
        del last_node.attr[key]


def _get_affine_transform(node: Any, operands: list[Array]) -> tuple[Any, Any] | None:
    """Return the scale and shift that `node` applies to its only non-constant input."""
    if not _is_float32_nhwc(node):
        return None
    values = [operand.ravel().astype(np.float64) for operand in operands]
    if node.op == "Mul":
        return values[0], 0
    if node.op in _ADDITION_OPS:
        return 1, values[0]
    if node.op.startswith("FusedBatchNorm") and not node.attr["is_training"].b:
        gamma, beta, mean, variance = values
        scale = gamma / np.sqrt(variance + node.attr["epsilon"].f)
        return scale, beta - mean * scale
    return None


def _is_per_channel(value: Array, channel_count: int) -> bool:
    return value.ndim <= 4 and (value.size == 1 or value.size == value.shape[-1] == channel_count)


def _is_float32_nhwc(node: Any) -> bool:
    layout = node.attr["data_format"].s if "data_format" in node.attr else b"NHWC"
    return bool(layout == b"NHWC" and "T" in node.attr and node.attr["T"].type == tf.float32)


def _read_constant(node: Any) -> Array:
    return np.asarray(tf.make_ndarray(node.attr["value"].tensor))


def _add_constant(graph: Any, name: str, value: Array) -> str:
    node = graph.node.add(name=name, op="Const")
    node.attr["dtype"].type = tf.float32.as_datatype_enum
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value.astype(np.float32)))
    return name
