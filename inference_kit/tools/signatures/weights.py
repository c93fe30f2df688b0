"""Counts the weights that a graph's dense layers read in every call."""

from math import prod

from inference_kit.tfs.saved_model.graph import (
    CALL_OPERATIONS,
    Body,
    MetaGraph,
    get_output_shapes,
    get_producer_name,
    parse_attribute,
)


def count_dense_weights(graph: MetaGraph) -> int:
    """Return the largest total size of MatMul weights in one function. Embeddings do not count."""
    bodies: list[Body] = [graph.main]
    visited_names, max_count = set(), 0
    for body in bodies:
        count = 0
        for node in body.nodes.values():
            if node.op == "MatMul" and (
                weights := body.nodes.get(get_producer_name(node.input[1]))
            ):
                shapes = get_output_shapes(weights)[:1]
                count += sum(prod(shape) for shape in shapes if shape and min(shape) > 0)
            elif node.op in CALL_OPERATIONS:
                name = parse_attribute(node, "f").func.name
                if name not in visited_names and (function := graph.get_function(name)):
                    visited_names.add(name)
                    bodies.append(function)
        max_count = max(max_count, count)
    return max_count
