import json

import numpy as np
import pytest

import inference_kit as ik
from inference_kit.errors import UsageError
from tests.tasks.test_tokens import load_tokenizer_0
from tests.tasks.tokenizer_support import TOKENIZER, use_tokenizers_0

LABELS = ["O", "B-X", "B-Y"]
# [CLS], Oslo, ##berg, ##berg, [SEP]
SCORES = np.array([[[1, 0, 0], [0.1, 0.5, 0.4], [0.6, 0.1, 0.3], [0.1, 0.2, 0.7], [1, 0, 0]]])


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("simple", [("X", "Oslo", 0.5), ("Y", "berg", 0.7)]),
        ("first", [("X", "Oslobergberg", 0.5)]),
        ("max", [("Y", "Oslobergberg", 0.7)]),
        ("average", [("Y", "Oslobergberg", pytest.approx(1.4 / 3))]),
    ],
)
def test_aggregation_strategies_combine_subword_scores(strategy, expected):
    tokens = ik.tokenize(load_tokenizer_0(), ["Oslobergberg"], spans=True)
    (spans,) = ik.entities(SCORES, LABELS, ["Oslobergberg"], tokens, strategy)
    assert [(span["entity_group"], span["word"], span["score"]) for span in spans] == expected


def test_unknown_aggregation_strategy_is_rejected():
    with pytest.raises(UsageError, match="aggregation_strategy is 'word'"):
        ik.entities(SCORES, LABELS, [], {}, "word")


def test_only_spaces_start_words_without_a_subword_prefix():
    model = {"type": "WordLevel", "unk_token": "[UNK]", "vocab": TOKENIZER["model"]["vocab"]}
    with use_tokenizers_0() as library:
        tokenizer = library.Tokenizer.from_str(json.dumps(TOKENIZER | {"model": model}))
    tokens = ik.tokenize(tokenizer, ["in Oslo.?"], spans=True)
    assert tokens["is_subword"].tolist() == [[-1, 0, 0, 1, 0, -1]]


def test_scores_of_spans_within_one_word_are_summed():
    tokens = ik.tokenize(load_tokenizer_0(), [("Ann", "in Osloberg")], spans=True)
    # [CLS], Ann, [SEP], in, Oslo, ##berg, [SEP]. The question and separators are masked.
    start = np.log([[0.1, 9, 9, 0.2, 0.4, 0.3, 9]])
    end = np.log([[0.2, 9, 9, 0.1, 0.2, 0.5, 9]])
    (answers,) = ik.find_answers(start, end, ["in Osloberg"], tokens, top_k=2)
    assert answers == [
        {"answer": "Osloberg", "score": pytest.approx(0.08 + 0.2 + 0.15), "start": 3, "end": 11},
        {"answer": "in Osloberg", "score": pytest.approx(0.04 + 0.1), "start": 0, "end": 11},
    ]
