"""Tokenizer settings from a model directory's configs."""

from typing import Any

from inference_kit.errors import format_value
from inference_kit.tools.export.huggingface.configs import (
    MODEL_CONFIG,
    SENTENCE_CONFIGS,
    SENTENCE_TRANSFORMERS_CONFIG,
    TOKENIZER_CONFIG,
    ModelConfigs,
    make_unsupported_error,
    read_json,
)

TOKENIZER_FILE = "tokenizer.json"
DEFAULT_MAX_LENGTH = 512
# The files from which Transformers can build a tokenizer.json.
VOCABULARIES = (
    *("vocab.txt", "vocab.json", "merges.txt"),
    *("sentencepiece.bpe.model", "sentencepiece.model", "spiece.model", "spm.model"),
)
_UNLIMITED_LENGTH = 1 << 30  # Transformers writes 1e30 for an unknown limit
# These model types number their positions from pad_token_id + 1.
_OFFSET_POSITION_TYPES = ("camembert", "mpnet", "roberta", "roberta-prelayernorm", "xlm-roberta")


def get_max_length(configs: ModelConfigs, is_sentence_model: bool = False) -> int | None:
    """Return the model's token limit, or None if it has none.

    Set `is_sentence_model` if the reference is Sentence Transformers. Without max_seq_length, it
    truncates at max_position_embeddings, even if the model has only relative positions.
    """
    tokenizer_config = configs.read_config(TOKENIZER_CONFIG)
    limits = [get_position_limit(configs)]
    if max_seq_length := _read_sentence_config(configs).get("max_seq_length"):
        limits.append(max_seq_length)
    else:
        limits.append(tokenizer_config.get("model_max_length") or tokenizer_config.get("max_len"))
        limits.append(configs.model.get("max_position_embeddings") if is_sentence_model else None)
    return min((int(n) for n in limits if n and 0 < n < _UNLIMITED_LENGTH), default=None)


def get_position_limit(configs: ModelConfigs) -> int | None:
    """Return the number of tokens that the position embeddings cover, or None if unlimited."""
    config = configs.model
    position_count = config.get("max_position_embeddings") or 0
    if position_count <= 0 or config.get("position_biased_input") is False:  # DeBERTa
        return None
    if config.get("model_type") in _OFFSET_POSITION_TYPES:
        return int(position_count) - get_padding_position(config) - 1
    return int(position_count)


def get_padding_position(config: dict[str, Any]) -> int:
    """Return the position ID of padding in a RoBERTa-style model. MPNet hard-codes it."""
    pad_token_id = config.get("pad_token_id")
    return 1 if pad_token_id is None or config["model_type"] == "mpnet" else int(pad_token_id)


def is_left_truncated(configs: ModelConfigs) -> bool:
    return bool(configs.read_config(TOKENIZER_CONFIG).get("truncation_side") == "left")


def is_lowercased(configs: ModelConfigs) -> bool:
    """Return whether Sentence Transformers lowercases the text before tokenization."""
    return bool(_read_sentence_config(configs).get("do_lower_case"))


def get_default_prompt(configs: ModelConfigs) -> str:
    """Return the prefix that Sentence Transformers adds to each text by default."""
    config = configs.read_config(SENTENCE_TRANSFORMERS_CONFIG)
    return str((config.get("prompts") or {}).get(config.get("default_prompt_name")) or "")


def get_prompts(configs: ModelConfigs) -> dict[str, str]:
    """Return the prompts that a request's prompt_name can select.

    The graph pools over all tokens, so there are none if pooling must exclude the prompt.
    """
    for class_name, directory in configs.modules:
        if class_name == "Pooling" and not read_json(directory / MODEL_CONFIG).get(
            "include_prompt", True
        ):
            return {}
    saved_prompts = configs.read_config(SENTENCE_TRANSFORMERS_CONFIG).get("prompts") or {}
    return {name: str(text or "") for name, text in saved_prompts.items()}


def validate_tokenizer_config(configs: ModelConfigs) -> None:
    config = _read_sentence_config(configs)
    for name in ("processing_kwargs", "query_length", "document_length", "query_expansion"):
        if config.get(name):
            raise make_unsupported_error(
                configs.model_directory, f"{name} {format_value(config[name])}"
            )


def _read_sentence_config(configs: ModelConfigs) -> dict[str, Any]:
    return next(filter(None, map(configs.read_config, SENTENCE_CONFIGS)), {})
