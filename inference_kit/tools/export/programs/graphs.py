"""Writes a SavedModel that TF Serving can run, and compares it with the source model."""

from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from inference_kit.errors import UsageError
from inference_kit.tools.comparison import compare_outputs

SIGNATURE = "serving_default"

Tensors = Mapping[str, Any]


def disable_xla() -> None:
    """Patch TensorFlow so that Keras traces no XLA call. Call it before importing Keras.

    TF Serving cannot run XLA on a CPU, and Keras requests it for grouped convolutions.
    """
    function, convolution = tf.function, tf.nn.convolution

    def make_function(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{**kwargs, "jit_compile": False})

    def apply_convolution(input: Any, filters: Any, *args: Any, **kwargs: Any) -> Any:
        # TF Serving fuses a convolution with its bias, and the fused kernel has no groups.
        is_channels_first = str(kwargs.get("data_format")).startswith("NC")
        channel_count = input.shape[1 if is_channels_first else -1]
        group_count = channel_count // filters.shape[-2] if channel_count else 1
        if group_count == 1 or is_channels_first:
            return convolution(input, filters, *args, **kwargs)
        if group_count == channel_count and len(filters.shape) == 4:
            return _apply_depthwise_convolution(input, filters, *args, **kwargs)
        groups = (tf.split(tensor, group_count, -1) for tensor in (input, filters))
        outputs = [convolution(*group, *args, **kwargs) for group in zip(*groups, strict=True)]
        return tf.concat(outputs, -1)

    for name in ("tensorflow", "tensorflow.compat.v2"):  # as Keras 3 and Keras 2 import it
        module: Any = import_module(name)
        module.function, module.nn.convolution = make_function, apply_convolution


def _apply_depthwise_convolution(
    input: Any, filters: Any, strides: Any, padding: Any, dilations: Any = None, **_: Any
) -> Any:
    kernel = tf.reshape(filters, [*filters.shape[:2], input.shape[-1], -1])
    strides = [1, *np.broadcast_to(strides, 2).tolist(), 1]
    return tf.nn.depthwise_conv2d(input, kernel, strides, padding, dilations=dilations)


def save_signature(
    call_model: Callable[[Tensors], Tensors],
    specs: Mapping[str, Any],
    directory: str,
    tables: Any = (),
    autograph: bool = True,
) -> None:
    """Save `call_model` as the only signature. `specs` maps each input name to (shape, dtype)."""
    # TensorFlow would rename an input such as "Model Year", which a CSV header must still match.
    names = {_make_identifier(name, index): name for index, name in enumerate(specs)}
    function = tf.function(
        lambda **inputs: dict(call_model({names[key]: value for key, value in inputs.items()})),
        autograph=autograph,
    ).get_concrete_function(
        **{key: tf.TensorSpec(*specs[name], key) for key, name in names.items()}
    )
    root = tf.Module()
    root.weights, root.tables = list(function.variables), list(tables)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(root, directory, {SIGNATURE: function}, options)
    _rename_inputs(Path(directory), {key: name for key, name in names.items() if key != name})


def _make_identifier(name: str, index: int) -> str:
    is_valid = name.isascii() and name.isidentifier() and name.islower() and name[0] != "_"
    return name if is_valid else f"renamed_input_{index}"


def _rename_inputs(directory: Path, names: Mapping[str, str]) -> None:
    if not names:
        return
    path = directory / "saved_model.pb"
    model = SavedModel.FromString(path.read_bytes())
    inputs = model.meta_graphs[0].signature_def[SIGNATURE].inputs
    for key, name in names.items():
        inputs[name].CopyFrom(inputs[key])
        del inputs[key]
    path.write_bytes(model.SerializeToString(deterministic=True))
    (directory / "fingerprint.pb").unlink(missing_ok=True)  # it no longer matches


def load_reference_tensors(path: str) -> tuple[Tensors, Tensors]:
    """Return the inputs and expected outputs that `pipelines.record_predictions` saved."""
    inputs = dict(np.load(path))
    output_names = [name for name in inputs if name.endswith(("logits", "embeddings"))]
    return inputs, {name: inputs.pop(name) for name in output_names}


def infer_input_specs(inputs: Tensors) -> dict[str, Any]:
    """Return specs with a dynamic batch axis, and a dynamic token axis for text."""
    return {
        name: ([None, None] if array.ndim == 2 else [None, *array.shape[1:]], array.dtype)
        for name, array in inputs.items()
    }


def verify_export(
    directory: str,
    inputs: Tensors,
    expected: Tensors,
    model_name: str,
    tolerance: float | None = None,
) -> None:
    """Load the export as TF Serving does, and reject it unless it returns `expected`.

    A NaN in `expected` marks padding and matches any value. `tolerance` is both rtol and atol.
    """
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], directory)
        signature = meta_graph.signature_def[SIGNATURE]
        try:
            actual = session.run(
                {name: signature.outputs[name].name for name in expected},
                {spec.name: inputs[name] for name, spec in signature.inputs.items()},
            )
        except tf.errors.OpError as error:
            raise UsageError(
                f"The exported graph of {model_name} does not run: {error.message[-600:]}"
            ) from None
    expected = {name: np.asarray(values) for name, values in expected.items()}
    for name, values in expected.items():
        if values.dtype.kind == "f" and values.shape == np.shape(actual[name]):
            actual[name] = np.where(np.isnan(values), values, actual[name])
    if mismatch := compare_outputs(actual, expected, tolerance, tolerance):
        raise UsageError(
            f"The export of {model_name} differs from the source model and was discarded: "
            f"{mismatch}."
        )
