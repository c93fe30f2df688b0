"""Reads cases.jsonl and validates a response."""

import base64
import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest

CASES = [
    json.loads(line) for line in Path(__file__).with_name("cases.jsonl").read_bytes().splitlines()
]
parametrize_cases = pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])


def get_case_body(case):
    return case["body"].encode() if "body" in case else base64.b64decode(case["body_b64"])


def assert_response_matches(expected, status, body):
    assert status == expected.get("status", 200), body
    if "mentions" in expected:
        text = json.loads(body)["error"].lower()
        assert "traceback" not in text
        assert [word for word in expected["mentions"] if word not in text] == []
        return
    (kind,) = expected.keys() & _READERS.keys()
    assert_same(_READERS[kind](body), expected[kind], expected.get("tolerance", 0))


def assert_same(actual, expected, tolerance=0):
    if isinstance(expected, dict | list):
        assert type(actual) is type(expected) and len(actual) == len(expected), (actual, expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same(actual[key], expected[key], tolerance)
    elif tolerance or type(expected) is float:
        assert actual == pytest.approx(
            expected, rel=0 if tolerance else 2e-7, abs=tolerance, nan_ok=True
        )
    else:
        assert actual == expected and isinstance(actual, bool) == isinstance(expected, bool)


def _load_arrays(body):
    loaded = np.load(io.BytesIO(body))
    named = {"": loaded} if isinstance(loaded, np.ndarray) else loaded
    return {name: {"dtype": a.dtype.name, "values": a.tolist()} for name, a in named.items()}


_READERS = {
    "json": json.loads,
    "lines": lambda body: [json.loads(line) for line in body.splitlines()],
    "csv": lambda body: [list(map(float, row)) for row in csv.reader(body.decode().splitlines())],
    "arrays": _load_arrays,
}
