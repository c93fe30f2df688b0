"""Turns per-token scores into character spans, as Transformers' pipelines do."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from operator import itemgetter
from typing import Any

import numpy as np

from inference_kit.errors import UsageError
from inference_kit.runtime import budget
from inference_kit.tasks import ranking
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.ndarrays import make_object_array

type Span = dict[str, Any]
type Tokens = Mapping[str, Array]
# How the scores of a word's tokens, [tokens, labels], become one row of scores.
_AGGREGATIONS: dict[str, Callable[[Array], Any]] = {
    **dict.fromkeys(("simple", "first"), itemgetter(0)),  # for "simple", every token is a word
    "max": lambda scores: scores[scores.max(1).argmax()],
    "average": lambda scores: scores.mean(0),
}
_SPAN_BYTES = 600


def entities(
    scores: Array,
    labels: Sequence[str],
    texts: Sequence[str],
    tokens: Tokens,
    aggregation_strategy: str = "simple",
) -> Array:
    """Return a list of entities for each text, from `scores` of shape [rows, tokens, labels].

    `tokens` is from `tokenize(..., spans=True)`. Of entities that overlap, in the windows of a
    long text, the longest is kept, then the one with the highest score.
    """
    if aggregation_strategy not in _AGGREGATIONS:
        choices = ", ".join(_AGGREGATIONS)
        raise UsageError(f"aggregation_strategy is {aggregation_strategy!r}; expected {choices}.")

    def find_entities(text: str, windows: list[Tokens]) -> list[Span]:
        groups = (_group_words(text, window, labels, aggregation_strategy) for window in windows)
        spans = [span for group in groups for span in group if span["entity_group"] != "O"]
        if len(windows) == 1:
            return spans
        merged: list[Span] = []
        for span in sorted(spans, key=itemgetter("start")):
            if merged and span["start"] < merged[-1]["end"]:
                span = max(merged.pop(), span, key=lambda item: (len(item["word"]), item["score"]))
            merged.append(span)
        return merged

    return _map_texts(find_entities, texts, {**tokens, "scores": scores})


def find_answers(
    start_logits: Array,
    end_logits: Array,
    contexts: Sequence[str],
    tokens: Tokens,
    top_k: int = 1,
    max_answer_len: int = 15,
    handle_impossible_answer: bool = False,
) -> Array:
    """Return the `top_k` answers for each context, best first, from logits of [rows, tokens].

    `tokens` is from `tokenize` of (question, context) pairs with `spans=True`. Spans are extended
    to whole words, and the scores of equal answers are summed. An empty answer means none.
    """

    def rank_answers(context: str, windows: list[Tokens]) -> list[Span]:
        answers: dict[str, Span] = {}
        null_score = 1.0
        for window in windows:
            # The first token, [CLS], takes part in the softmax: it is the score of no answer.
            in_context = window["sequence_ids"] == 1
            positions = np.r_[window["attention_mask"].argmax(), np.flatnonzero(in_context)]
            start_scores, end_scores = ranking.softmax(window["logits"][positions].T)
            null_score = min(null_score, float(start_scores[0] * end_scores[0]))
            scores = np.triu(np.outer(start_scores[1:], end_scores[1:]))
            scores, words = np.tril(scores, max_answer_len - 1), window["word_ids"][in_context]
            for flat_index in ranking.top_k(scores.ravel(), 2 * top_k + 10)["classes"]:
                first, last = divmod(flat_index, len(words))
                if score := float(scores[first, last]):
                    start = int(window["starts"][in_context][words == words[first]][0])
                    end = int(window["ends"][in_context][words == words[last]][-1])
                    answer = {"answer": context[start:end], "score": 0, "start": start, "end": end}
                    answers.setdefault(context[start:end].lower(), answer)["score"] += score
        if handle_impossible_answer or not answers:
            answers[""] = {"answer": "", "score": null_score, "start": 0, "end": 0}
        budget.reserve_memory(_SPAN_BYTES * min(top_k, len(answers)), "The answers")
        return sorted(answers.values(), key=itemgetter("score"), reverse=True)[:top_k]

    logits = np.stack([start_logits, end_logits], -1)
    return _map_texts(rank_answers, contexts, {**tokens, "logits": logits})


def _map_texts(
    function: Callable[[str, list[Tokens]], list[Span]], texts: Sequence[str], arrays: Tokens
) -> Array:
    """Call `function` with each text and its windows: the rows of `arrays` that it produced."""
    windows: dict[int, list[Tokens]] = {}
    for values in zip(*arrays.values(), strict=True):
        window = dict(zip(arrays, values, strict=True))
        windows.setdefault(int(window.get("text_indices", len(windows))), []).append(window)
    pairs = zip(texts, windows.values(), strict=True)
    return budget.run_if_large(lambda: make_object_array([function(*pair) for pair in pairs]))


def _group_words(text: str, window: Tokens, labels: Sequence[str], strategy: str) -> Iterator[Span]:
    """Yield each run of words with one entity type. A B- label starts a new run."""
    positions = np.flatnonzero(window["starts"] >= 0).tolist()
    is_word_start = [strategy == "simple" or not window["is_subword"][p] for p in positions]
    bounds = [index for index, is_start in enumerate(is_word_start) if is_start or not index]
    groups: list[tuple[str, list[int], list[float]]] = []  # label, token positions, word scores
    previous_type = None
    for start, stop in pairwise([*bounds, len(positions)]):
        scores = _AGGREGATIONS[strategy](window["scores"][positions[start:stop]])
        label = labels[scores.argmax()]
        entity_type = label[2:] if label.startswith(("B-", "I-")) else label
        if label.startswith("B-") or entity_type != previous_type:
            groups.append((label.split("-", 1)[-1], [], []))
        previous_type = entity_type
        groups[-1][1].extend(positions[start:stop])
        groups[-1][2].append(float(scores.max()))
    budget.reserve_memory(_SPAN_BYTES * len(groups), "The entities")
    for entity_type, group, word_scores in groups:
        start, end = int(window["starts"][group[0]]), int(window["ends"][group[-1]])
        score = sum(word_scores) / len(word_scores)
        fields = {"entity_group": entity_type, "score": score, "word": text[start:end]}
        yield fields | {"start": start, "end": end}
