"""Selects a template for a model, and renders it."""

import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inference_kit.errors import UsageError, format_names, format_value
from inference_kit.options import Options
from inference_kit.tensors.signature import DEFAULT_SIGNATURE, Signature
from inference_kit.tfs.saved_model.reader import read_signatures
from inference_kit.tools.codegen import audio, image_tasks, text_tasks
from inference_kit.tools.codegen.context import TemplateContext, fill_template, format_keywords
from inference_kit.tools.codegen.settings import FIELDS_BY_TEMPLATE, ScriptSettings
from inference_kit.tools.export.huggingface import configs, tasks
from inference_kit.tools.signatures.describe import format_signature, has_float_image_input

SCRIPT_NAME = "inference.py"
_MAX_DOCSTRING_LINES = 40
_MAX_INLINE_KEYWORD_CHARACTERS = 72
# The templates that serve a single signature.
_CONFIGURE_BY_TEMPLATE: dict[str, Callable[[TemplateContext], None]] = {
    "image-classifier": image_tasks.configure_image_classifier,
    "image-embeddings": image_tasks.configure_image_processor,
    "detection": image_tasks.configure_detection,
    "segmentation": image_tasks.configure_segmentation,
    "audio": audio.configure_audio,
    "text": text_tasks.configure_text,
    "text-classifier": text_tasks.configure_text_classifier,
    "token-classifier": text_tasks.configure_token_classifier,
    "question-answering": text_tasks.configure_question_answering,
    "embeddings": text_tasks.configure_embeddings,
    "reranker": text_tasks.configure_reranker,
}

type Models = Mapping[str, Mapping[int, Path]]
type SignaturesByModel = Mapping[str, Mapping[str, Signature]]


@dataclass(frozen=True)
class RenderedScript:
    files: dict[str, bytes]  # the script, and the data files that it reads
    requirements: tuple[str, ...]  # in addition to the kit's
    notes: tuple[str, ...]


def render_script(models: Models, settings: ScriptSettings, root: Path) -> RenderedScript:
    """Generate the script and its files. Hugging Face configs are searched for under `root`."""
    served = _select_signatures(models, settings.options)
    versions = models[next(iter(served))]
    model_directory = versions[settings.options.get("version", max(versions))]
    model_configs = (
        configs.find_saved_model_configs(model_directory, root) if len(served) == 1 else None
    )
    template = _select_template(settings, model_configs)
    _reject_unused_flags(settings, template)
    configure = _CONFIGURE_BY_TEMPLATE.get(template)
    signature = _get_single_signature(served) if configure else Signature("", {}, {})
    context = TemplateContext(settings, model_directory, signature, model_configs)
    if configure:
        configure(context)
    options = {**context.options, **settings.options}
    Options(**options)  # raises UsageError now, not when the endpoint starts
    keywords = [f"{name}={source}" for name, source in context.keywords.items()]
    variables = {
        "labels": "",
        "signature": _format_signatures(served),
        "imports": _format_imports(context.imports),
        "keywords": _format_arguments(keywords + format_keywords(options)),
    }
    script = _normalize_blank_lines(fill_template(template, variables | context.variables))
    return RenderedScript(
        {SCRIPT_NAME: script.encode(), **context.files},
        tuple(context.requirements),
        (*context.notes, *_generate_notes(served, options)),
    )


def _select_template(settings: ScriptSettings, model_configs: configs.ModelConfigs | None) -> str:
    """Select by --template, else by the other flags, else by the configs."""
    if settings.template == "text" or (settings.tokenizer and not settings.template):
        return "text-classifier" if settings.has_ranking_flags else "text"
    if settings.template:
        return settings.template
    if settings.sample_rate or settings.box_format:
        return "audio" if settings.sample_rate else "detection"
    if model_configs:
        return tasks.detect_task(model_configs)
    return "image-classifier" if settings.has_ranking_flags else "tensors"


def _reject_unused_flags(settings: ScriptSettings, template: str) -> None:
    for field in vars(settings):
        templates = [name for name, fields in FIELDS_BY_TEMPLATE.items() if field in fields]
        if getattr(settings, field) is not None and templates and template not in templates:
            raise UsageError(
                f"--{field.replace('_', '-')} has no effect on the template {template}. It "
                f"applies to --template {', '.join(templates)}."
            )


def _select_signatures(models: Models, options: Mapping[str, Any]) -> SignaturesByModel:
    """Return the signatures that match the options. A name that matches nothing is an error."""
    model_name, version, name = (options.get(key) for key in ("model", "version", "signature"))
    _require_choice("--model-name", model_name, models)
    if model_name is not None:
        models = {model_name: models[model_name]}
    _require_choice("--model-version", version, set().union(*models.values()))
    served = {
        model: read_signatures(versions[max(versions) if version is None else version])
        for model, versions in models.items()
        if version is None or version in versions
    }
    _require_choice("--signature", name, set().union(*served.values()))
    if name is not None:
        served = {model: {name: served[model][name]} for model in served if name in served[model]}
    outputs = set().union(*(signature.outputs for signature in _list_signatures(served)))
    for output in options.get("outputs", ()):
        _require_choice("--outputs", output or "", outputs)
    return served


def _list_signatures(served: SignaturesByModel) -> list[Signature]:
    return [signature for signatures in served.values() for signature in signatures.values()]


def _require_choice(flag: str, value: object, choices: Collection[object]) -> None:
    if value is not None and value not in choices:
        raise UsageError(
            f"{flag} {format_value(value)} matches nothing. Choose from {format_names(choices)}."
        )


def _get_single_signature(served: SignaturesByModel) -> Signature:
    if len(served) > 1:
        raise UsageError(
            f"This template serves one model. Pass --model-name: {format_names(served)}."
        )
    (signatures,) = served.values()
    if len(signatures) != 1 and DEFAULT_SIGNATURE not in signatures:
        raise UsageError(
            f"This template serves one signature. Pass --signature: {format_names(signatures)}."
        )
    return signatures.get(DEFAULT_SIGNATURE) or next(iter(signatures.values()))


def _generate_notes(served: SignaturesByModel, options: Mapping[str, Any]) -> Iterator[str]:
    if len(served) > 1:
        yield (
            f"There are {len(served)} models and no --model-name, so each request must select one "
            "with the custom attribute tfs-model-name."
        )
    if "pixels" not in options and any(map(has_float_image_input, _list_signatures(served))):
        yield (
            "The model takes float pixels of an unknown scale. It accepts arrays, and rejects "
            "image files until you pass --pixels."
        )


def _format_signatures(served: SignaturesByModel) -> str:
    """Return the signatures as text that is safe inside a docstring."""
    lines = []
    for model, signatures in served.items():
        for name, signature in signatures.items():
            lines += ["", f"Model {model!r}, signature {name!r}:", *format_signature(signature)]
    if len(lines) > _MAX_DOCSTRING_LINES:
        lines[_MAX_DOCSTRING_LINES:] = ["... `inference-kit inspect` shows the rest."]
    return "\n".join(lines[1:]).replace("\\", "\\\\").replace('"""', '\\"\\"\\"')


def _format_imports(statements: Iterable[str]) -> str:
    """Group imports as isort does: the standard library, third-party packages, the kit."""
    standard, third_party = list[str](), list[str]()
    for statement in sorted(statements, key=lambda line: (line.startswith("from"), line.lower())):
        is_standard = statement.split()[1] in sys.stdlib_module_names
        (standard if is_standard else third_party).append(statement)
    groups = (standard, third_party, ["import inference_kit as ik"])
    return "\n\n".join("\n".join(group) for group in groups if group)


def _format_arguments(arguments: list[str]) -> str:
    if len(line := ", ".join(arguments)) <= _MAX_INLINE_KEYWORD_CHARACTERS:
        return line
    return "\n" + "".join(f"    {argument},\n" for argument in arguments)


def _normalize_blank_lines(source: str) -> str:
    """Remove the gaps that empty variables leave: two blank lines around a function, else one."""
    source = re.sub(r"\n{2,}(?=def )", "\n\n\n", re.sub(r"\n{3,}", "\n\n", source))
    return re.sub(r"(?m)^( {4}.*\n)\n(?=handler = )", r"\1\n\n", source) + "\n"
