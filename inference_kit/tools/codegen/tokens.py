"""Generates the part of a script that converts text to a model's token inputs."""

import json
from dataclasses import dataclass
from typing import Any

from inference_kit.errors import UsageError
from inference_kit.tensors.signature import Signature
from inference_kit.tfs.saved_model.records import read_independence_record, read_record
from inference_kit.tools.codegen.context import (
    IMPORT_PATH,
    TemplateContext,
    fill_template,
    format_keywords,
    format_literal,
    indent_lines,
)
from inference_kit.tools.export import transformers_export
from inference_kit.tools.export.huggingface import tasks, tokenizer
from inference_kit.tools.export.huggingface.architectures import ARCHITECTURES
from inference_kit.tools.export.huggingface.configs import (
    SENTENCE_CONFIGS,
    TOKENIZER_CONFIG,
    ModelConfigs,
)
from inference_kit.tools.files import read_text

_REQUIREMENT = "tokenizers>=1.0.1,<2"  # a major version changes the API that the script calls
_OFFSETS_REQUIREMENT = "tokenizers>=0.23,<1"  # 1.x returns no character offsets
_MAX_STRIDE = 128
# In these architectures, only masked attention combines positions.
_PADDING_INDEPENDENT_TYPES = {
    *ARCHITECTURES,
    *("albert", "deberta", "rembert", "roberta-prelayernorm", "roformer"),
}
# For a model with relative positions and no limit: attention memory is quadratic in the length.
_UNLIMITED_MODEL_MAX_TOKENS = 4096
_PAD_TOKENS = ("[PAD]", "[pad]", "<PAD>", "<pad>", "<|pad|>", "<|padding|>")
# The input names of Transformers, TF Hub and KerasHub, by the field of ik.tokenize that they take.
_INPUT_NAMES_BY_FIELD = {
    "ids": ("input_ids", "input_word_ids", "token_ids", "ids", "tokens"),
    "attention_mask": ("attention_mask", "input_mask", "padding_mask", "mask"),
    "type_ids": ("token_type_ids", "input_type_ids", "segment_ids", "type_ids"),
}
_SAVE_HINT = 'AutoTokenizer.from_pretrained(NAME).save_pretrained("tokenizer") writes one.'


@dataclass(frozen=True)
class _TokenizerFiles:
    document: dict[str, Any]  # tokenizer.json
    settings: dict[str, Any]  # tokenizer_config.json
    configs: ModelConfigs  # the model's, else those beside the tokenizer
    fixed_length: int | None  # the signature's token count

    def get_configured_length(self, is_sentence_model: bool = False) -> int | None:
        """Return the configs' limit, or without a config.json the tokenizer's own truncation."""
        truncation = {} if self.configs.model else self.document.get("truncation") or {}
        return tokenizer.get_max_length(self.configs, is_sentence_model) or truncation.get(
            "max_length"
        )


def get_token_field(name: str) -> str | None:
    """Return the field of ik.tokenize that an input named `name` takes."""
    fields = (field for field, names in _INPUT_NAMES_BY_FIELD.items() if name.lower() in names)
    return next(fields, None)


def map_input_fields(signature: Signature) -> dict[str, str]:
    """Return the field of ik.tokenize for each required input."""
    inputs = [spec for spec in signature.inputs.values() if not spec.optional]
    fields = {
        spec.name: "ids" if len(inputs) == 1 else get_token_field(spec.name) for spec in inputs
    }
    is_valid = all(not spec.dtype.is_string and len(spec.shape or (-1, -1)) == 2 for spec in inputs)
    if None in fields.values() or "ids" not in fields.values() or not is_valid:
        raise UsageError(
            "The text templates need numeric inputs of shape [rows, tokens] with names such as "
            "input_ids, attention_mask and token_type_ids; the model takes "
            f"{signature.describe_inputs()}. Use --template custom, or tensors for a model that "
            "takes strings."
        )
    return {name: str(field) for name, field in fields.items()}


def add_tokenizer(context: TemplateContext, request_inputs: str, task: str) -> None:
    """Set `$tokenizer`, which defines `tokenize_texts`. Long text is truncated or rejected."""
    files = _add_tokenizer_files(context, request_inputs)
    is_sentence_model = task in (tasks.EMBEDDINGS, tasks.RERANKER)
    configured_length = files.get_configured_length(is_sentence_model)
    default_length = (
        _UNLIMITED_MODEL_MAX_TOKENS if files.configs.model else tokenizer.DEFAULT_MAX_LENGTH
    )
    limit = context.settings.max_length or min(
        filter(None, (configured_length, files.fixed_length)), default=default_length
    )
    is_configured = files.document.get("truncation") or any(
        map(files.configs.read_config, SENTENCE_CONFIGS)
    )
    reference_truncates = is_sentence_model or (task == "text" and is_configured)
    arguments: dict[str, object] = {}
    classes, truncation = "Padding, Tokenizer", "None  # ik.tokenize rejects longer text"
    if context.settings.max_length or (reference_truncates and limit == configured_length):
        direction = ', direction="left"' if tokenizer.is_left_truncated(files.configs) else ""
        classes, truncation = f"{classes}, Truncation", f"Truncation(max_length={limit}{direction})"
    else:
        arguments["max_tokens"] = limit
    if files.settings.get("split_special_tokens"):
        arguments["encode_special_tokens"] = True
    context.imports.add(f"from tokenizers import {classes}")
    context.requirements.append(_REQUIREMENT)
    context.keywords["preprocess"] = "preprocess"
    variables = {
        "truncation": truncation,
        "arguments": ", ".join(["tokenizer", "texts", *format_keywords(arguments)]),
    }
    context.variables["tokenizer"] = fill_template("tokenizer", context.variables | variables)


def add_window_tokenizer(
    context: TemplateContext, request_inputs: str, max_window: int | None = None
) -> None:
    """Set `$tokenizer`, whose `tokenize_texts` covers long text in overlapping windows."""
    files, requested = _add_tokenizer_files(context, request_inputs), context.settings.max_length
    if (version := files.document.get("version", "1.0")) != "1.0":
        raise UsageError(
            f"{tokenizer.TOKENIZER_FILE} has format version {version!r}; expected '1.0', because "
            f"character offsets need {_OFFSETS_REQUIREMENT}. Save it with that version."
        )
    if requested and files.fixed_length not in (None, requested):
        raise UsageError(
            f"--max-length is {requested}; the model takes {files.fixed_length} tokens."
        )
    limit = files.get_configured_length() or tokenizer.DEFAULT_MAX_LENGTH
    window = requested or files.fixed_length or min(limit, max_window or limit)
    context.imports |= {"import os", "from tokenizers import Tokenizer"}
    context.requirements.append(_OFFSETS_REQUIREMENT)
    is_split = files.settings.get("split_special_tokens")
    variables = {
        "window": f"max_tokens={window}, stride={min(window // 2, _MAX_STRIDE)}",
        "special_tokens": "tokenizer.encode_special_tokens = True" if is_split else "",
    }
    context.variables["tokenizer"] = fill_template(
        "window-tokenizer", context.variables | variables
    )


def _add_tokenizer_files(context: TemplateContext, request_inputs: str) -> _TokenizerFiles:
    """Add tokenizer.json to the script, set `$padding` and `$inputs`, and check --max-length."""
    if context.configs:
        tokenizer.validate_tokenizer_config(context.configs)
    content, tokenizer_configs = _read_tokenizer(context)
    fields = map_input_fields(context.signature)
    shapes = (context.signature.inputs[name].shape for name in fields)
    files = _TokenizerFiles(
        _parse_tokenizer(content),
        tokenizer_configs.read_config(TOKENIZER_CONFIG),
        context.configs or tokenizer_configs,
        max((shape[1] for shape in shapes if shape and shape[1] > 0), default=None),
    )
    limits = (files.fixed_length, tokenizer.get_position_limit(files.configs))
    requested = context.settings.max_length or 0
    if requested > (limit := min(filter(None, limits), default=requested)):
        raise UsageError(f"--max-length is {requested}; the model takes at most {limit} tokens.")
    context.files[tokenizer.TOKENIZER_FILE] = content
    context.imports.add(IMPORT_PATH)
    context.keywords["request_inputs"] = request_inputs
    if _is_traced_export(context):
        context.options["group_by_length"] = True
    items = (f'{format_literal(name)}: tokens["{field}"],' for name, field in fields.items())
    padding = ", ".join(format_keywords(_get_padding(files)))
    context.variables |= {"inputs": indent_lines(items, 2), "padding": padding}
    return files


def _is_traced_export(context: TemplateContext) -> bool:
    """Return whether the kit traced this graph, from an architecture that ignores padding.

    A graph with an independence record needs no option.
    """
    directory, configs = context.model_directory, context.configs
    return bool(
        configs
        and configs.model.get("model_type") in _PADDING_INDEPENDENT_TYPES
        and context.settings.template != "text"  # which returns the padded positions too
        and read_record(directory, transformers_export.REFERENCE_FILE, "task")  # checks the hash
        and not read_independence_record(directory)
    )


def _read_tokenizer(context: TemplateContext) -> tuple[bytes, ModelConfigs]:
    """Return tokenizer.json, with tokenizer_config.json applied, and the configs beside it."""
    path = context.settings.tokenizer
    if path and not path.exists():
        raise UsageError(f"--tokenizer {path} does not exist; expected a file or a directory.")
    configs = ModelConfigs(path if path.is_dir() else path.parent) if path else context.configs
    if configs is None:
        raise UsageError(
            f"This template needs --tokenizer {tokenizer.TOKENIZER_FILE}. {_SAVE_HINT}"
        )
    if path and path.is_file() and path.name != tokenizer.TOKENIZER_FILE:
        return read_text(path).encode(), configs
    return transformers_export.build_tokenizer_json(configs, context.notes.append), configs


def _parse_tokenizer(content: bytes) -> dict[str, Any]:
    try:
        document = json.loads(content)
    except ValueError:
        document = None
    if not (isinstance(document, dict) and isinstance(document.get("model"), dict)):
        raise UsageError(
            f"--tokenizer is not a {tokenizer.TOKENIZER_FILE} of tokenizers. {_SAVE_HINT}"
        )
    return document


def _get_padding(files: _TokenizerFiles) -> dict[str, Any]:
    """Return the padding keywords. tokenizer_config.json overrides tokenizer.json."""
    document, saved = files.document, files.document.get("padding") or {}
    vocabulary = document["model"].get("vocab")
    ids = dict(vocabulary) if isinstance(vocabulary, dict) else {}
    ids |= {token["content"]: token["id"] for token in document.get("added_tokens") or ()}
    pad_token = files.settings.get("pad_token")
    pad_token = pad_token.get("content") if isinstance(pad_token, dict) else pad_token
    usual_id = next((ids[token] for token in _PAD_TOKENS if token in ids), 0)
    padding = {"pad_id": ids.get(pad_token, saved.get("pad_id", usual_id))}
    # A Hugging Face encoder numbers positions from the left, so left padding would shift them.
    direction = files.settings.get("padding_side") or saved.get("direction", "right")
    if direction.lower() == "left" and not files.configs.model:
        padding["direction"] = "left"
    return padding | ({"length": files.fixed_length} if files.fixed_length else {})
