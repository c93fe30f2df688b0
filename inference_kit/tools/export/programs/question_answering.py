"""The reference for extractive question answering.

Transformers 5 has no question-answering pipeline. This module returns what that of Transformers
4.57 returns with its defaults, and shares no code with the endpoint's implementation.
"""

from typing import Any

import torch

_MAX_WINDOW_TOKENS = 384
_MAX_STRIDE_TOKENS = 128
_MAX_ANSWER_TOKENS = 15
_SPANS_PER_WINDOW = 12
_CONTEXT_SEQUENCE = 1


def get_stride(window_tokens: int) -> int:
    """Return the number of tokens by which consecutive windows overlap."""
    return min(window_tokens // 2, _MAX_STRIDE_TOKENS)


def find_answer(model: Any, tokenizer: Any, question: str, context: str) -> dict[str, Any]:
    window_tokens = min(tokenizer.model_max_length, _MAX_WINDOW_TOKENS)
    windows = tokenizer(
        question,
        context,
        truncation="only_second",
        max_length=window_tokens,
        stride=get_stride(window_tokens),
        return_overflowing_tokens=True,
    )
    answers: dict[str, dict[str, Any]] = {}
    for index, encoding in enumerate(windows.encodings):
        inputs = {
            name: torch.tensor([windows[name][index]]) for name in tokenizer.model_input_names
        }
        for first, last, score in _find_best_spans(model(**inputs), encoding, tokenizer):
            start, _ = encoding.word_to_chars(encoding.word_ids[first], _CONTEXT_SEQUENCE)
            _, end = encoding.word_to_chars(encoding.word_ids[last], _CONTEXT_SEQUENCE)
            answer = {"answer": context[start:end], "score": 0.0, "start": start, "end": end}
            answers.setdefault(context[start:end].lower(), answer)["score"] += score
    empty_answer = {"answer": "", "score": 0.0, "start": 0, "end": 0}
    return max(answers.values(), key=lambda answer: answer["score"], default=empty_answer)


def _find_best_spans(outputs: Any, encoding: Any, tokenizer: Any) -> list[tuple[int, int, float]]:
    """Return the first token, last token and probability of a window's best spans."""
    is_context = torch.tensor([sequence == _CONTEXT_SEQUENCE for sequence in encoding.sequence_ids])
    # The CLS token stands for "no answer": it is part of the softmax, but not of any span.
    is_class_token = torch.tensor([token == tokenizer.cls_token_id for token in encoding.ids])
    start_scores, end_scores = (
        logits[0].masked_fill(~(is_context | is_class_token), -1e4).softmax(0) * is_context
        for logits in (outputs.start_logits, outputs.end_logits)
    )
    scores = torch.outer(start_scores, end_scores).triu().tril(_MAX_ANSWER_TOKENS - 1)
    best = scores.flatten().topk(_SPANS_PER_WINDOW)
    return [
        (index // len(scores), index % len(scores), score)
        for index, score in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        if score > 0
    ]
