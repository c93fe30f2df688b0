"""Classify and Regress: the methods that take tf.Example."""

from typing import Any

import numpy as np

from inference_kit.tools.local.embedded.servables import Servable
from inference_kit.tools.local.embedded.status import StatusError
from inference_kit.tools.local.embedded.tensors import Array


def run_classify(
    servable: Servable, signature_name: str, request_input: Any
) -> list[list[tuple[str, float]]]:
    """Return (label, score) for each class of each example."""
    example_count, outputs = _run_signature(
        servable, signature_name, request_input, "classification", {"classes", "scores"}
    )
    for name, output in outputs.items():
        if output.ndim != 2:
            raise StatusError(
                f"Expected Tensor shape: [batch_size num_classes] but got {_format_shape(output)}"
            )
        dtype, expected = (object, "DT_STRING") if name == "classes" else (np.float32, "DT_FLOAT")
        if output.dtype != dtype:
            raise StatusError(f"Expected {name} Tensor of {expected}. Got: {output.dtype}")
        if len(output) != example_count:
            raise StatusError(
                f"Expected {name} output batch size of {example_count}. Got: {len(output)}"
            )
    shape = next(iter(outputs.values())).shape
    classes = outputs.get("classes", np.full(shape, b"", object))
    scores = outputs.get("scores", np.zeros(shape, np.float32))
    if classes.shape != scores.shape:
        raise StatusError(
            "Tensors class and score should match in dim_size(1). "
            f"Got {classes.shape[1]} vs. {scores.shape[1]}"
        )
    return [
        [(label.decode(errors="replace"), score) for label, score in zip(*row, strict=True)]
        for row in zip(classes, scores, strict=True)
    ]


def run_regress(servable: Servable, signature_name: str, request_input: Any) -> Array:
    example_count, outputs = _run_signature(
        servable, signature_name, request_input, "regression", {"outputs"}
    )
    values = outputs["outputs"]
    if values.ndim == 0 or values.shape[1:] not in ((), (1,)):
        raise StatusError(
            "Expected output Tensor shape to be either [batch_size] or [batch_size, 1] "
            f"but got {_format_shape(values)}"
        )
    if len(values) != example_count:
        raise StatusError(
            f"Input batch size did not match output batch size: {example_count} vs. {len(values)}"
        )
    if values.dtype != np.float32:
        raise StatusError(f"Expected output Tensor of DT_FLOAT.  Got: {values.dtype}")
    return values.ravel()


def _run_signature(
    servable: Servable, signature_name: str, request_input: Any, task: str, aliases: set[str]
) -> tuple[int, dict[str, Array]]:
    signature = servable.signatures.get(signature_name)
    if signature is None:
        raise StatusError(f"No signature was found with the name: {signature_name}")
    if len(signature.inputs) != 1:
        raise StatusError("Expected one input Tensor.")
    if not 1 <= len(signature.outputs) <= len(aliases):
        raise StatusError(
            "Expected one output Tensor."
            if task == "regression"
            else f"Expected one or two output Tensors, found {len(signature.outputs)}"
        )
    if "inputs" not in signature.inputs:
        raise StatusError(f"No {task} inputs found in SignatureDef: {signature}")
    output_names = sorted(aliases.intersection(signature.outputs))
    if not output_names:
        raise StatusError(
            f"No regression outputs found in SignatureDef: {signature}"
            if task == "regression"
            else "Expected classification signature outputs to contain at least one of "
            f'"classes" or "scores". Signature was: {signature}'
        )
    records = _serialize_examples(request_input)
    return len(records), servable.predict(signature_name, {"inputs": records}, output_names)


def _serialize_examples(request_input: Any) -> Array:
    """Messages merge when concatenated, so an example's features override the context's."""
    with_context = request_input.example_list_with_context
    examples = request_input.example_list.examples or with_context.examples
    if not examples:
        raise StatusError("Input is empty.")
    context = with_context.context.SerializeToString()
    return np.array([context + example.SerializeToString() for example in examples], object)


def _format_shape(array: Array) -> str:
    return "[" + ",".join(map(str, array.shape)) + "]"
