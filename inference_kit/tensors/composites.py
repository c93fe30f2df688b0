"""Converts nested lists to the component tensors of a ragged or sparse input."""

from typing import Any

import numpy as np

from inference_kit.errors import BadRequest, format_value
from inference_kit.tensors import nested
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.signature import Composite, Signature, format_shape


def convert_to_components(
    value: Any, composite: Composite, signature: Signature
) -> dict[str, Array]:
    shape_text = format_shape(composite.shape)
    label = f"The {composite.kind} input {format_value(composite.name)} ({shape_text})"
    lengths, leaves, types = nested.flatten_lists(value, label)
    flat = nested.make_flat_array(leaves, types, label, signature.inputs[composite.values].dtype)
    rank = len(lengths) if composite.shape is None else len(composite.shape)
    if composite.kind == "ragged":
        rank = max(rank, len(composite.parts))
    if not leaves:
        lengths += [[]] * (rank - len(lengths))
    if len(lengths) != rank or not rank:
        raise BadRequest(f"{label} takes lists nested {rank} deep, not {len(lengths)}.")
    make_parts = _make_ragged_parts if composite.kind == "ragged" else _make_sparse_parts
    return dict(zip(composite.parts, make_parts(flat, lengths, composite, label), strict=True))


def _make_ragged_parts(
    flat: Array, lengths: list[list[int]], composite: Composite, label: str
) -> list[Array]:
    depth = len(composite.parts)
    inner_shape = []
    for axis, sizes in enumerate(lengths[depth:], depth):
        if len(set(sizes)) > 1:
            raise BadRequest(f"{label} is not ragged on axis {axis}: send lists of one length.")
        inner_shape.append(sizes[0] if sizes else max((composite.shape or ())[axis], 0))
    splits = [np.cumsum([0, *sizes]) for sizes in lengths[1:depth]]
    return [flat.reshape(int(splits[-1][-1]), *inner_shape), *splits]


def _make_sparse_parts(
    flat: Array, lengths: list[list[int]], composite: Composite, label: str
) -> list[Array]:
    """Every value is an entry, including zeros, as in `RaggedTensor.to_sparse`."""
    max_sizes = [max(sizes, default=0) for sizes in lengths]
    declared = composite.shape or (-1,) * len(max_sizes)
    if any(0 <= limit < size for limit, size in zip(declared, max_sizes, strict=True)):
        raise BadRequest(f"{label} cannot hold lists of shape {max_sizes}.")
    return [nested.compute_indices(lengths), flat, np.maximum(max_sizes, declared)]
