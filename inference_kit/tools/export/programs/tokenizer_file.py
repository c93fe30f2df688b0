"""Writes a tokenizer.json that includes the settings of tokenizer_config.json."""

from collections.abc import Callable
from typing import Any

import transformers

from inference_kit.errors import UsageError


def convert_tokenizer(source_directory: str, output_path: str) -> None:
    """Build it from another tokenizer.json, a vocab.txt or a SentencePiece model."""
    tokenizer = load_pretrained(transformers.AutoTokenizer.from_pretrained, source_directory)
    save_tokenizer(tokenizer, output_path, tokenizer.padding_side)


def load_pretrained(load: Callable[[str], Any], source_directory: str) -> Any:
    try:
        return load(source_directory)
    except Exception as error:  # the libraries raise many exception types
        raise UsageError(
            f"Transformers {transformers.__version__} cannot load {source_directory}; a file may "
            f"be corrupt or missing. {type(error).__name__}: {str(error)[:600]}"
        ) from None


def save_tokenizer(tokenizer: Any, output_path: str, padding_side: str = "right") -> None:
    if not getattr(tokenizer, "is_fast", False):
        raise UsageError(
            f"{type(tokenizer).__name__} is implemented only in Python. The endpoint requires a "
            "tokenizer that the tokenizers library can load from a tokenizer.json."
        )
    backend = type(tokenizer.backend_tokenizer).from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_truncation()
    if tokenizer.pad_token is not None:
        backend.enable_padding(
            direction=padding_side, pad_id=tokenizer.pad_token_id, pad_token=tokenizer.pad_token
        )
    backend.save(output_path, pretty=False)
