"""`missing`, `keep` and extra fields behave the same in every table format."""

import io
import json
from dataclasses import replace
from datetime import date
from decimal import Decimal
from math import isnan

import numpy as np
import pandas as pd
import polars as pl
import pytest

import inference_kit as ik
from inference_kit.client import payloads
from inference_kit.tensors.dtypes import DTYPES, STRING
from inference_kit.tensors.signature import Feature
from inference_kit.testing import Endpoint, Model
from tests.tables import (
    CSV,
    JSON,
    LINES,
    PAIR,
    PARQUET,
    PEOPLE,
    VECTOR,
    get_error,
    invoke_echo,
    predict_rows,
)

FRAME = pd.DataFrame({"id": ["007", "8", "9"], "age": [40, None, 2], "city": [None, "Oslo", "a,b"]})
SERIALIZERS = {
    "csv": lambda frame: (frame.to_csv(), CSV),
    "tsv": lambda frame: (frame.to_csv(sep="\t", index=False), "text/tsv"),
    "rows": lambda frame: ({"instances": json.loads(frame.to_json(orient="records"))}, JSON),
    "lines": lambda frame: (frame.to_json(orient="records", lines=True), LINES),
    "to_json": lambda frame: (frame.to_json(), JSON),
    "parquet": lambda frame: (frame.set_axis(range(5, 5 + len(frame))).to_parquet(), PARQUET),
    "pandas": payloads.encode_request,
    "nullable": lambda frame: payloads.encode_request(frame.convert_dtypes()),
    "polars": lambda frame: payloads.encode_request(pl.from_pandas(frame)),
    "records": lambda frame: payloads.encode_request(frame.to_records()),
    "sdk": lambda frame: payloads.encode_request(frame, has_content_type_header=False),
}
all_serializers = pytest.mark.parametrize("serialize", SERIALIZERS.values(), ids=SERIALIZERS)


@all_serializers
def test_missing_number_error_names_the_option(serialize):
    assert "--missing" in get_error(PEOPLE, *serialize(FRAME.assign(city="a")))


@all_serializers
def test_missing_nan_fills_numbers_and_empties_text(serialize):
    first, second, third = predict_rows(PEOPLE, *serialize(FRAME), missing="nan")
    assert (first, third) == ({"age": 40, "city": ""}, {"age": 2, "city": "a,b"})
    assert isnan(second["age"])


@all_serializers
def test_fill_per_column_with_passthrough(serialize):
    options = {"missing": {"age": 30, "city": "none"}, "keep": ["id"]}
    assert (
        invoke_echo(PEOPLE, *serialize(FRAME), CSV, **options).text
        == '007,40.0,none\n8,30.0,Oslo\n9,2.0,"a,b"'
    )
    assert predict_rows(PEOPLE, *serialize(FRAME), **options)[0] == {
        "id": "007",
        "age": 40,
        "city": "none",
    }


@all_serializers
def test_error_line_includes_passthrough_text(serialize):
    options = {"keep": ["id"], "error_lines": True, "missing": {"city": ""}}
    lines = invoke_echo(PEOPLE, *serialize(FRAME), LINES, **options).text.split("\n")
    first, second, third = map(json.loads, lines)
    assert (first["predictions"][0]["id"], third["predictions"][0]["id"]) == ("007", "9")
    assert second["id"] == "8" and "--missing" in second["error"]
    table = pd.read_parquet(
        io.BytesIO(invoke_echo(PEOPLE, *serialize(FRAME), PARQUET, **options).body)
    )
    assert table["id"].tolist() == ["007", "8", "9"]
    assert table["error"].notna().tolist() == table["age"].isna().tolist() == [False, True, False]


@all_serializers
def test_misspelled_input_is_rejected(serialize):
    assert "'aeg'" in get_error(PEOPLE, *serialize(FRAME.rename(columns={"age": "aeg"})), missing=0)


@all_serializers
def test_identity_preprocess_preserves_outputs(serialize):
    options = {"missing": 0, "keep": ["id"]}
    hooked = predict_rows(
        PEOPLE, *serialize(FRAME.assign(note="x")), preprocess=lambda inputs: inputs, **options
    )
    assert hooked == predict_rows(PEOPLE, *serialize(FRAME), **options)


@all_serializers
def test_an_optional_feature_takes_its_default(serialize):
    features = {
        "age": Feature("age", DTYPES["float32"], (), 1.0),
        "city": Feature("city", STRING, (), "x"),
    }
    model = Model(
        lambda examples: {"y": [[b"age" in e, b"city" in e] for e in examples]}, {"examples": bytes}
    )
    for name, signature in model.signatures.items():
        model.signatures[name] = replace(signature, example_input="examples", features=features)
    response = Endpoint(ik.make_handler(missing="nan"), model).invoke(*serialize(FRAME))
    assert response.json["predictions"] == [[True, False], [False, True], [True, True]]


@pytest.mark.parametrize("name", ["csv", "parquet", "pandas", "polars", "records"])
def test_named_columns_feed_a_single_input_by_position(name):
    frame = pd.DataFrame({"id": [7, 8], "b": [1.5, None], "a": [3, 4]})
    actual = predict_rows(PAIR, *SERIALIZERS[name](frame), keep=["id"], missing={"b": -1})
    assert actual == [{"id": "7", "x": [1.5, 3]}, {"id": "8", "x": [-1, 4]}]


@all_serializers
def test_columns_gathers_a_single_input(serialize):
    frame = pd.DataFrame({"id": [7, 8], "a": [1.5, None], "b": [3, 4]})
    actual = predict_rows(
        PAIR, *serialize(frame), columns=["b", "a"], keep=["id"], missing={"a": -1}
    )
    assert actual == [{"id": "7", "x": [3, 1.5]}, {"id": "8", "x": [4, -1]}]
    assert "--columns" in get_error(PAIR, *serialize(frame), missing=0)


@all_serializers
def test_unused_fields_are_skipped_beside_scalar_inputs(serialize):
    frame = FRAME.assign(tags=[[1], [2, 3], [4]], meta=[{"a": 1}] * 3)
    assert predict_rows(PEOPLE, *serialize(frame), missing=0) == predict_rows(
        PEOPLE, *serialize(FRAME), missing=0
    )


@all_serializers
def test_named_fill_replaces_missing_tokens_in_text(serialize):
    frame = pd.DataFrame({"age": [1, 2, 3], "city": ["NA", "", "Oslo"]})
    for fill in ("none given", ""):
        actual = predict_rows(PEOPLE, *serialize(frame), missing={"city": fill})
        assert [row["city"] for row in actual] == [fill, fill, "Oslo"]


@pytest.mark.parametrize("name", ["csv", "parquet", "pandas", "nullable", "polars", "records"])
def test_booleans_and_times_are_read_as_in_a_csv_file(name):
    times = pd.to_datetime(["2020-01-02 03:04:05", None]).as_unit("ns")
    frame = pd.DataFrame({"at": times, "age": [True, False], "city": [True, False]})
    assert predict_rows(PEOPLE, *SERIALIZERS[name](frame), keep=["at"]) == [
        {"at": "2020-01-02 03:04:05", "age": 1, "city": "True"},
        {"at": "", "age": 0, "city": "False"},
    ]


@all_serializers
def test_a_boolean_column_feeds_a_numeric_input(serialize):
    frame = pd.DataFrame({"age": pd.array([True, None], "boolean"), "city": ["a", "b"]})
    assert [row["age"] for row in predict_rows(PEOPLE, *serialize(frame), missing=-1)] == [1, -1]


def test_sdk_serializes_dates_and_decimals():
    frame = pd.DataFrame({"age": [Decimal("1.5")], "city": [date(2020, 1, 2)]})
    assert predict_rows(PEOPLE, *SERIALIZERS["sdk"](frame)) == [{"age": 1.5, "city": "2020-01-02"}]


@pytest.mark.parametrize("content_type", [JSON, LINES])
def test_one_record_is_read_as_it_is_among_others(content_type):
    record = '{"id": 7, "age": "NA", "city": null}'
    assert predict_rows(PEOPLE, record, content_type, missing=0) == [{"age": 0, "city": ""}]
    assert predict_rows(PAIR, '{"a": 1, "b": 2}', content_type, columns=["b", "a"]) == [[2, 1]]


def test_missing_must_name_a_column():
    assert "'aeg'" in get_error(PEOPLE, "age,city\n,a", missing={"*": 0, "aeg": 30})


@pytest.mark.parametrize("token", ["", "NA", "null", "N/A", "?", "NaN", " none "])
def test_missing_value_tokens_are_filled(token):
    assert predict_rows(PAIR, f"1,2\n{token},{token}\n3,4", missing=0) == [[1, 2], [0, 0], [3, 4]]
    assert predict_rows(VECTOR, f"1\n{token}\n3", missing=0) == [1, 0, 3]


def test_other_values_are_not_filled():
    assert "not a number" in get_error(PAIR, "1,2\n3,abc", missing=0)
    assert predict_rows(PEOPLE, "age,city\n1,NA", missing="nan") == [{"age": 1, "city": "NA"}]
    assert "NAME=VALUE" in get_error({"x": ("int32", (-1, 2))}, "1,2\n3,", missing="nan")


def test_passthrough_preserves_an_inputs_text():
    response = invoke_echo(PAIR, "a,b\n1.50,2", accept=CSV, keep=["a"])
    assert response.text == "1.50,1.5,2.0"


def test_short_row_passes_through_its_first_cell():
    response = invoke_echo(PAIR, "id,a,b\n7,1\n\n8,1,2", accept=CSV, keep=["id"], error_lines=True)
    assert response.text == "7,error: column 3 of 3 is missing.\n8,1.0,2.0"


def test_chunk_of_invalid_lines_has_the_job_columns(monkeypatch):
    monkeypatch.setenv("SAGEMAKER_BATCH", "true")
    response = invoke_echo(PEOPLE, "{\n\n", LINES, CSV, keep=["id"], error_lines=True)
    assert response.text.startswith('"",error: ') and response.text.endswith("\n")


def test_keep_must_name_a_column_and_no_output():
    assert "'idd'" in get_error(PEOPLE, "id,age,city\n1,2,a", keep=["idd"])
    assert "output" in get_error(PEOPLE, "id,age,city\n1,2,a", keep=["age"])


def test_frame_overrides_the_endpoint_dialect():
    request = payloads.encode_request(pd.DataFrame([[1.234, True]]))
    assert predict_rows(PAIR, *request, decimal=",", separator=";", header=False) == [[1.234, 1]]


def test_frame_accepts_a_column_of_arrays():
    frame = pd.DataFrame({"x": list(np.eye(2))})
    assert predict_rows(PAIR, *payloads.encode_request(frame)) == [[1, 0], [0, 1]]


@pytest.mark.parametrize("name", ["rows", "lines", "to_json", "parquet", "sdk"])
def test_null_string_requires_the_missing_option(name):
    request = SERIALIZERS[name](pd.DataFrame({"age": [1, 2], "city": [None, "a"]}))
    error = get_error(PEOPLE, *request)
    assert "'city'" in error and "--missing" in error
    assert predict_rows(PEOPLE, *request, missing={"city": "?"})[0]["city"] == "?"


@pytest.mark.parametrize("column", [[True, 2], [2, True]])
def test_booleans_among_numbers_are_converted_in_any_order(column):
    expected = [{"a": int(value), "b": 10} for value in column]
    for body in ({"a": column, "b": [10, 10]}, [{"a": value, "b": 10} for value in column]):
        assert predict_rows({"a": "float32", "b": "float32"}, body, JSON) == expected


def test_passthrough_rejects_bytes_that_are_not_utf8():
    body = pd.DataFrame({"id": [b"\xff"], "x": [1]}).to_parquet()
    assert "UTF-8" in get_error(VECTOR, body, PARQUET, keep=["id"])
