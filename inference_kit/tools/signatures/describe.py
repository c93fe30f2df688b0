"""Formats a signature as a text table, for `inspect` and for a generated script's docstring."""

from collections.abc import Sequence

from inference_kit.errors import format_value
from inference_kit.tensors.signature import Feature, Signature, TensorSpec, format_shape
from inference_kit.tensors.synthetic import is_image_tensor


def format_name(name: str) -> str:
    """Quote `name` if it is empty or contains spaces or control characters."""
    return name if name and name.isprintable() and " " not in name else repr(name)


def format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def format_signature(signature: Signature) -> list[str]:
    rows = [
        _format_row("input", spec, _describe_input(spec, signature))
        for spec in signature.inputs.values()
    ]
    for composite in signature.composites.values():
        dtype = signature.inputs[composite.values].dtype
        cells = (format_name(composite.name), dtype.name, format_shape(composite.shape))
        rows.append((composite.kind, *cells, "send nested lists"))
    for feature in signature.features.values():
        shape = "any length" if feature.shape is None else format_shape(feature.shape)
        cells = (format_name(feature.name), feature.dtype.name, shape)
        rows.append(("feature", *cells, _describe_feature(feature)))
    rows += [_format_row("output", spec, "") for spec in signature.outputs.values()]
    return format_table(rows)


def has_float_image_input(signature: Signature) -> bool:
    specs = signature.inputs.values()
    return any(is_image_tensor(spec) and spec.dtype.numpy.kind == "f" for spec in specs)


def _format_row(role: str, spec: TensorSpec, description: str) -> tuple[str, ...]:
    shape = "any shape" if spec.shape is None else format_shape(spec.shape)
    return role, format_name(spec.name), spec.dtype.name, shape, description


def _describe_input(spec: TensorSpec, signature: Signature) -> str:
    if spec.name == signature.example_input:
        return "serialized tf.Example"
    for composite in signature.composites.values():
        if spec.name in composite.parts:
            return f"part of {composite.kind} {format_name(composite.name)}"
    return "optional" if spec.optional else ""


def _describe_feature(feature: Feature) -> str:
    if feature.required:
        return "required"
    return "optional" if feature.default is None else f"default {format_value(feature.default)}"
