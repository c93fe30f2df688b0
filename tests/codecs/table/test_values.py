"""A table yields the expected values, or an error that names the cause."""

import csv
import io

import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from inference_kit.client import payloads
from inference_kit.codecs.table import fast_path, rows
from tests.tables import (
    ANY_WIDTH,
    CSV,
    PAIR,
    PEOPLE,
    TEXT,
    VECTOR,
    get_error,
    invoke_echo,
    predict_lines,
    predict_rows,
)

NAMED_PAIR = {"height": "float32", "weight": "float32"}
MATRIX = {"x": ("float32", (-1, 10, 3))}
INVALID_CELLS = ("O.5", "USD 5", "USD5", "l2", "O", "error", "pending", "$5", "<LOD", "\u221e")
OSLO = [{"age": 40, "city": "Oslo"}]


@pytest.mark.parametrize(
    ("inputs", "body", "options", "expected"),
    [
        (PAIR, ",0,1\n0,1.5,2.5", {}, [[1.5, 2.5]]),
        (ANY_WIDTH, ",0,1\n0,1.5,2.5", {}, [[1.5, 2.5]]),
        (VECTOR, ",0\n0,1.5\n1,2", {}, [1.5, 2]),
        (PAIR, "0,1\n1.5,2.5", {}, [[0, 1], [1.5, 2.5]]),
        (PAIR, "0,1\n1.5,2.5", {"header": True}, [[1.5, 2.5]]),
        (PAIR, "feature 1,feature 2\n1,2", {}, [[1, 2]]),
        (PAIR, "PM2.5,Area (m2)\n1,2", {}, [[1, 2]]),
        (PAIR, "Unnamed: 0,a,b\n7,1,2", {}, [[1, 2]]),
        (VECTOR, "price\n1\n2", {"header": True}, [1, 2]),
        (VECTOR, "Report\n\nprice\n1\n2", {"header": True}, [1, 2]),
        (PAIR, "RI,Na\n1,2", {"header": True}, [[1, 2]]),
        (PAIR, "Year,2024\n\nid,a,b\n7,1,2", {"columns": ["a", "b"]}, [[1, 2]]),
        (
            PEOPLE,
            "1,a;b\n2,c;d",
            {"columns": ["age", "city"]},
            [{"age": 1, "city": "a;b"}, {"age": 2, "city": "c;d"}],
        ),
        (PAIR, "True,false\n1,TRUE", {}, [[1, 0], [1, 1]]),
        (PEOPLE, "age, city\n40, Oslo", {}, OSLO),
        (PEOPLE, "city , age\n Oslo , 40 ", {}, OSLO),
        (PEOPLE, "40, Oslo", {"columns": ["age", "city"]}, OSLO),
        (PEOPLE, "7,40,Oslo", {"columns": ["id", "age", "city"]}, OSLO),
        (PEOPLE, 'age, city\n40, " a, b "', {}, [{"age": 40, "city": " a, b "}]),
        (TEXT, "# Exported today\nx\nGood morning", {}, ["Good morning"]),
        (TEXT, "a\nx", {"header": False}, ["a", "x"]),
        (TEXT, "review\nGood", {"header": True}, ["Good"]),
        (MATRIX, "1,2,3\n" * 10, {}, [[[1, 2, 3]] * 10]),
        (MATRIX, "a,b,c\n" + "1,2,3\n" * 10, {}, [[[1, 2, 3]] * 10]),
        (MATRIX, ",".join("123" * 10), {}, [[[1, 2, 3]] * 10]),
        (PAIR, "1,234;5\n0,5;6", {}, [[1.234, 5], [0.5, 6]]),
        (PAIR, "1,234;5\n0.5;6", {}, [[1234, 5], [0.5, 6]]),
        (PAIR, "1.234,5;2.000", {}, [[1234.5, 2000]]),
        (PAIR, "1,234;5", {"decimal": ","}, [[1.234, 5]]),
        (PAIR, '"1,234",5', {"decimal": "."}, [[1234, 5]]),
        (PAIR, "1 200,5;100\u00a0200", {}, [[1200.5, 100200]]),
        (VECTOR, "Preis\n1,5\n2", {"decimal": ",", "header": True}, [1.5, 2]),
        (VECTOR, 'id,x\n1,5\n2,"2,5"', {"decimal": ","}, [5, 2.5]),
        (VECTOR, "1,5\n2,5", {"separator": ";"}, [1.5, 2.5]),
    ],
)
def test_table_variants_parse_to_expected_values(inputs, body, options, expected):
    assert predict_rows(inputs, body, **options) == expected


@pytest.mark.parametrize(
    ("inputs", "body", "fragments"),
    [
        (PAIR, '"1,234",1\n"5,678",2\n"12,34",3', ["line 1", "--decimal"]),
        (PAIR, '"1,234.5",1\n"12,34",3', ["line 2", "--decimal"]),
        (PAIR, "1,234;5", ["line 1", "--decimal"]),
        (PAIR, "1.234\t2,5", ["line 1", "--decimal"]),
        (PAIR, "100 200 300,1", ["line 1", "--decimal"]),
        (NAMED_PAIR, "1,2\n3,4\nheight,weight\n5,6", ["line 3", "records"]),
        (PAIR, "unknown,unknown\n3,4", ["line 1", "--header"]),
        (PAIR, "USD 5,USD 6\n3,4", ["line 1"]),
        (PAIR, "O.5,l.2\n3,4", ["line 1"]),
        (PAIR, ",0\n0,4", ["line 1", "--missing"]),
        *((VECTOR, f"{cell}\n2\n3", ["line 1"]) for cell in INVALID_CELLS),
        (VECTOR, "price\n1\n2", ["line 1", "--header"]),
        (PAIR, "#DIV/0!,#NAME?\n3,4", ["line 1"]),
        (PAIR, "***,###\n3,4", ["line 1"]),
        (PAIR, "5;6\na,b\n1,2", ["line 1"]),
        (NAMED_PAIR, "5;6\nheight,weight\n1,2", ["line 2", "records"]),
        (NAMED_PAIR, "height,weight\n1,x", ["line 2", "column 2 (weight), 'x'"]),
        (VECTOR, "1,5\n2,5", ["line 1", "--decimal"]),
        (VECTOR, "a,b\n1,2", ["takes one column", "--columns"]),
        (TEXT, "Exported today\nx\nGood morning", ["line 2", "--no-header"]),
        (PAIR, "1,2,3\n4,5,6", ["line 1", "column 3", "columns"]),
        (PAIR, "a,b,c\n4,5,6", ["takes 2 columns", "--columns"]),
        (PAIR, "1,2\n,\n3,4", ["line 2", "row is empty"]),
        (PAIR, ",\n1,2", ["line 1", "row is empty"]),
        (PAIR, "\n\n1,2\n3,x", ["line 4"]),
        (MATRIX, "1,2,3\n" * 9, ["[1, 9, 3]"]),
    ],
)
def test_ambiguous_table_is_rejected_with_its_cause(inputs, body, fragments):
    error = get_error(inputs, body)
    assert [word for word in fragments if word not in error] == [], error


def test_content_type_parameters_override_options():
    declared = f'{CSV}; header=present; separator=";"; decimal=","'
    assert predict_rows(PAIR, "0;1\n1,234;1.234", declared, decimal=".") == [[1.234, 1234]]
    assert "present" in get_error(PAIR, "1,2", f"{CSV}; header=yes")


def test_invalid_row_does_not_affect_other_rows():
    expected = [[1234, 5], "error", [2345.5, 6]]
    assert predict_lines(PAIR, "1,234;5\n?;7\n2,345.5;6", error_lines=True) == expected
    assert predict_lines(ANY_WIDTH, "1,2\n3,4\n5;6", error_lines=True) == [[1, 2], [3, 4], "error"]
    assert predict_lines(ANY_WIDTH, "1\n3,4\n5,6", error_lines=True) == ["error", [3, 4], [5, 6]]


@pytest.mark.parametrize("invalid", ["?;7,5", "Version;1.5", "2.5;x", "1,5;2;3"])
@pytest.mark.parametrize("others", [["1,234;5"], ["1,234;5", "0,5;1"], ["1.234;5", "0.5;1"]])
def test_invalid_row_does_not_determine_the_decimal_separator(others, invalid):
    baseline = predict_lines(PAIR, "\n".join(others), error_lines=True)
    assert predict_lines(PAIR, "\n".join([*others, invalid]), error_lines=True) == [
        *baseline,
        "error",
    ]


def test_filled_row_determines_the_decimal_separator():
    assert predict_rows(PAIR, "1,234;5\n?;7,5", missing=0) == [[1.234, 5], [0, 7.5]]


def test_unclosed_quote_invalidates_one_line():
    body = 'age,city\n1,"a\n2,b\n3,"c\nd"\n4,"e"'
    actual = predict_lines(PEOPLE, body.replace('"c\nd"', "c"), error_lines=True)
    assert [line if line == "error" else line["city"] for line in actual] == ["error", *"bce"]
    actual = predict_lines(PEOPLE, body.replace('"a', "a"), error_lines=True)
    assert [line["city"] for line in actual] == ["a", "b", "c\nd", "e"]


def test_padded_rows_get_error_lines():
    actual = predict_lines(ANY_WIDTH, "1\n2,?,4\n5,6", error_lines=True, pad_value=0)
    assert actual == [[1, 0], "error", [5, 6]]


NUMBERS = st.sampled_from(["1", "-2", "0.5", "1e3", "1.0", " 7", "+3", "007", str(2**53 + 1)])
IRREGULAR = st.sampled_from(
    ["", "?", "1,5", "[1]", "true", '"4"', "nan", "1e999", "-", "1 2", "1.234"]
)


@given(
    st.lists(
        st.lists(NUMBERS | NUMBERS | IRREGULAR, min_size=1, max_size=3), min_size=1, max_size=5
    ),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["float64", "int64", "uint64"]),
)
def test_fast_paths_equal_the_general_path(table, separator, end, dtype):
    body = end.join(separator.join((row * 2)[: max(len(row), 2)]) for row in table)
    request = ({"x": (dtype, (-1, 2))}, body, CSV, CSV)
    fast = invoke_echo(*request, error_lines=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fast_path, "parse_small_body", lambda *args: None)
        patch.setattr(fast_path, "parse_numeric_chunk", lambda *args: None)
        patch.setattr(rows.RowReader, "_split_regular_rows", lambda *args: None)
        assert invoke_echo(*request, error_lines=True) == fast


@given(st.lists(st.text('ab ,"\n;', max_size=5), min_size=1, max_size=8), st.integers(1, 20))
def test_chunk_size_does_not_affect_values(cities, size):
    stream = io.StringIO()
    csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC).writerows([PEOPLE, *enumerate(cities)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows.RowReader.peek_chunk, "__defaults__", (size,))
        actual = predict_rows(PEOPLE, stream.getvalue())
    assert actual == [{"age": age, "city": city} for age, city in enumerate(cities)]


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "\tx", "-1+1"])
def test_formula_is_escaped_only_in_csv(text):
    response = invoke_echo({text: str}, {"instances": [text]}, "application/json", CSV)
    assert list(csv.reader([response.text])) == [["'" + text]]
    assert predict_rows(TEXT, {"instances": [text]}, "application/json") == [text]


def test_numbers_are_not_escaped():
    assert invoke_echo(PEOPLE, "age,city\n-1.5,-5\n1,-", accept=CSV).text == "-1.5,-5\n1.0,-"


def test_job_header_and_passthrough_text_are_escaped(monkeypatch):
    monkeypatch.setenv("SAGEMAKER_BATCH", "true")
    options = {"keep": ["=id"], "columns": ["=id", "@x"], "error_lines": True}
    response = invoke_echo({"@x": "int32"}, "=id,@x\n=A1,-1\n=A2,?", accept=CSV, **options)
    assert response.text.startswith("'=id,'@x\n'=A1,-1\n'=A2,\"error: ")


@given(st.lists(st.lists(st.text("0123456789-+.eE", max_size=4) | NUMBERS, max_size=3), max_size=3))
@example([["1", "2"], [], ["3", "4"]])
@example([[str(2**64 + 1), "1e308"], ["1.5", "2"], []])
def test_small_body_path_equals_the_general_path(table):
    body = "\n".join(map(",".join, table))
    actual = invoke_echo(PAIR, body)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fast_path, "parse_small_body", lambda *args: None)
        assert invoke_echo(PAIR, body) == actual


@pytest.mark.parametrize(
    ("body", "content_type", "options"),
    [
        ("b,a\n2,1", CSV, {}),
        ("id;B;A\nr1;2;1", CSV, {}),
        ("1,2", CSV, {}),
        ("x_1,x_0\n2,1", CSV, {}),
        ("2,1", CSV, {"columns": ["b", "a"]}),
        ("a,b,c,d\n9,9,2,1", CSV, {"columns": ["d", "c"]}),
        ('[{"b": 2, "a": 1}]', "application/json", {}),
        (*payloads.encode_request(pd.DataFrame({"b": [2], "a": [1]})), {}),
        (pd.DataFrame({"b": [2], "a": [1]}).to_parquet(), "application/x-parquet", {}),
    ],
    ids=range(9),
)
def test_recorded_names_order_the_columns(body, content_type, options):
    assert predict_rows(PAIR, body, content_type, column_names=("a", "b"), **options) == [[1, 2]]


def test_header_must_have_the_recorded_names():
    assert "'a'" in get_error(PAIR, "A_cm,B_cm\n1,2", column_names=("a", "b"))
    for body in ("review\ngood", "x\ngood", "id,review\n1,good", "good"):
        assert predict_rows(TEXT, body, column_names=("review",)) == ["good"]


@pytest.mark.parametrize("last_row", ["Total,4,6", '"Grand total:",4,6\n,,\n', "SUMME,4,0"])
def test_totals_row_is_an_error(last_row):
    inputs, body = {"a": "float32", "b": "float32"}, f"id,a,b\nr1,1,2\nr2,3,4\n{last_row}"
    assert "line 4" in get_error(inputs, body)
    expected = [{"a": 1, "b": 2}, {"a": 3, "b": 4}, "error"]
    assert predict_lines(inputs, body, error_lines=True) == expected


@pytest.mark.parametrize(
    "body", [",id,a,b\n0,r1,1,2\n1,r2,3,4\n2,Total,4,6", "a;b;id\n1;2;r1\n3;4;r2\n4;6;Total\r\n"]
)
def test_totals_label_follows_an_index_or_the_values(body):
    assert "labeled as a total" in get_error({"a": "float32", "b": "float32"}, body)


@pytest.mark.parametrize("last_row", ["Total,9,9", "r3,4,6"])
def test_totals_row_needs_both_the_label_and_a_sum(last_row):
    body = f"id,a,b\nr1,1,2\nr2,3,4\n{last_row}"
    assert len(predict_rows({"a": "float32", "b": "float32"}, body)) == 3
