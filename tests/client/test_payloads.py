"""Encoding and decoding, without an endpoint."""

import csv
import io
import json
from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pytest

from inference_kit import BadRequest
from inference_kit.client import payloads

DATES = pd.to_datetime(["2024-01-31", None])
TIMES = pd.to_datetime(["2024-01-31 00:00:00.000", "2024-02-01 10:20:30.250"])
COLUMNS = {
    "dates": DATES,
    "times": TIMES,
    "time zone": TIMES.tz_localize("Europe/Oslo"),
    "categorical dates": pd.Categorical(DATES),
    "durations": pd.to_timedelta(["1 days", "36h"]),
    "periods": pd.period_range("2024-01", periods=2, freq="M"),
    "float32": np.float32([0.1, np.nan]),
    "large float32": np.float32([1e10, 16777216]),
    "nullable float32": pd.array([0.1, None], "Float32"),
    "float16": np.float16([0.1, 2]),
    "nullable int": pd.array([7, None], "Int8"),
}


def parse_csv(text):
    return list(csv.reader(io.StringIO(text)))


@pytest.mark.parametrize("values", COLUMNS.values(), ids=COLUMNS)
def test_frame_cells_equal_to_csv(values):
    frame = pd.DataFrame({"id": [1, 2], "text": values})
    assert parse_csv(payloads.encode_request(frame)[0].decode()) == parse_csv(
        frame.to_csv(index=False)
    )


def test_polars_frames_record_arrays_and_json_records_have_the_same_cells():
    frame = pd.DataFrame({"day": DATES, "score": np.float32([0.1, np.nan])})
    for data in (pl.from_pandas(frame), frame.assign(id=["a", "b"]).to_records(index=False)):
        rows = parse_csv(payloads.encode_request(data)[0].decode())
        assert [row[:2] for row in rows[1:]] == [["2024-01-31", "0.1"], ["", ""]]
    frame["other"] = [date(2024, 1, 31), pd.Period("2024-01")]
    assert json.loads(payloads.encode_request(frame, has_content_type_header=False)[0])[
        "instances"
    ] == [
        {"day": "2024-01-31", "score": 0.1, "other": "2024-01-31"},
        {"day": None, "score": None, "other": "2024-01"},
    ]


@pytest.mark.parametrize("data", ["a\udc80", pd.DataFrame({"text": ["a\udc80"]}, dtype=object)])
def test_invalid_unicode_is_rejected(data):
    with pytest.raises(BadRequest, match="surrogate"):
        payloads.encode_request(data)


@pytest.mark.parametrize(
    ("predictions", "expected"),
    [
        ("[18446744073709551615, 1]", np.array([2**64 - 1, 1], np.uint64)),
        ("[[1, NaN]]", np.array([[1, np.nan]])),
        ("[true]", np.array([True])),
        ('[{"b64": "/w=="}, "a"]', np.array([b"\xff", "a"], object)),
        ('[{"a": 1}, {"a": 2}]', {"a": np.array([1, 2])}),
        ("[[1], [1, 2]]", [[1], [1, 2]]),
        ("[true, 2]", [True, 2]),
        ('[{"a": 1}, {"b": 2}]', [{"a": 1}, {"b": 2}]),
    ],
)
def test_json_response_is_converted_without_changing_values(predictions, expected):
    actual = payloads.decode_response(
        f'{{"predictions": {predictions}}}'.encode(), "application/json"
    )
    assert repr(actual) == repr(expected)
