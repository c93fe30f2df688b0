import json

import pytest

CSV, LINES = "text/csv", "application/jsonlines"
ROWS = [[1.5, 2.0], [3.0, -4.25]]
PEOPLE = [{"greeting": "hi 007", "months": 24.0}, {"greeting": "hi Zoë", "months": 42.0}]


@pytest.mark.parametrize(
    "body",
    [
        "1.5,2\r3,-4.25\r",
        "\n\n1.5,2\n\n3,-4.25\n , \n",
        "1.5\t2\n3\t-4.25",
        "1.5|2\n3|-4.25",
        "1.5;2\n3;-4.25",
        "1,5\t2\n3\t-4,25",
        '"1,5","2"\n"3","-4,25"',
        "+1.5,02\n3.,-.425E1",
        "1.5,2,\n3,-4.25,\n",
        "a;b\r\n1,5;2\r\n3;-4,25\r\n",
        "Report 2024\n\na,b\n1.5,2\n3,-4.25",
        "Report,\n,\na,b\n1.5,2\n3,-4.25",
        "sep=;\na;b\n1,5;2\n3;-4,25",
        "sep=;\n1,5;2\n3;-4,25",
        ",a,b\n0,1.5,2\n1,3,-4.25",
        "x_1,x_0\n2,1.5\n-4.25,3",
    ],
)
def test_numeric_csv_dialects_parse_equally(call, body):
    assert call("echo_float32", body, CSV).predictions == ROWS


@pytest.mark.parametrize(
    ("body", "media"),
    [
        (" AGE , Name\n2,007\n3.5,Zoë".encode(), CSV),
        ("People\nname;age\n007;2\nZoë;3,5".encode("utf-8-sig"), CSV),
        ("name,age\n007,2\nZoë,3.5".encode("cp1252"), "text/csv; charset=windows-1252"),
        ("name\tage\n007\t2\nZoë\t3.5".encode("utf-16"), 'text/csv; charset="UTF-16"'),
        ("name\tage\n007\t2\nZoë\t3.5".encode(), "text/tab-separated-values"),
    ],
)
def test_named_csv_dialects_parse_equally(call, body, media):
    assert call("mixed", body, media).predictions == PEOPLE


@pytest.mark.parametrize(
    ("model", "body", "mentions"),
    [
        ("echo_float32", "1,2\n\n3,\n", ["line 3", "column 2", "empty"]),
        ("echo_float32", "a,b\n1,2\n3", ["line 3", "column 2"]),
        ("echo_float32", "1,2\n3,4,5", ["line 2", "column 3"]),
        ("echo_float32", "?,?\n3,4", ["line 1"]),
        ("echo_float32", "12kg,13kg\n3,4", ["line 1"]),
        ("echo_float32", "a,1\n3,4", ["line 1"]),
        ("echo_float32", "1,2\n1_0,4", ["line 2"]),
        ("echo_float32", "1,2\n1e999,4", ["line 2"]),
        ("echo_float32", '"1,234",2', ["line 1", "thousands"]),
        ("echo_float32", "1.234;2", ["line 1", "thousands"]),
        ("echo_float32", "1.234;2,5", ["line 1", "--decimal"]),
        ("echo_float32", "a,b\n", ["no rows"]),
        ("echo_vector", "1\n\n2", ["line 2", "empty"]),
        ("echo_vector", "1,5\n2,5", ["line 1", "extra"]),
        ("echo_text", "a\n\nb", ["line 2", "empty"]),
        ("echo_text", 'a\n"b\nc', ["line 2", "never closed"]),
        ("mixed", "007,2", ["'age'", "'name'", "columns"]),
        ("mixed", "name,aeg\na,2", ["'aeg'"]),
        ("parse_examples", "x,x,tag,cuont\n1,2,a,3", ["'cuont'"]),
        ("echo_vector", "x\nabc\n1", ["line 2"]),
        ("mixed", "name\na", ["'age'"]),
        ("mixed", 'name,age\n"a\nb",2\nc,old', ["line 4", "column 2"]),
        ("mixed", "name,age\nZoë,2".encode("cp1252"), ["charset"]),
    ],
)
def test_errors_name_their_cause(call, model, body, mentions):
    assert call(model, body, CSV).has_error(*mentions)


@pytest.mark.parametrize(
    ("model", "body", "predictions"),
    [
        ("echo_float64", '"1,234.5",2', [[1234.5, 2]]),
        ("echo_float64", "1.234,5;1 000", [[1234.5, 1000]]),
        ("echo_int64", "9007199254740993,1.0", [[2**53 + 1, 1]]),
        ("echo_bool", "TRUE,0", [[True, False]]),
        ("echo_text", '007\n""\na;b', ["007", "", "a;b"]),
        ("echo_text", "X\n007", ["007"]),
        ("echo_text", "id;x\n1;a,b", ["a,b"]),
        ("echo_string", ' a, b \n" c",d', [["a", " b"], [" c", "d"]]),
        ("echo_vector", "Report\nof May\n\nx\n1", [1]),
        ("mixed", "Source,Lab\nname,city,age\na,b,1", [{"greeting": "hi a", "months": 12}]),
        ("echo_string", "a,\nx,y", [["a", ""], ["x", "y"]]),
        ("echo_one_per_row", "1\n2\n\n", [1, 2]),
        ("echo_ids", "1\n2", [1, 2]),
        ("echo_square", "1,2,3,4", [[[1, 2], [3, 4]]]),
        ("parse_examples", "x_0,x_1,Tag\n1,2,07", [{"tag": "07", "total": 3}]),
        ("four_inputs", "time,os,browser" + ",actions" * 5 + "\n12,3,2,0,0,0,6,140", [[14635]]),
    ],
)
def test_cells_are_typed_by_the_model(call, model, body, predictions):
    assert call(model, body, CSV).predictions == predictions


@pytest.mark.parametrize("first", [7, 2**53 + 1])
def test_multi_chunk_table_preserves_rows_and_integers(call, first):
    rows = [[first, 0], *([at, -at] for at in range(100_000))]
    body = "".join(f"{a},{b}\n" for a, b in rows) + "1.0,2"
    assert call("echo_int64", body, CSV).predictions == [*rows, [1, 2]]


def test_columns_name_a_table_with_no_header_and_skip_the_rest(call):
    columns = [None, "name", "age"]
    assert call("mixed", "7,007,2\n8,Zoë,3.5", CSV, columns=columns).predictions == PEOPLE
    with_header = "age,id,name\n2,7,007\n3.5,8,Zoë"
    assert call("mixed", with_header, CSV, columns=columns).predictions == PEOPLE


def test_columns_orders_a_single_input_by_header(call):
    assert call("echo_float32", "b,a\n2,1.5\n-4.25,3", CSV, columns=["a", "b"]).predictions == ROWS


def test_rows_of_different_lengths_are_padded(call):
    assert call("echo_ids", "1\n2,3,4\n5,6,", CSV, pad_value=0).predictions == [
        [1, 0, 0],
        [2, 3, 4],
        [5, 6, 0],
    ]


def test_csv_response_rejects_line_breaks(call):
    assert call("echo_text", ["a\nb"], accept=CSV).has_error(LINES, status=406)


class TestBatchJob:
    @pytest.fixture(autouse=True)
    def batch_job(self, monkeypatch):
        monkeypatch.setenv("SAGEMAKER_BATCH", "true")

    def test_chunk_yields_one_output_line_per_line(self, call):
        chunks = ["name,age\na,1\n\n", "b,2\n", "name,age", "\n"]
        lines = [call("mixed", chunk, CSV, CSV, columns=["name", "age"]).lines for chunk in chunks]
        assert lines == [
            ["greeting,months", "hi a,12.0", ""],
            ["hi b,24.0"],
            ["greeting,months"],
            [""],
        ]

    def test_header_without_job_columns_is_rejected(self, call):
        assert call("mixed", "name,age\na,1", CSV, CSV).has_error("INFERENCE_KIT_COLUMNS")
        swapped = call("mixed", "age,name\n1,a", CSV, CSV, columns=["name", "age"])
        assert swapped.has_error("same order")

    def test_columns_suggested_by_the_error_are_accepted(self, call, monkeypatch):
        table = "ID;Age;Name;Note\n7;1,5;a;x"
        assert call("mixed", table, CSV, CSV).has_error("'ID,Age,Name,Note'", "--columns")
        monkeypatch.setenv("INFERENCE_KIT_COLUMNS", ",Age,Name,")
        assert call("mixed", table, CSV, CSV).lines == ["greeting,months", "hi a,18.0"]

    def test_json_lines_stay_aligned(self, call):
        lines = call("echo_int32", "[1,2]\n\n[3,4]\n", LINES, LINES).lines
        assert [json.loads(line)["predictions"] for line in lines] == [[[1, 2]], [], [[3, 4]]]

    def test_invalid_records_get_error_lines(self, call):
        body = 'x\n1\nabc\n"2\n-3\n\n4'
        lines = call("positive", body, CSV, LINES, "tfs-error-lines=true").lines
        statuses = [next(iter(json.loads(line))) for line in lines]
        assert statuses == ["header", "predictions", *["error"] * 3, "predictions", "predictions"]
        assert "'abc'" in lines[2] and json.loads(lines[5]) == {"predictions": []}
        assert json.loads(lines[6]) == {"predictions": [4]}


@pytest.mark.parametrize("body", ["[1,2]\n{\n[300,1]\n[3]\n[5,6]", "{", "[1,2]"])
def test_error_lines_yield_a_line_per_record(call, body):
    lines = call("echo_uint8", body, LINES, CSV, error_lines=True).lines
    valid = {"[1,2]": "1,2", "[5,6]": "5,6"}
    for line, record in zip(lines, body.split("\n"), strict=True):
        assert line == valid[record] if record in valid else line.lstrip('"').startswith("error: ")


def test_outputs_without_a_row_per_record_reject_line_formats(call):
    response = call("many_signatures", "1\n2", CSV, CSV, "tfs-signature=other")
    assert response.has_error("tfs-outputs", status=406)
