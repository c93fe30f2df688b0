"""Finds ragged and sparse arguments, which a TF2 export flattens into several dense inputs.

The signature's wrapper passes those inputs to the exported function in the order of its flattened
Python arguments, and the SavedModel stores the structure of those arguments.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from inference_kit.tensors.signature import Composite, Signature
from inference_kit.tfs.saved_model.graph import (
    CALL_OPERATIONS,
    Body,
    MetaGraph,
    get_producer_name,
    parse_attribute,
    parse_shape,
)

_COMPOSITE_TYPES: dict[int, Literal["ragged", "sparse"]] = {1: "sparse", 3: "ragged"}
_MAX_CALL_DEPTH = 8


def find_composites(
    signature: Signature, tensors: Mapping[str, str], graph: MetaGraph
) -> dict[str, Composite]:
    """`tensors` maps each input name to its tensor in the main graph."""
    # Row splits and a dense shape are both integer vectors.
    if len(signature.inputs) < 2 or not any(
        spec.dtype.name in ("int32", "int64") and len(spec.shape or ()) == 1
        for spec in signature.inputs.values()
    ):
        return {}
    leaves = (
        leaf for structure in graph.structures.values() for _, leaf in _flatten_structure(structure)
    )
    if not any(leaf.type_spec_value.kind in _COMPOSITE_TYPES for leaf in leaves):
        return {}
    inputs = {get_producer_name(tensor): name for name, tensor in tensors.items()}
    composites: dict[str, Composite] = {}
    for key, composite_type, parts, shape in _find_in_calls(graph, graph.main, inputs, 0):
        if all(set(parts).isdisjoint(other.parts) for other in composites.values()):
            is_name_taken = key in composites or (key in signature.inputs and key not in parts)
            name = parts[0] if is_name_taken or not key else key
            composites[name] = Composite(name, composite_type, parts, shape)
    return composites


def _find_in_calls(
    graph: MetaGraph, body: Body, inputs: Mapping[str, str], depth: int
) -> Iterator[Any]:
    """Yield the composites of the calls that receive the signature's inputs, outermost first."""
    readers = (node for name in inputs for node, _ in body.consumers.get(name, ()))
    for node in {node.name: node for node in readers if node.op in CALL_OPERATIONS}.values():
        function = parse_attribute(node, "f").func.name
        input_names = [inputs.get(get_producer_name(tensor)) for tensor in node.input]
        if function in graph.structures:
            yield from _bind_arguments(graph.structures[function], input_names)
        if depth < _MAX_CALL_DEPTH and (callee := graph.get_function(function)):
            pairs = zip(callee.arguments, input_names, strict=False)
            yield from _find_in_calls(
                graph, callee, {argument: name for argument, name in pairs if name}, depth + 1
            )


def _bind_arguments(structure: Any, input_names: Sequence[str | None]) -> Iterator[Any]:
    offset = 0
    for key, leaf in _flatten_structure(structure):
        spec = leaf.type_spec_value
        count = spec.num_flat_components if leaf.HasField("type_spec_value") else 1
        state = spec.type_state.tuple_value.values
        parts = tuple(input_names[offset : offset + count])
        offset += count
        if spec.kind in _COMPOSITE_TYPES and len(parts) == count > 1 and None not in parts:
            yield key, _COMPOSITE_TYPES[spec.kind], parts, parse_shape(state[0].tensor_shape_value)
        elif count == 0:  # num_flat_components is unset, so later offsets are unknown
            return


def _flatten_structure(structure: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each tensor spec with its dictionary key, in the order of tf.nest.flatten."""
    children = [
        *(("", item) for item in (*structure.list_value.values, *structure.tuple_value.values)),
        *(
            (name, structure.dict_value.fields[name])
            for name in sorted(structure.dict_value.fields)
        ),
        *((pair.key, pair.value) for pair in structure.named_tuple_value.values),
    ]
    for name, child in children:
        yield from _flatten_structure(child, name)
    specs = ("tensor_spec_value", "bounded_tensor_spec_value", "type_spec_value")
    if any(map(structure.HasField, specs)):
        yield key, structure
