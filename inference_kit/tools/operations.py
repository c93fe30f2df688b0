"""The operations that a SavedModel needs, and whether an image's TF Serving has them."""

from collections.abc import Iterable, Iterator
from configparser import ConfigParser
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from packaging.version import Version

from inference_kit.tensors.protos.schema import build_message_classes
from inference_kit.tensors.protos.wire import iterate_fields
from inference_kit.tfs.saved_model.graph import MetaGraph, get_producer_name
from inference_kit.tfs.saved_model.reader import open_serving_graph
from inference_kit.tools.targets import Target

# Field numbers from tensorflow/core/framework/attr_value.proto and tensorflow/core/protobuf.
_MESSAGES = build_message_classes(
    {
        "Function": ["1 string name"],
        "List": ["3 repeated int64 i", "9 repeated Function func"],
        "Attr": [
            "1 List list",
            "2 bytes s",
            "3 int64 i",
            "5 bool b",
            "6 int32 type",
            "10 Function func",
        ],
        "Saver": ["3 string restore_op_name"],
    }
)
_SAVER_FIELD, _OBJECT_GRAPH_FIELD = 3, 7  # of MetaGraphDef
_DT_INT64, _DT_QUINT8, _DT_UINT64 = 9, 12, 23

# The differences between the operation definitions of TensorFlow 2.19.1 and 2.22.1, except those
# for TPUs and XLA. TF Serving ignores an unknown attribute, so its default value is harmless.
# (operation, attribute, dtype) -> the first release that accepts the dtype.
_ADDED_DTYPES = {
    ("Range", "Tidx", _DT_UINT64): "2.20",
    ("UniformDequantize", "Tin", _DT_QUINT8): "2.20",
    ("UniformQuantize", "Tout", _DT_QUINT8): "2.20",
    ("TensorListGetItem", "Tshape", _DT_INT64): "2.21",
}
# (operation, attribute) -> the first release that has it. Each default is false, 0 or empty.
_ADDED_ATTRIBUTES = {
    ("BatchFunction", "enable_batching_task_lazy_cancellation"): "2.22",
    ("BatchFunction", "enable_priority_aware_batch_scheduler"): "2.22",
    ("BatchFunction", "enable_priority_aware_batch_scheduler_resplit"): "2.22",
    ("BatchFunction", "num_warmup_batch_threads"): "2.22",
    ("BatchFunction", "per_criticality_batch_timeout_micros"): "2.22",
}


@dataclass(frozen=True)
class GraphRequirements:
    executed_operations: frozenset[str]  # run by loading the model or by calling a signature
    # Those, and the rest of the main graph. TF Serving ignores functions that nothing calls.
    loaded_operations: frozenset[str]
    requires_xla: bool  # a function has jit_compile=True
    unrestored_variables: tuple[str, ...]  # read by a signature, never initialized by loading
    # Description of each attribute value that 2.19 lacks -> the first release that has it.
    release_by_attribute: dict[str, str]


def read_graph_requirements(version_directory: Path) -> GraphRequirements:
    with open_serving_graph(version_directory) as graph:
        graph_fields = dict(iterate_fields(graph.message))
        saver = _MESSAGES.Saver.FromString(bytes(graph_fields.get(_SAVER_FIELD, b"")))
        outputs = {
            name: [info.name for info in signature.outputs.values()]
            for name, signature in graph.signature_defs.items()
            if name != "__saved_model_train_op"
        }
        load_targets = [saver.restore_op_name, *outputs.pop("__saved_model_init_op", ())]
        load_nodes = _find_ancestors(graph, load_targets)
        call_nodes = _find_ancestors(graph, [name for names in outputs.values() for name in names])
        executed_nodes = list(_expand_function_calls(graph, [*load_nodes, *call_nodes]))
        loaded_nodes = [*executed_nodes, *graph.main.nodes.values()]
        unrestored = _get_variable_names(call_nodes) - _get_variable_names(load_nodes)
        return GraphRequirements(
            _get_operation_names(graph, executed_nodes),
            _get_operation_names(graph, loaded_nodes),
            any(_parse_attribute(node, "_XlaMustCompile").b for node in executed_nodes),
            # TF1, which has no object graph, has other ways to initialize a variable.
            tuple(sorted(unrestored)) if _OBJECT_GRAPH_FIELD in graph_fields else (),
            dict(_find_added_attributes(loaded_nodes)),
        )


def find_unsupported_operations(requirements: GraphRequirements, target: Target) -> list[str]:
    """Describe each operation that `target` lacks, with the release that added it if known."""
    known = frozenset().union(*read_operation_table("packages").values())
    operations = {name for name in requirements.loaded_operations if not name.startswith("_")}
    release_by_description = requirements.release_by_attribute | {
        name: release
        for release, added in read_operation_table("added").items()
        for name in operations & added
    }
    return sorted(operations - known) + [
        f"{description} (added in {release})"
        for description, release in sorted(release_by_description.items())
        if Version(release) > Version(target.version)
    ]


def list_operation_packages(version_directory: Path) -> list[str]:
    """Return the Python packages other than tensorflow that register the model's operations."""
    operations = read_graph_requirements(version_directory).loaded_operations
    packages = read_operation_table("packages")
    return [name for name in packages if name != "tensorflow" and operations & packages[name]]


@cache
def read_operation_table(section: str) -> dict[str, frozenset[str]]:
    """Return the operation names in a section of operations.ini, by key."""
    table = ConfigParser()
    table.read(Path(__file__).with_suffix(".ini"), encoding="utf-8")
    return {key: frozenset(names.split()) for key, names in table[section].items()}


def _find_added_attributes(nodes: Iterable[Any]) -> Iterator[tuple[str, str]]:
    operations = {key[0] for key in (*_ADDED_DTYPES, *_ADDED_ATTRIBUTES)}
    for node in nodes:
        for name in node.attr if node.op in operations else ():
            value = _parse_attribute(node, name)
            release = _ADDED_DTYPES.get((node.op, name, value.type))
            if value.b or value.i or value.list.i:
                release = _ADDED_ATTRIBUTES.get((node.op, name))
            if release:
                yield f"{node.op} with this {name}", release


def _find_ancestors(graph: MetaGraph, tensor_names: Iterable[str]) -> list[Any]:
    """Return the nodes of the main graph that these tensors depend on."""
    ancestors: dict[str, Any] = {}
    pending = list(tensor_names)
    while pending:
        name = get_producer_name(pending.pop()).lstrip("^")
        if name not in ancestors and name in graph.main.nodes:
            ancestors[name] = graph.main.nodes[name]
            pending += ancestors[name].input
    return list(ancestors.values())


def _expand_function_calls(graph: MetaGraph, nodes: Iterable[Any]) -> Iterator[Any]:
    """Yield `nodes`, and recursively the nodes of every function that they call."""
    pending, visited = list(nodes), set()
    while pending:
        yield (node := pending.pop())
        names = [node.op]  # TF1 calls a function as an operation
        for value in (_parse_attribute(node, key) for key in node.attr if not key.startswith("_")):
            names += [value.func.name, *(function.name for function in value.list.func)]
        for name in names:
            if name not in visited and (body := graph.get_function(name)):
                visited.add(name)
                pending += body.nodes.values()


def _get_operation_names(graph: MetaGraph, nodes: Iterable[Any]) -> frozenset[str]:
    return frozenset(name for name in {node.op for node in nodes} if not graph.get_function(name))


def _get_variable_names(nodes: Iterable[Any]) -> set[str]:
    return {
        _parse_attribute(node, "shared_name").s.decode(errors="replace") or node.name
        for node in nodes
        if node.op == "VarHandleOp"
    }


def _parse_attribute(node: Any, name: str) -> Any:
    return _MESSAGES.Attr.FromString(node.attr.get(name, b""))
