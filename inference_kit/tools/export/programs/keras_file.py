"""Exports a .keras or .h5 file as a SavedModel, and compares the export with the Keras model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from inference_kit.errors import UsageError, format_value
from inference_kit.tools.export.programs import graphs
from inference_kit.tools.export.programs.keras_lambdas import PythonVersionError
from inference_kit.tools.export.programs.keras_loading import load_model

# The SavedModel format does not order outputs. tfs/saved_model/reader.py reads this file.
_OUTPUT_ORDER_FILE = "assets.extra/inference-kit-outputs.json"
_SAMPLE_ROW_COUNT = 3
_SAMPLE_AXIS_SIZE = 32  # for an axis of unknown size


def export_model(
    path: str,
    output_directory: str,
    trust_code: bool,
    custom_objects: str | None,
    other_python_versions: list[str],
) -> str | None:
    """Export the model, or return the one of `other_python_versions` that its bytecode needs."""
    graphs.disable_xla()
    try:
        model = load_model(path, trust_code, custom_objects)
    except PythonVersionError as error:
        if error.version in other_python_versions:
            return error.version
        raise
    structure, specs = _get_input_specs(model, path)
    output_names: list[str] = []

    def call_model(inputs: graphs.Tensors) -> graphs.Tensors:
        nested_inputs = tf.nest.pack_sequence_as(structure, [inputs[name] for name in specs])
        outputs = _get_named_outputs(model, model(nested_inputs, training=False))
        output_names[:] = outputs
        return outputs

    graphs.save_signature(call_model, specs, output_directory, _find_lookup_tables(model))
    if len(output_names) > 1:
        (order_path := Path(output_directory, _OUTPUT_ORDER_FILE)).parent.mkdir(exist_ok=True)
        order_path.write_text(json.dumps({"outputs": {graphs.SIGNATURE: output_names}}) + "\n")
    samples = {name: _generate_sample(*spec) for name, spec in specs.items()}
    try:
        first, second = (call_model(tf.nest.map_structure(tf.constant, samples)) for _ in range(2))
    except (tf.errors.OpError, ValueError):
        return None  # the model accepts only real data, such as encoded images
    expected = {name: first[name] for name in first if np.array_equal(first[name], second[name])}
    graphs.verify_export(output_directory, samples, expected, Path(path).name)
    return None


def _get_input_specs(model: Any, path: str) -> tuple[Any, dict[str, tuple[list[int | None], Any]]]:
    """Return the nested structure of the inputs, and (shape, dtype) by name in flattened order."""
    if not getattr(model, "inputs", None):
        raise UsageError(
            f"{path} does not declare its inputs. Start the model with a keras.Input, or call it "
            'once and export it with model.export("export/1").'
        )
    functional = getattr(model, "_functional", None) or model  # a Sequential wraps one
    structure = functional.input
    tensors = tf.nest.flatten(structure)
    names = [tensor._keras_history[0].name for tensor in tensors]
    if isinstance(structure, Mapping) and len(structure) == len(tensors):
        names = sorted(structure)  # the order of tf.nest.flatten
    for name, tensor in zip(names, tensors, strict=True):
        if type(tensor).__name__.startswith(("Sparse", "Ragged")) or any(
            getattr(tensor, attribute, False) for attribute in ("sparse", "ragged")
        ):
            raise UsageError(
                f"The input {format_value(name)} of {path} is sparse or ragged, which the "
                "exporter does "
                'not support. Export the model with model.export("export/1").'
            )
    # A stateful layer has one state per row, so its batch size is fixed.
    is_stateful = any(getattr(layer, "stateful", False) for layer in model._flatten_layers())
    return structure, {
        name: ([tensor.shape[0] if is_stateful else None, *tensor.shape[1:]], tensor.dtype)
        for name, tensor in zip(names, tensors, strict=True)
    }


def _get_named_outputs(model: Any, outputs: Any) -> graphs.Tensors:
    """Return the output tensors by name, in the model's order."""
    tensors = tf.nest.flatten(outputs)
    names = list(getattr(model, "output_names", None) or ())
    if isinstance(outputs, Mapping) and len(outputs) == len(tensors):
        names, tensors = list(outputs), tf.nest.flatten(list(outputs.values()))
    elif len(set(names)) != len(tensors):
        names = [f"output_{index}" for index in range(len(tensors))]
    return {
        name: tf.cast(tensor, tf.float32) if tensor.dtype == tf.bfloat16 else tensor
        for name, tensor in zip(names, tensors, strict=True)
    }


def _find_lookup_tables(model: Any) -> list[Any]:
    """Return the resources of lookup layers, which the SavedModel must track."""
    resource_type = tf.saved_model.experimental.TrackableResource
    values = (value for layer in model._flatten_layers() for value in vars(layer).values())
    return [value for value in values if isinstance(value, resource_type)]


def _generate_sample(shape: list[int | None], dtype: Any) -> Any:
    sizes = [shape[0] or _SAMPLE_ROW_COUNT, *(size or _SAMPLE_AXIS_SIZE for size in shape[1:])]
    if dtype == "string":
        return np.full(sizes, "text", object)
    values = np.random.default_rng(0).uniform(0, 2, sizes)
    return values.astype(tf.as_dtype(dtype).as_numpy_dtype)
