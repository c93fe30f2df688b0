"""Tokenizes texts into padded arrays, within the request's memory limit."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from inference_kit.errors import BadRequest, UsageError
from inference_kit.pipeline.request import request
from inference_kit.runtime import budget, threads
from inference_kit.runtime.scope import check_deadline
from inference_kit.tensors.dtypes import Array

_FIELDS = ("ids", "type_ids", "attention_mask")
_SPAN_FIELDS = ("sequence_ids", "word_ids", "is_subword", "starts", "ends")  # -1 if not text
_MASK, _SEQUENCE_IDS = 2, 3  # indices in an array of [fields, tokens]
_BYTES_PER_CHARACTER = 750  # worst case inside the tokenizer, which truncates only at the end
_MAX_INLINE_CHARACTERS = 20_000  # about 10 ms on the event loop

type Text = str | tuple[str, str]


def tokenize(
    tokenizer: Any,
    texts: Sequence[Text],
    spans: bool = False,
    *,
    max_tokens: int | None = None,
    stride: int | None = None,
    **encode_options: Any,
) -> dict[str, Array]:
    """Return `ids`, `type_ids` and `attention_mask`, each [rows, tokens], for texts or pairs.

    `tokenizer` is a CompiledTokenizer of tokenizers 1.x or a Tokenizer of 0.x, and pads and
    truncates as it is configured. `spans` adds the character offsets `starts` and `ends`. A text
    above `max_tokens` rejects its request row; with `stride` it becomes windows that overlap by
    `stride` tokens, and `text_indices` gives each window's text.
    """
    if (spans or stride is not None) and not (spans and hasattr(tokenizer, "enable_padding")):
        raise UsageError("stride needs spans=True, which needs tokenizers<1: 1.x has no offsets.")
    sizes = [len(text) if isinstance(text, str) else sum(map(len, text)) for text in texts]

    def encode_texts() -> Iterator[tuple[int, Array]]:
        # One at a time, as the library's padding takes 100 bytes a token; the longest first, so
        # that the memory limit is reached early.
        for index in sorted(range(len(texts)), key=sizes.__getitem__, reverse=True):
            check_deadline()
            (encoding,) = tokenizer.encode_batch([texts[index]], **encode_options)
            row = np.array([getattr(encoding, name) for name in _FIELDS], np.int32)
            if spans:
                row = np.vstack([row, _get_span_fields(tokenizer, encoding, texts[index])])
            yield from ((index, window) for window in _limit_row(row, index, max_tokens, stride))

    arguments = tokenizer, encode_texts(), len(texts), _FIELDS + _SPAN_FIELDS * spans
    is_small = sum(sizes) + 20 * len(sizes) <= _MAX_INLINE_CHARACTERS
    size = max(sizes, default=0)
    with budget.borrow_memory(
        _BYTES_PER_CHARACTER * size, f"Tokenizing {size:,} characters at once"
    ):
        return _pad_rows(*arguments) if is_small else threads.run_blocking(_pad_rows, *arguments)


def _get_span_fields(tokenizer: Any, encoding: Any, text: Text) -> Array:
    """Return _SPAN_FIELDS. `is_subword` follows Transformers' token classification pipeline."""
    starts, ends = np.reshape(encoding.offsets, (-1, 2)).T
    sequence_ids, word_ids = np.array([encoding.sequence_ids, encoding.word_ids], float)
    if getattr(tokenizer.model, "continuing_subword_prefix", None):
        is_subword = np.diff(word_ids, prepend=-1) == 0
    else:  # the vocabulary does not mark subwords, so only a space starts a word
        unknown_ids = [tokenizer.token_to_id(token) for token in ("<unk>", "[UNK]")]
        follows_space = [not start or " " in text[start - 1 : start + 1] for start in starts]
        is_subword = ~np.logical_or(follows_space, np.isin(encoding.ids, unknown_ids))
    fields = [sequence_ids, word_ids, is_subword, starts, ends]
    return np.where(encoding.special_tokens_mask, -1, fields).astype(np.int32)


def _limit_row(row: Array, index: int, limit: int | None, stride: int | None) -> Iterator[Array]:
    """Yield `row`, or windows over its last sequence that each repeat all the other tokens."""
    if limit is None or (token_count := int(row[_MASK].sum())) <= limit:
        yield row
    elif stride is None:
        reason = f"The text has {token_count:,} tokens; the model's limit is {limit:,}."
        request().reject([index], f"{reason} Shorten it, or package with --max-length to truncate.")
        yield row[:, :limit]
    else:
        positions = np.flatnonzero(row[_SEQUENCE_IDS] == row[_SEQUENCE_IDS].max())
        prefix, sequence, suffix = np.split(row, [positions[0], positions[-1] + 1], axis=1)
        if (capacity := limit - prefix.shape[1] - suffix.shape[1]) <= stride:
            raise BadRequest(
                f"Row {index}: the first text (the question) leaves {max(capacity, 0)} tokens of a "
                f"window of {limit}; expected more than stride={stride}. Shorten it."
            )
        for start in range(0, len(positions) - stride, capacity - stride):
            yield np.hstack([prefix, sequence[:, start : start + capacity], suffix])


def _pad_rows(
    tokenizer: Any, rows: Iterator[tuple[int, Array]], text_count: int, names: tuple[str, ...]
) -> dict[str, Array]:
    indexed_rows, width, reserved_bytes = [], 0, 0
    description = f"The tokens of {text_count:,} texts, padded to the longest,"
    for index, row in rows:
        indexed_rows.append((index, row))
        width = max(width, row.shape[1])
        byte_count = max(text_count, len(indexed_rows)) * (300 + 8 * len(names) * width)
        budget.reserve_memory(byte_count - reserved_bytes, description)
        reserved_bytes = byte_count
    indexed_rows.sort(key=lambda indexed_row: indexed_row[0])
    # A CompiledTokenizer does not expose its padding settings, so observe them on a padded text.
    token = tokenizer.id_to_token(0) or "a"
    padded, _ = tokenizer.encode_batch([token, (token, token)])
    arrays = np.full((len(names), len(indexed_rows), width), -1, np.int32)
    mask = padded.attention_mask
    for array, name in zip(arrays, _FIELDS, strict=False):
        array[:] = getattr(padded, name)[mask.index(0)] if 0 in mask else 0
    for row_index, (_, row) in enumerate(indexed_rows):
        start = width - row.shape[1] if mask[:1] == [0] else 0
        arrays[:, row_index, start : start + row.shape[1]] = row
    tokens = dict(zip(names, arrays, strict=True))
    text_indices = np.array([index for index, _ in indexed_rows], np.int32)
    return tokens | {"text_indices": text_indices} if "starts" in tokens else tokens
