import datetime
import decimal
import io
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from inference_kit.codecs import parquet
from inference_kit.options import Options
from tests.tables import (
    CSV,
    PAIR,
    PARQUET,
    PEOPLE,
    TEXT,
    VECTOR,
    get_error,
    invoke_echo,
    predict_rows,
)


def write_parquet(columns, **settings):
    stream = io.BytesIO()
    pq.write_table(pa.table(columns), stream, **settings)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("inputs", "column", "expected"),
    [
        (PAIR, [[1, 2], [3, 4]], [[1, 2], [3, 4]]),
        (PAIR, pa.array([[1, 2]], pa.list_(pa.float32(), 2)), [[1, 2]]),
        ({"x": "int64"}, [2**62 + 1], [2**62 + 1]),
        (VECTOR, [True, False], [1, 0]),
        (VECTOR, [decimal.Decimal("1.25")], [1.25]),
        (VECTOR, ["1.5", "2"], [1.5, 2]),
        (TEXT, [7, 8], ["7", "8"]),
        (TEXT, pa.array(["a", "b", "a"]).dictionary_encode(), ["a", "b", "a"]),
        (TEXT, [datetime.date(2024, 5, 1)], ["2024-05-01"]),
        (TEXT, [b"ab"], ["ab"]),
        ({"x": (str, (-1, 2))}, [["a", "b"]], [["a", "b"]]),
    ],
)
def test_columns_are_typed_by_the_model(inputs, column, expected):
    assert predict_rows(inputs, write_parquet({"x": column}, row_group_size=1), PARQUET) == expected


@pytest.mark.parametrize("encoding", ["PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_every_text_encoding_is_decoded(encoding):
    body = write_parquet({"x": ["ab", "ac"]}, use_dictionary=False, column_encoding=encoding)
    assert predict_rows(TEXT, body, "application/octet-stream") == ["ab", "ac"]


def test_response_has_a_column_per_output():
    inputs = {"m": ("float32", (-1, 2, 1)), "s": str}
    columns = {"m": [[[1.0], [2.0]]], "s": ["=é"]}
    response = invoke_echo(inputs, write_parquet(columns), PARQUET, PARQUET)
    assert pq.read_table(io.BytesIO(response.body)).to_pydict() == columns


def test_job_csv_response_has_a_header(monkeypatch):
    monkeypatch.setenv("SAGEMAKER_BATCH", "true")
    body = write_parquet({"city": ["a"], "id": [7], "age": [1]})
    assert invoke_echo(PEOPLE, body, PARQUET, CSV, keep=["id"]).text == "id,age,city\n7,1.0,a"


def test_errors_name_their_cause():
    assert "valid Parquet" in get_error(VECTOR, write_parquet({"x": [1]})[:-9], PARQUET)
    assert "no rows" in get_error(VECTOR, write_parquet({"x": pa.array([], pa.int8())}), PARQUET)
    assert "'x'" in get_error(VECTOR, write_parquet({"x": [{"a": 1}]}), PARQUET)


def test_decompressed_size_is_bounded():
    zeros = write_parquet({"x": np.zeros(1_000_000)})
    assert invoke_echo(VECTOR, zeros, PARQUET, max_bytes=1 << 20).status == 413
    repeated = pa.DictionaryArray.from_arrays(np.zeros(50_000, np.int32), ["a" * 1_000_000])
    assert (
        invoke_echo(TEXT, write_parquet({"x": repeated}, store_schema=False), PARQUET).status == 413
    )


def test_without_the_library_the_error_names_the_flag(monkeypatch):
    body = write_parquet({"x": [1]})
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    for response, status in (
        (invoke_echo(VECTOR, body, PARQUET), 415),
        (invoke_echo(VECTOR, "1", CSV, PARQUET), 406),
    ):
        assert response.status == status and "--parquet" in response.error


TYPED_COLUMNS = {
    "dates": pd.to_datetime(["2024-01-31", "2024-02-01"]),
    "times": pd.to_datetime(["2024-01-31 00:00:00", "2024-01-31 10:00:00"]),
    "milliseconds": pd.to_datetime(["2024-01-31 00:00:00.5", "2024-01-31 00:00:00.0"]),
    "time zone": pd.to_datetime(["2024-01-31", "2024-07-01"]).tz_localize("Europe/Oslo"),
    "days": pd.to_timedelta(["1 days", "2 days"]),
    "durations": pd.to_timedelta(["-0.25s", "1.5s"]),
    "float32": np.float32([0.1, 3]),
    "float16": np.float16([0.1, 3]),
    "float64": [0.1, 1e20],
    "booleans": [True, False],
    **{f: pd.period_range("2024-01", periods=2, freq=f) for f in ("Y", "Q", "M", "D", "min", "s")},
}


@pytest.mark.parametrize("name", TYPED_COLUMNS)
def test_typed_column_becomes_the_text_of_to_csv(name):
    frame = pd.DataFrame({"x": TYPED_COLUMNS[name]})
    frame["id"] = frame["x"]
    texts = frame["x"].to_csv(index=False, header=False).splitlines()
    actual = predict_rows(TEXT, frame.to_parquet(row_group_size=1), PARQUET, keep=["id"])
    assert actual == [{"id": text, "x": text} for text in texts]


def test_periods_are_recognized_without_pandas():
    metadata = {
        "ARROW:extension:name": "pandas.period",
        "ARROW:extension:metadata": '{"freq": "M"}',
    }
    field = pa.field("x", pa.int64(), metadata=metadata)
    assert parquet._convert_from_arrow(pa, pa.array([648]), field, True, Options()) == ["2024-01"]


def test_period_is_never_read_as_its_ordinal():
    months, weeks = (pd.period_range("2024-01", periods=1, freq=freq) for freq in "MW")
    assert "2024-01" in get_error(VECTOR, pd.DataFrame({"x": months}).to_parquet(), PARQUET)
    assert "W-SUN" in get_error(TEXT, pd.DataFrame({"x": weeks}).to_parquet(), PARQUET)
