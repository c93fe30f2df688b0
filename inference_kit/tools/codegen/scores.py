"""Generates the part of a script that converts an output to probabilities and ranks classes."""

from collections.abc import Callable

from inference_kit.errors import UsageError
from inference_kit.tensors.signature import TensorSpec
from inference_kit.tools.codegen import labels
from inference_kit.tools.codegen.context import (
    TemplateContext,
    fill_template,
    format_literal,
    indent_lines,
)
from inference_kit.tools.export.huggingface import tasks
from inference_kit.tools.signatures.logits import ScoreType, detect_score_type

DEFAULT_THRESHOLD = 0.5
_DEFAULT_TOP_K = 5


def add_classifier(context: TemplateContext) -> None:
    """Set `$ranking` and `$labels` for an output of shape [rows, classes]."""
    label_count = labels.count_labels(context)
    output = select_output(
        context,
        lambda shape: len(shape) == 2 and (shape[1] != 1 or label_count in (1, 2)),
        "[rows, classes], or [rows, 1] and two labels",
        is_preferred=lambda spec: count_classes(spec) == label_count,
    )
    add_ranking(context, output)
    context.keywords["postprocess"] = "postprocess"


def add_ranking(context: TemplateContext, output: TensorSpec, *extra_lines: str) -> None:
    """Set `$ranking` to a postprocess function. `extra_lines` may transform its `scores`."""
    settings, class_count = context.settings, count_classes(output)
    label_count = labels.count_labels(context)
    expression, is_sigmoid = format_probabilities(context, output, tasks.TEXT_CLASSIFIER)
    lines = [f"scores = {expression}", *extra_lines]
    is_binary = class_count == 1 and label_count == 2
    if is_binary:
        lines.append("scores = scores * [-1, 1] + [1, 0]  # the model scores the second class")
    labels.add_label_list(context, output, 2 if is_binary else class_count)
    flags = {"top_k": settings.top_k, "threshold": settings.threshold}
    is_multi_label = is_sigmoid and class_count != 1
    selection = {name: value for name, value in flags.items() if value is not None} or (
        {"threshold": DEFAULT_THRESHOLD} if is_multi_label else {"top_k": _DEFAULT_TOP_K}
    )
    variables = {
        "scores": indent_lines(lines),
        "selection": format_literal(selection),
        "labels": ", labels=labels" if label_count else "",
    }
    context.variables["ranking"] = fill_template("ranking", variables)
    context.keywords["parameters"] = '{"top_k": range(1, 100_001), "threshold": float}'


def list_outputs(context: TemplateContext) -> list[TensorSpec]:
    """Return the signature's outputs, restricted by --outputs."""
    names = context.settings.options.get("outputs") or context.signature.outputs
    return [spec for name, spec in context.signature.outputs.items() if name in names]


def select_output(
    context: TemplateContext,
    is_valid_shape: Callable[[tuple[int, ...]], bool],
    expected_shape: str,
    is_preferred: Callable[[TensorSpec], bool] = lambda spec: spec.name == "logits",
) -> TensorSpec:
    """Return the one float output with a valid shape. `is_preferred` decides among several."""
    outputs = list_outputs(context)
    candidates = [
        spec
        for spec in outputs
        if spec.dtype.numpy.kind == "f" and (spec.shape is None or is_valid_shape(spec.shape))
    ]
    candidates = list(filter(is_preferred, candidates)) or candidates
    if len(candidates) > 1:
        raise UsageError(
            f"Several outputs match: {', '.join(map(str, candidates))}. Select one with --outputs."
        )
    if not candidates:
        raise UsageError(
            f"This template needs a float output of shape {expected_shape}; the model returns "
            f"{', '.join(map(str, outputs))}. Use --template tensors or custom."
        )
    return candidates[0]


def format_probabilities(
    context: TemplateContext, output: TensorSpec, task: str
) -> tuple[str, bool]:
    """Return an expression for the probabilities, and whether they come from a sigmoid."""
    score_type = detect_score_type(context.model_directory, context.signature, output.name)
    activation = _select_activation(context, output, task, score_type)
    values = f"outputs[{format_literal(output.name)}]"
    is_sigmoid = activation == "sigmoid" or score_type is ScoreType.SIGMOID
    return values if activation == "none" else f"ik.{activation}({values})", is_sigmoid


def count_classes(output: TensorSpec) -> int:
    return output.shape[-1] if output.shape else -1


def _select_activation(
    context: TemplateContext, output: TensorSpec, task: str, score_type: ScoreType
) -> str:
    requested = context.settings.activation
    if score_type.is_probability and requested not in (None, "none"):
        raise UsageError(
            f"{output} holds probabilities already, so --activation {requested} would be applied "
            "twice. Remove the flag."
        )
    if requested or score_type.is_probability:
        return requested or "none"
    if score_type is ScoreType.UNKNOWN:
        context.notes.append(
            f"The graph does not show whether {output} holds logits, so its values are returned "
            "unchanged. If they are logits, pass --activation softmax or sigmoid."
        )
        return "none"
    if context.configs:
        return tasks.get_activation(context.configs, task)
    return "sigmoid" if count_classes(output) == 1 or task == tasks.RERANKER else "softmax"
