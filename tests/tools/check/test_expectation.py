import io

import numpy as np
import pytest

from inference_kit.errors import UsageError
from inference_kit.tools.check.expectation import Expectation

JSON, CSV = "application/json", "text/csv"
RANKED = '{"predictions": [{"labels": ["a", "b"], "scores": [0.75, 0.25]}]}'
SPANS = '{"predictions": [[{"word": "Oslo", "score": 0.9}], []]}'


def serialize_arrays(save, *arrays, **named_arrays):
    buffer = io.BytesIO()
    save(buffer, *arrays, **named_arrays)
    return buffer.getvalue()


def find_mismatch(directory, name, reference, response, content_type=JSON, tolerance=None):
    reference, response = (
        body.encode() if isinstance(body, str) else body for body in (reference, response)
    )
    (directory / name).write_bytes(reference)
    return Expectation(directory / name, tolerance).find_mismatch(response, content_type)


@pytest.mark.parametrize(
    ("name", "reference", "response", "content_type"),
    [
        ("y.json", "[[1, 2]]", '{"predictions": [[1.0000001, 2.0]]}', JSON),
        ("y.json", '\ufeff{"outputs": [1, 2]}', '{"predictions": [[1], [2]]}', JSON),
        ("y", RANKED, RANKED, JSON),
        ("y.json", '{"labels": [["a", "b"]]}', RANKED, JSON),
        ("y.json", SPANS.replace("0.9", "0.90001"), SPANS, JSON),
        ("y.json", "[NaN, null]", "[NaN, null]", JSON),
        (
            "y.npy",
            serialize_arrays(np.save, [[1.0, 2.0]]),
            serialize_arrays(np.savez, y=np.float32([[1, 2]])),
            "",
        ),
        ("y.npy", serialize_arrays(np.save, [[1.0, 2.0]]), '{"outputs": {"y": [[1, 2]]}}', JSON),
        ("y.npz", serialize_arrays(np.savez, scores=[[0.75, 0.25]]), RANKED, JSON),
        ("y.csv", "label,score\r\na,0.5\r\n", "a,0.50001\n", CSV),
        ("y.jsonl", '{"y": 1}\n{"y": 2}\n', '{"y":1.0}\n{"y":2.0}', "application/jsonlines"),
        ("y.txt", "cat", "cat", "text/plain"),
    ],
)
def test_equivalent_response_matches(tmp_path, name, reference, response, content_type):
    assert find_mismatch(tmp_path, name, reference, response, content_type) is None


@pytest.mark.parametrize(
    ("name", "reference", "response", "message"),
    [
        ("y.json", "[[1, 2]]", "[[1, 2.01]]", "at index [0, 1] it is 2.01, expected 2"),
        ("y.json", "[0.1, 0.9, -1e9]", "[15000.0, -15000.0, -1e9]", "2 of 3 values"),
        ("y.json", "[1000000]", "[1000001]", "1000001"),
        ("y.json", "[[1, 2]]", "[[1, 2], [1, 2]]", "shape [2, 2], expected [1, 2]"),
        ("y.json", "[[1, 2, 3], [4, 5, 6]]", "[[1, 2], [3, 4], [5, 6]]", "shape"),
        ("y.json", RANKED.replace('"a"', '"c"'), RANKED, "response['labels'] differs"),
        ("y.json", '{"logits": [1], "labels": [["a", "b"]]}', RANKED, "lacks 'logits'"),
        ("y.json", "[[0.75, 0.25]]", RANKED, "an object with keys 'labels', 'scores'"),
        ("y.json", SPANS, '{"predictions": [[], []]}', "response[0]"),
        ("y.json", SPANS, SPANS.replace("Oslo", "Rome"), "'Rome'"),
        ("y.json", "[1]", "[NaN]", "nan"),
        ("y.json", "[1]", "one", "is not application/json"),
        ("y.txt", "cat", "dog", "b'dog'"),
    ],
)
def test_mismatch_is_described(tmp_path, name, reference, response, message):
    assert message in find_mismatch(tmp_path, name, reference, response)


def test_explicit_tolerance(tmp_path):
    assert find_mismatch(tmp_path, "y.json", "[0.5]", "[0.51]", tolerance=0.02) is None
    assert find_mismatch(tmp_path, "y.json", "[0.5]", "[0.50001]", tolerance=0)


@pytest.mark.parametrize("reference", ["", "{}", '{"predictions": []}', "[1,"])
def test_empty_or_invalid_reference_is_rejected(tmp_path, reference):
    with pytest.raises(UsageError, match="--expect"):
        find_mismatch(tmp_path, "y.json", reference, "[1]")
