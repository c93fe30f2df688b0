"""A lazy view of a MetaGraphDef: each part is parsed on first access."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from inference_kit.tensors.protos import messages
from inference_kit.tensors.protos.schema import build_message_classes
from inference_kit.tensors.protos.wire import encode_field, iterate_fields

# Numbered as in tensorflow/core/framework and tensorflow/core/protobuf.
pb = build_message_classes(
    messages.SCHEMA
    | {
        "Named": ["1 string name"],
        "Argument": ["1 string name", "16 bool is_ref"],
        "OpDef": [
            "1 string name",
            "2 repeated Argument input_arg",
            "3 repeated Named output_arg",
            "17 bool is_stateful",
        ],
        "Result": ["1 string key", "2 string value"],
        "OpList": ["1 repeated OpDef op"],
        "MetaInfo": ["2 OpList stripped_op_list", "4 repeated string tags"],
        "SignatureEntry": ["1 string key", "2 SignatureDef value"],
        "Node": ["1 string name", "2 string op", "3 repeated string input", "5 map bytes attr"],
        "Attr": [
            "1 AttrList list",
            "3 int64 i",
            "5 bool b",
            "6 int32 type",
            "8 Constant tensor",
            "10 Named func",
        ],
        "AttrList": [
            "2 repeated bytes s",
            "3 repeated int64 i",
            "6 repeated int32 type",
            "7 repeated Shape shape",
            "9 repeated Named func",
        ],
        "Constant": [
            "1 int32 dtype",
            "2 Shape tensor_shape",
            "4 bytes tensor_content",
            "5 repeated float float_val",
            "7 repeated int32 int_val",
            "8 repeated bytes string_val",
            "10 repeated int64 int64_val",
            "11 repeated bool bool_val",
        ],
        "ConcreteFunction": ["3 Structure canonicalized_input_signature"],
        "Structure": [
            "31 Shape tensor_shape_value",
            "33 bytes tensor_spec_value",
            "34 TypeSpec type_spec_value",
            "35 bytes bounded_tensor_spec_value",
            "51 Items list_value",
            "52 Items tuple_value",
            "53 Dict dict_value",
            "54 NamedTuple named_tuple_value",
        ],
        "Items": ["1 repeated Structure values"],
        "Dict": ["1 map Structure fields"],
        "Pair": ["1 string key", "2 Structure value"],
        "NamedTuple": ["2 repeated Pair values"],
        "TypeSpec": ["1 int32 kind", "2 Structure type_state", "4 int32 num_flat_components"],
    }
)

CALL_OPERATIONS = ("PartitionedCall", "StatefulPartitionedCall")
_MAX_FIELD_BYTES = 1 << 20  # a larger attribute holds weights


class Body:
    """The nodes of the main graph or of one function."""

    def __init__(
        self,
        nodes: Iterable[memoryview],
        arguments: Iterable[str] = (),
        results: Iterable[str] = (),
        control_outputs: Iterable[str] = (),
    ) -> None:
        self.arguments, self.results, self.control_outputs = (
            list(arguments),
            list(results),
            set(control_outputs),
        )
        self.nodes: dict[str, Any] = {node.name: node for node in map(_parse_node, nodes)}
        # By node or argument name, each node that reads it and the index of that input.
        self.consumers: dict[str, list[tuple[Any, int]]] = defaultdict(list)
        for node in self.nodes.values():
            for input_index, tensor in enumerate(node.input):
                self.consumers[get_producer_name(tensor)].append((node, input_index))


class MetaGraph:
    def __init__(self, message: memoryview) -> None:
        self.message = message
        self._bodies: dict[str, Body] = {}
        info = pb.MetaInfo.FromString(b"".join(_iterate_field(1, message)))
        self.tags = set(info.tags)
        self.op_defs = {op.name: op for op in info.stripped_op_list.op}
        self.operations = frozenset(self.op_defs)

    @cached_property
    def signature_defs(self) -> dict[str, Any]:
        entries = (
            pb.SignatureEntry.FromString(bytes(view)) for view in _iterate_field(5, self.message)
        )
        return {entry.key: entry.value for entry in entries}

    @cached_property
    def main(self) -> Body:
        return Body(
            node for graph in _iterate_field(2, self.message) for node in _iterate_field(1, graph)
        )

    def get_function(self, name: str) -> Body | None:
        if name in self._functions and name not in self._bodies:
            view = self._functions[name]
            header = pb.OpDef.FromString(bytes(next(_iterate_field(1, view))))
            entries = (pb.Result.FromString(bytes(entry)) for entry in _iterate_field(4, view))
            results = {entry.key: entry.value for entry in entries}
            self._bodies[name] = Body(
                _iterate_field(3, view),
                (argument.name for argument in header.input_arg),
                (results.get(argument.name, "") for argument in header.output_arg),
                (pb.Result.FromString(bytes(entry)).value for entry in _iterate_field(6, view)),
            )
        return self._bodies.get(name)

    @cached_property
    def structures(self) -> dict[str, Any]:
        """The Python argument structure of each concrete function, by function name."""
        return {
            str(next(_iterate_field(1, entry)), "utf-8"): pb.ConcreteFunction.FromString(
                b"".join(_iterate_field(2, entry))
            ).canonicalized_input_signature
            for objects in _iterate_field(7, self.message)
            for entry in _iterate_field(2, objects)
        }

    @cached_property
    def _functions(self) -> dict[str, memoryview]:
        return {
            str(next(_iterate_field(1, next(_iterate_field(1, function)))), "utf-8"): function
            for graph in _iterate_field(2, self.message)
            for library in _iterate_field(2, graph)
            for function in _iterate_field(1, library)
        }


def get_producer_name(tensor: str) -> str:
    """Return the node name in `node:0`, or in a function's `node:output:0`."""
    return tensor.partition(":")[0]


def parse_attribute(node: Any, name: str) -> Any:
    return pb.Attr.FromString(node.attr.get(name, b""))


def read_integers(body: Body, tensor: str) -> list[int] | None:
    """Return the values of an integer constant, or None for any other tensor."""
    node = body.nodes.get(get_producer_name(tensor))
    if node is None or node.op != "Const":
        return None
    constant = parse_attribute(node, "value").tensor
    if constant.dtype not in (3, 9):  # int32, int64
        return None
    packed = memoryview(constant.tensor_content).cast("q" if constant.dtype == 9 else "i")
    return [*packed, *constant.int_val, *constant.int64_val] or [0]  # an all-zero tensor is empty


def parse_shape(shape: Any) -> tuple[int, ...] | None:
    return None if shape.unknown_rank else tuple(dim.size for dim in shape.dim)


def get_output_shapes(node: Any) -> list[tuple[int, ...] | None]:
    """Return the shapes that the export recorded for the outputs of `node`."""
    if node.op == "Const" and "value" in node.attr:
        return [parse_shape(parse_attribute(node, "value").tensor.tensor_shape)]
    return [parse_shape(shape) for shape in parse_attribute(node, "_output_shapes").list.shape]


def _parse_node(message: memoryview) -> Any:
    """Parse a NodeDef without copying weights. A large constant keeps only its shape."""
    if len(message) < _MAX_FIELD_BYTES:
        return pb.Node.FromString(bytes(message))
    node = pb.Node()
    for number, view in iterate_fields(message):
        if len(view) < _MAX_FIELD_BYTES:
            node.MergeFromString(encode_field(number, bytes(view)))
        elif number == 5 and bytes(next(_iterate_field(1, view))) == b"value":
            tensor = next(_iterate_field(8, next(_iterate_field(2, view))))
            shape = b"".join(_iterate_field(2, tensor))
            node.attr["value"] = encode_field(8, encode_field(2, shape))
    return node


def _iterate_field(field_number: int, message: memoryview) -> Iterator[memoryview]:
    return (view for number, view in iterate_fields(message) if number == field_number)
