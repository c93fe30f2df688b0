"""Converts a SavedModel's variables to constants, so that Grappler can simplify its graph.

SignatureDefs are copied unchanged and their nodes keep their names, so inputs cannot be swapped.
"""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import meta_graph_pb2, saved_model_pb2
from tensorflow.python.framework import meta_graph, op_def_registry
from tensorflow.python.grappler import tf_optimizer

from inference_kit.tfs.saved_model.graph import get_producer_name
from inference_kit.tools.optimize.folding import fold_into_convolutions

v1 = tf.compat.v1

# The collections in which a TF1 export lists its assets and its table initializer.
_PRESERVED_COLLECTIONS = ("saved_model_assets", "saved_model_main_op", "legacy_init_op")
# Any other stateful operation may depend on state that only the checkpoint restores.
_CHECKPOINT_FREE_OP_PREFIXES = (
    *("HashTable", "LookupTableFind", "LookupTableImport", "LookupTableSize", "InitializeTable"),
    *("Assert", "CheckNumerics", "TensorArray", "Stack"),
    *("StatefulPartitionedCall", "If", "While", "Case"),
    *("VarHandleOp", "VarIsInitializedOp", "AssignVariableOp", "ReadVariableOp"),  # asset paths
)
_CPU_DEVICE = "/job:localhost/replica:0/task:0/device:CPU:0"


def freeze_graph(directory: Path, bfloat16: bool) -> bytes:
    """Return the content of a saved_model.pb that needs no variables/."""
    with v1.Session(graph=tf.Graph()) as session:
        original = v1.saved_model.load(session, ["serve"], str(directory))
        preserved_names = sorted(set(_list_entry_points(original)))
        graph = _run_grappler(original.graph_def, preserved_names, "function")
        path_names = [node.name for node in graph.node if _is_asset_path_variable(node)]
        graph = v1.graph_util.convert_variables_to_constants(
            session, graph, preserved_names, None, path_names
        )
    graph = _run_grappler(graph, preserved_names, "dependency", "constfold", "dependency")
    _reject_checkpoint_state(graph)
    fold_into_convolutions(graph, preserved_names)
    graph = _run_grappler(graph, preserved_names, "dependency", "common_subgraph_elimination")
    _prevent_layer_norm_fusion(graph)
    if bfloat16:
        graph = _convert_to_bfloat16(graph, preserved_names)
    return _serialize_saved_model(original, _add_output_shapes(graph))


def _list_entry_points(meta_graph_def: Any) -> Iterator[str]:
    """Yield the names of the nodes that TF Serving feeds, fetches or runs."""
    assets = list(meta_graph_def.asset_file_def)
    for name in set(_PRESERVED_COLLECTIONS) & set(meta_graph_def.collection_def):
        yield from meta_graph_def.collection_def[name].node_list.value
        for packed_asset in meta_graph_def.collection_def[name].any_list.value:
            assets.append(meta_graph_pb2.AssetFileDef.FromString(packed_asset.value))
    tensors = [asset.tensor_info for asset in assets]
    for signature in meta_graph_def.signature_def.values():
        tensors += [*signature.inputs.values(), *signature.outputs.values()]
    if not all(tensor.name for tensor in tensors):
        raise ValueError("a signature has a sparse or ragged tensor")
    yield from (get_producer_name(tensor.name) for tensor in tensors)


def _is_asset_path_variable(node: Any) -> bool:
    """TF Serving assigns each asset's path to a string variable when it loads the model."""
    return bool(node.op == "VarHandleOp" and node.attr["dtype"].type == tf.string)


def _run_grappler(graph: Any, preserved_names: Collection[str], *optimizers: str) -> Any:
    meta_graph_def = meta_graph_pb2.MetaGraphDef(graph_def=graph)
    meta_graph_def.collection_def["train_op"].node_list.value.extend(preserved_names)
    config = v1.ConfigProto()
    rewrite_options = config.graph_options.rewrite_options
    rewrite_options.optimizers.extend(optimizers)
    rewrite_options.min_graph_nodes, rewrite_options.fail_on_optimizer_errors = -1, True
    return tf_optimizer.OptimizeGraph(config, meta_graph_def)


def _prevent_layer_norm_fusion(graph: Any) -> None:
    """Replace Rsqrt with Reciprocal(Sqrt).

    With oneDNN, TF Serving 2.19 fuses a layer normalization whose weights are constants into a
    kernel that ignores the graph's epsilon. The fusion pattern requires Rsqrt.
    """
    for node in [node for node in graph.node if node.op == "Rsqrt"]:
        root = graph.node.add(name=f"{node.name}/sqrt", op="Sqrt", input=node.input)
        root.attr["T"].CopyFrom(node.attr["T"])
        node.op, node.input[:] = "Reciprocal", [root.name]


def _convert_to_bfloat16(graph: Any, preserved_names: Collection[str]) -> Any:
    for node in graph.node:
        node.device = _CPU_DEVICE  # the pass skips nodes without a device
    graph = _run_grappler(graph, preserved_names, "auto_mixed_precision_onednn_bfloat16")
    if not any(node.op == "Cast" and node.attr["DstT"].type == tf.bfloat16 for node in graph.node):
        raise ValueError("TensorFlow found no operation to convert to bfloat16")
    for node in graph.node:
        node.device = ""
    return _run_grappler(graph, preserved_names, "constfold")


def _add_output_shapes(graph: Any) -> Any:
    """Sort the nodes topologically and infer their shapes, as the row independence proof needs."""
    with tf.Graph().as_default() as imported_graph:
        tf.import_graph_def(graph, name="")
    annotated_graph = imported_graph.as_graph_def(add_shapes=True)
    annotated_graph.versions.CopyFrom(graph.versions)
    return annotated_graph


def _reject_checkpoint_state(graph: Any) -> None:
    op_names = [
        op_def.name
        for op_def in _list_op_defs(graph)
        if op_def.is_stateful and not op_def.name.startswith(_CHECKPOINT_FREE_OP_PREFIXES)
    ]
    if op_names:
        raise ValueError(f"its state cannot be converted to constants ({', '.join(op_names)})")


def _list_op_defs(graph: Any) -> list[Any]:
    bodies = [graph.node, *(function.node_def for function in graph.library.function)]
    op_names = {node.op for body in bodies for node in body}
    return list(filter(None, map(op_def_registry.get, sorted(op_names))))


def _serialize_saved_model(original: Any, graph: Any) -> bytes:
    model = saved_model_pb2.SavedModel(saved_model_schema_version=1)
    frozen = model.meta_graphs.add(
        graph_def=graph,
        meta_info_def=original.meta_info_def,
        signature_def=original.signature_def,
        asset_file_def=original.asset_file_def,
    )
    meta_graph.strip_graph_default_valued_attrs(frozen)  # an older TF Serving may lack them
    frozen.meta_info_def.ClearField("stripped_op_list")
    frozen.meta_info_def.stripped_op_list.op.extend(_list_op_defs(graph))
    frozen.meta_info_def.ClearField("function_aliases")
    for name in set(_PRESERVED_COLLECTIONS) & set(original.collection_def):
        frozen.collection_def[name].CopyFrom(original.collection_def[name])
    return bytes(model.SerializeToString(deterministic=True))
