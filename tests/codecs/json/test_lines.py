import json

import pytest

from tests.tables import PAIR, PEOPLE, TEXT, get_error, predict_lines, predict_rows

LINES = "application/jsonlines"


def predict_records(call, body, model="echo_int32"):
    """Return each line's prediction, or "error"."""
    lines = call(model, body, LINES, LINES, error_lines=True).lines
    return [line.get("predictions", ["error"])[0] for line in map(json.loads, lines)]


@pytest.mark.parametrize(
    "body",
    [
        "\ufeff[1,2]\r\n\r\n[3,4]\r\n\r\n",
        "  [1,2]  \n  [3,4]",
        '{"x":[1,2]}\n{"x":[3,4]}',
        '{"instances":[[1,2]]}\n{"instances":[[3,4]]}',
        '[1,2]\n{"instances":[[3,4]]}',
        json.dumps({"instances": [[1, 2], [3, 4]]}, indent=2),
        json.dumps([{"x": [1, 2]}, {"x": [3, 4]}], indent=2),
    ],
)
@pytest.mark.parametrize("media", ["application/json", LINES, "application/jsons"])
def test_every_json_type_accepts_lines_and_documents(call, body, media):
    assert call("echo_int32", body, media).predictions == [[1, 2], [3, 4]]


@pytest.mark.parametrize("valid", [0, 1, 20_000])
@pytest.mark.parametrize("invalid", ["[1,2],[3\n4]", "[1\n2]\n[3,4],[5,6]", "[3,]\n[5,6]"])
def test_invalid_line_is_reported_by_number(call, valid, invalid):
    assert call("echo_int32", "[1,2]\n" * valid + invalid, LINES).has_error(f"Line {valid + 1} ")


def test_lines_are_never_joined_into_one_row(call):
    assert call("echo_int32", "1\n2", LINES).has_error("[-1, 2]")


def test_malformed_lines_get_error_lines(call):
    invalid = ["{", '"', "[" * 70 + "]" * 70, '{"instances": []}', "[1,2] [3,4]", "\udcff"]
    body = "".join(f"[{n},0]\n{line}\n\n" for n, line in enumerate(invalid * 900))
    expected = [expected for n in range(5400) for expected in ([n, 0], "error")]
    assert predict_records(call, body.encode(errors="surrogateescape")) == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("[3]", ["error"]),
        ("[3", ["error"]),
        ("[[1],[3]]", ["error"]),
        ("[3,4]", [[3, 4]]),
        ('{"x": [3,4]}\n', [[3, 4]]),
        ('{"instances": [[1,2],[3]]}', [[1, 2], "error"]),
    ],
)
def test_single_line_is_a_record_unless_it_is_a_request(call, line, expected):
    assert predict_records(call, line) == expected


def test_a_batch_job_keeps_blank_lines(call, monkeypatch):
    monkeypatch.setenv("SAGEMAKER_BATCH", "true")
    blank, row = '{"predictions":[]}', '{"predictions":[[1,2]]}'
    assert call("echo_int32", "\n[1,2]\n \n", LINES, LINES).lines == [blank, row, blank]
    assert call("echo_int32", "\n", LINES, LINES).lines == [blank]


@pytest.mark.parametrize("wrap", ["list", "instances", "lines"])
def test_columnar_path_validates_like_the_general_path(call, wrap):
    def invoke_model(rows, **options):
        body = {"list": rows, "instances": {"instances": rows}}.get(wrap)
        body = body or "\n".join(map(json.dumps, rows))
        return call("one_input_per_column", body, **options)

    rows = [{"height": [n], "weight": [0.5]} for n in range(400)]
    assert invoke_model(rows).predictions == [[n + 5] for n in range(400)]
    assert invoke_model([*rows, {"height": [1]}]).has_error("Row 400")
    depth = {"lines": 2, "list": 3, "instances": 4}[wrap]
    assert invoke_model(rows, max_json_depth=depth).status == 200
    assert invoke_model(rows, max_json_depth=depth - 1).has_error("max_json_depth")
    lines = invoke_model(
        [{"height": [1e39], "weight": [1]}, *rows], accept=LINES, error_lines=True
    ).lines
    assert ["error" in line for line in lines] == [True] + [False] * 400


@pytest.mark.parametrize("line_count", [2, 500])
@pytest.mark.parametrize(
    ("inputs", "value", "expected"),
    [
        (TEXT, "good", "good"),
        (TEXT, ["good"], "good"),
        (PAIR, [1, 2], [1, 2]),
        (PAIR, [[1, 2]], [1, 2]),
        ({"inputs": str}, "good", "good"),
        (PEOPLE, {"age": 1, "city": "a"}, {"age": 1, "city": "a"}),
        (PEOPLE, {"age": [1], "city": ["a"]}, {"age": 1, "city": "a"}),
    ],
)
def test_lines_of_inputs_are_records(inputs, value, expected, line_count):
    line = json.dumps({"inputs": value}) + "\n"
    assert predict_rows(inputs, line * line_count, LINES) == [expected] * line_count
    assert predict_lines(inputs, line, LINES) == [expected]


@pytest.mark.parametrize("key", ["x", "inputs"])
def test_parameters_in_a_line_are_rejected(key):
    line = json.dumps({key: "good", "parameters": {"top_k": 1}}) + "\n"
    assert "parameters" in get_error(TEXT, line * 2, LINES)
