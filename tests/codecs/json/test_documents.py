import math

import numpy as np
import pytest

from inference_kit.codecs.json import documents
from tests.tables import JSON, PAIR, TEXT, get_error, invoke_echo, predict_rows

LINES = "application/jsonlines"
MANY = [[1, 2]] * 500  # enough for the simdjson path


@pytest.mark.parametrize(
    ("rows", "mention"),
    [
        ([[1], [2, 3, 4]], "ragged"),
        ([[1, [2]]], "list"),
        ([[1, None]], "null"),
        ([[1, "2"]], "'2'"),
        ([[1, True]], "True"),
        ([[1, 2.5]], "not an integer"),
        ([[1, 2**63]], "outside"),
        ([[1, -(2**63) - 1]], "digits"),
        ([[1, float("nan")]], "nan"),
    ],
)
@pytest.mark.parametrize("valid", [MANY[:1], MANY])
def test_invalid_row_is_rejected_in_small_and_large_bodies(call, valid, rows, mention):
    assert call("echo_ids", {"instances": valid + rows}).has_error("'x'", mention)


@pytest.mark.parametrize("valid", [[], MANY])
def test_int64_stays_exact_beside_a_float(call, valid):
    rows = [*valid, [2**53 + 1, 1.0]]
    assert call("echo_int64", {"instances": rows}).predictions[-1] == [2**53 + 1, 1]


@pytest.mark.parametrize("body", ["[[1e999,1]]", "[[1e999,NaN]]", "[[1e39,1]]"])
def test_overflow_never_becomes_infinity(call, body):
    assert call("echo_float32", body).has_error()


@pytest.mark.parametrize("last", [[math.nan, -math.inf], [math.inf, 1.5e300], [1.6e300, 1]])
def test_large_body_preserves_non_finite_values(call, last):
    body = {"id": "NaN", "instances": [*MANY, last]} if last[1] == 1 else [*MANY, last]
    np.testing.assert_array_equal(call("echo_float64", body).predictions, [*MANY, last])


def test_brackets_in_keys_do_not_hide_a_ragged_list(call):
    assert call("echo_ids", {"metadata": {"],[": 1}, "instances": [*MANY, [1, 2, 3, 4]]}).has_error(
        "ragged"
    )


def test_declared_charset_is_decoded(call):
    body = '["é"]'.encode("cp1252")
    assert call(
        "echo_string", b"[" + body[:-1] + b',"a"]]', "application/json; charset=cp1252"
    ).predictions == [["é", "a"]]


def test_non_utf8_bytes_are_encoded_as_b64(call):
    rows = [{"b64": "/w=="}, "text"]
    assert call("echo_text", {"instances": rows}).predictions == rows


def test_brackets_in_strings_are_not_nesting(call):
    rows = ['\\"' + "[" * 3000]
    assert call("echo_text", {"instances": rows}).predictions == rows


def test_wide_rows_of_several_outputs_equal_npz(call):
    ids = np.arange(6).reshape(2, 3)
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    body = documents.encode_json_request(inputs)
    rows = documents.parse_json_response(call("encoder", body, accept=LINES).lines[1].encode())
    arrays = call("encoder", body, accept="application/x-npz").arrays
    assert rows.keys() == set(arrays)
    for name, row in rows.items():
        np.testing.assert_array_equal(row.astype("f4"), arrays[name][1:])


@pytest.mark.parametrize(
    ("body", "key"),
    [
        ({"inputs": ["good"], "prompt_name": "query"}, "prompt_name"),
        ({"inputs": ["good"], "parameters": {"top_k": 1}}, "top_k"),
        ({"instances": ["good"], "parameters": 1}, "parameters"),
        ({"instances": ["good"], "top_k": 1}, "top_k"),
        ({"instances": ["good"], "context": {"a": 1}}, "context"),
        ({"instances": ["good"], "inputs": ["bad"]}, "inputs"),
        ({"x": "good", "parameters": {"top_k": 1}}, "top_k"),
        ({"x": "good", "prompt_name": "query"}, "prompt_name"),
        ([{"x": "good", "prompt_name": "query"}], "prompt_name"),
    ],
)
def test_unused_request_key_is_rejected(body, key):
    assert key in get_error(TEXT, body, JSON)


def test_tracing_keys_are_accepted():
    body = {"instances": [[1, 2]], "requestId": "a", "metadata": {"b": 1}, "parameters": {}}
    assert predict_rows(PAIR, body, JSON) == [[1, 2]]


def test_input_may_be_named_parameters():
    assert predict_rows({"parameters": "float32"}, {"parameters": 1}, JSON) == [1]


def test_only_an_integer_index_makes_an_object_a_column():
    assert invoke_echo(TEXT, {"x": {"title": "Hi", "body": "Good"}}, JSON).status == 400
    assert predict_rows(TEXT, {"x": {"0": "Hi", "7": "Good"}}, JSON) == ["Hi", "Good"]


def test_nan_does_not_admit_an_unpaired_surrogate():
    assert "not valid JSON" in get_error(TEXT, '{"id": NaN, "instances": ["\\ud800"]}', JSON)
