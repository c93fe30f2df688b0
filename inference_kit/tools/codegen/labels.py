"""Generates the part of a script that names the classes."""

import json

from inference_kit.errors import UsageError
from inference_kit.tensors.signature import TensorSpec
from inference_kit.tools.codegen.context import (
    IMPORT_PATH,
    LINE_LENGTH,
    TemplateContext,
    format_literal,
)
from inference_kit.tools.codegen.label_files import read_labels

_READ_TEXT_FILE = (
    'labels = Path(__file__).with_name("labels.txt").read_text(encoding="utf-8-sig").splitlines()'
)
_READ_JSON_FILE = """\
labels = json.loads(Path(__file__).with_name("labels.json").read_bytes())
labels_by_class = {int(class_id): label for class_id, label in labels.items()}"""
_BACKGROUND_LABELS = ("background", "???", "n/a")


def count_labels(context: TemplateContext) -> int | None:
    """Return how many classes --labels or the configs name."""
    if path := context.settings.labels:
        labels = read_labels(path)
        return len(labels) if isinstance(labels, dict) else sum(map(bool, labels))
    return len(context.configs.labels) if context.configs else None


def add_label_list(context: TemplateContext, output: TensorSpec, class_count: int) -> None:
    """Define `labels`, a name for each class of `output`. `class_count` is -1 if unknown."""
    if path := context.settings.labels:
        labels = read_labels(path)
        if isinstance(labels, dict):
            if list(labels) != list(range(len(labels))):
                raise UsageError(
                    f"--labels {path} has {len(labels)} indices from {min(labels)} to "
                    f"{max(labels)}; expected 0 to {len(labels) - 1}, the positions in {output}. "
                    'If the numbers are part of the names, write a JSON list: ["1 star", ...].'
                )
            labels = list(labels.values())
        _add_list_source(context, _validate_count(context, labels, output, class_count))
    elif context.configs:
        labels = context.configs.labels
        if class_count not in (-1, len(labels)):
            raise UsageError(
                f"{context.configs.directory} names {len(labels)} labels in its config.json, and "
                f"the output is {output}. Pass the correct ones as --labels FILE."
            )
        _add_list_source(context, labels)


def add_label_map(
    context: TemplateContext, output: TensorSpec, class_count: int, default_first_class: int
) -> None:
    """Define `labels_by_class`, for an output that holds class IDs."""
    path, first_class = context.settings.labels, context.settings.first_class
    assert path
    labels = read_labels(path)
    if isinstance(labels, dict):
        if first_class is not None:
            raise UsageError(f"--labels {path} states its indices. Remove --first-class.")
        if max(labels) >= class_count > 0:
            raise UsageError(
                f"--labels {path} has the index {max(labels)}; expected 0 to {class_count - 1} "
                f"for the output {output}."
            )
        context.files["labels.json"] = json.dumps(labels, indent=1, ensure_ascii=False).encode()
        context.imports |= {"import json", IMPORT_PATH}
        context.variables["labels"] = _READ_JSON_FILE
        return
    labels = _validate_count(context, labels, output, class_count)
    if first_class is None:
        has_background = labels[0].lower().strip("_ ") in _BACKGROUND_LABELS
        first_class = 0 if has_background else default_first_class
        if class_count == -1:
            context.notes.append(
                f"The first label, {format_literal(labels[0])}, names class {first_class}. "
                "Pass --first-class to change that."
            )
    _add_list_source(context, labels)
    context.variables["labels"] += (
        f"\nlabels_by_class = dict(enumerate(labels, start={first_class}))"
    )


def _add_list_source(context: TemplateContext, labels: list[str]) -> None:
    source, text = f"labels = {format_literal(labels)}", "".join(f"{name}\n" for name in labels)
    if (context.settings.labels or len(source) > LINE_LENGTH) and text.splitlines() == labels:
        context.files["labels.txt"], source = text.encode(), _READ_TEXT_FILE
        context.imports.add(IMPORT_PATH)
    context.variables["labels"] = source


def _validate_count(
    context: TemplateContext, lines: list[str], output: TensorSpec, class_count: int
) -> list[str]:
    """Return the non-blank lines, if there is one for each class."""
    path, labels = context.settings.labels, list(filter(None, lines))
    if len(labels) != class_count and "" in lines and class_count in (-1, len(lines)):
        raise UsageError(
            f"Line {lines.index('') + 1} of --labels {path} is blank, and may or may not stand "
            "for a class. Name it or remove it."
        )
    if not labels or class_count not in (-1, len(labels)):
        is_off_by_one = abs(len(labels) - class_count) == 1
        raise UsageError(
            f"--labels {path} has {len(labels)} labels; expected one for each class of {output}."
            + " Does one of them include a background class?" * is_off_by_one
        )
    return labels
