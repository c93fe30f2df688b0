"""Deterministic synthetic inputs for a signature, for warm-up, checks and benchmarks."""

import re
from math import prod
from typing import Any

import numpy as np

from inference_kit.tensors.dtypes import Array, DType
from inference_kit.tensors.ndarrays import Arrays
from inference_kit.tensors.signature import Composite, Shape, Signature, TensorSpec

_IMAGE_SIDE, _SEQUENCE_LENGTH = 224, 8  # for axes of variable size
_TEXT = "some text"


def generate_synthetic_inputs(
    signature: Signature, row_count: int = 1, image_file: bytes | None = None
) -> Arrays:
    """Return an array for each required input. String inputs for images get `image_file`."""
    inputs: Arrays = {}
    for composite in signature.composites.values():
        from inference_kit.tensors import composites

        lists = generate_nested_lists(composite, signature, row_count)
        inputs |= composites.convert_to_components(lists, composite, signature)
    for name, spec in signature.inputs.items():
        shape = resolve_shape(spec, row_count)
        if name == signature.example_input:
            from inference_kit.tensors import examples

            features, count = generate_features(signature, image_file), prod(shape)
            columns = {key: [value] * count for key, value in features.items()}
            inputs[name] = examples.build_examples(columns, signature.features, count).reshape(
                shape
            )
        elif name not in inputs and not spec.optional:
            inputs[name] = generate_values(name, spec.dtype, shape, image_file)
    return {
        name: np.asarray(array, signature.inputs[name].dtype.numpy)
        for name, array in inputs.items()
    }


def generate_features(signature: Signature, image_file: bytes | None = None) -> dict[str, Any]:
    """Return the features of one tf.Example, as nested lists or scalars."""
    return {
        name: generate_values(
            name, feature.dtype, (2,) if feature.shape is None else feature.shape, image_file
        ).tolist()
        for name, feature in signature.features.items()
    }


def generate_nested_lists(composite: Composite, signature: Signature, row_count: int = 1) -> Any:
    rank = len(composite.parts) if composite.kind == "ragged" else 2
    shape = _fill_variable_axes(composite.shape or (-1,) * rank, row_count, 2)
    return generate_values(composite.name, signature.inputs[composite.values].dtype, shape).tolist()


def generate_values(
    name: str, dtype: DType, shape: Shape, image_file: bytes | None = None
) -> Array:
    if dtype.is_string:
        is_image = image_file and is_image_file_name(name)
        return np.full(shape, np.array(image_file if is_image else _TEXT, object), object)
    if "mask" in name.lower():
        return np.ones(shape, dtype.numpy)
    generator = np.random.default_rng(list(name.encode(errors="replace")))
    if dtype.numpy.kind in "fc":
        # Multiples of 1/64 are exact in every float type, and short as text.
        return np.asarray(generator.integers(0, 64, shape) / 64, dtype.numpy)
    # 0 and 1 are valid indices of any embedding table.
    limit = 256 if dtype.name == "uint8" else 2
    return np.asarray(generator.integers(0, limit, shape), dtype.numpy)


def resolve_shape(spec: TensorSpec, row_count: int = 1) -> Shape:
    size = _IMAGE_SIDE if is_image_tensor(spec) else _SEQUENCE_LENGTH
    return _fill_variable_axes((-1,) if spec.shape is None else spec.shape, row_count, size)


def is_image_tensor(spec: TensorSpec) -> bool:
    """Whether `spec` is numeric, with the shape [batch, height, width, channels]."""
    shape = spec.shape or ()
    return len(shape) == 4 and shape[3] in (1, 3, 4) and not spec.dtype.is_string


def is_image_file_name(name: str) -> bool:
    """Whether a string input with this name probably takes encoded images."""
    return bool(re.search(r"image|img|jpe?g|png", name, re.I)) and "format" not in name


def _fill_variable_axes(shape: Shape, row_count: int, variable_size: int) -> Shape:
    return tuple(
        size if size >= 0 else variable_size if axis else row_count
        for axis, size in enumerate(shape)
    )
