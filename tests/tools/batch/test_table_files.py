"""A job's files are matched to the first, and a line has one meaning in any chunk."""

import gzip
import io

import pandas as pd
import pytest

from inference_kit.codecs.table.columns import ColumnMatcher
from inference_kit.codecs.table.job_header import decode_job_header
from inference_kit.options import Options, parse_environment_options
from inference_kit.tensors.signature import Signature, parse_tensor_specs
from inference_kit.tools.batch.column_names import find_column_names
from inference_kit.tools.batch.rules import JobFlags, derive_job_rules
from inference_kit.tools.batch.table_files import inspect_with_matcher
from tests.tables import (
    ANY_WIDTH,
    CSV,
    JSON,
    PAIR,
    PARQUET,
    PEOPLE,
    TEXT,
    VECTOR,
    get_error,
    invoke_echo,
    predict_lines,
)

OSLO = {"age": 1.5, "city": "Oslo"}
CONTACTS = {"name": str, "email": str, "age": "float32"}


def make_signature(inputs):
    return Signature("serving_default", parse_tensor_specs(inputs), {})


@pytest.fixture
def start_job(monkeypatch):
    """A function that inspects files named "0", "1", ..., and sets the job's environment."""

    def inspect_tables(inputs, *tables, suffix=".csv", single_record=False, **options):
        env = {f"INFERENCE_KIT_{name.upper()}": value for name, value in options.items()}
        matcher = ColumnMatcher(make_signature(inputs), Options(**parse_environment_options(env)))
        bodies = [table if isinstance(table, bytes) else table.encode() for table in tables]
        files = [(str(index), io.BytesIO(body)) for index, body in enumerate(bodies)]
        rules = derive_job_rules({f"a{suffix}": 1}, JobFlags(single_record=single_record))
        inspection = inspect_with_matcher(matcher, files, rules)
        for name, value in (rules.make_platform_variables() | env | inspection.environment).items():
            monkeypatch.setenv(name, value)
        return inspection

    return inspect_tables


@pytest.mark.parametrize(
    ("inputs", "table", "expected"),
    [
        (PAIR, "1,234.0;0.5\n1,234;7\n1,234;7", [[1234, 0.5], [1234, 7], [1234, 7]]),
        (PAIR, "1,234;7\n" * 20 + "0,5;1", [[1.234, 7]] * 20 + [[0.5, 1]]),
        (PAIR, "1,234;7\n" * 20 + "?;0,5\n1;0,5", [[1.234, 7]] * 20 + ["error", [1, 0.5]]),
        (PAIR, "1,234;7\nVersion;1.5", ["error", "error"]),
        (PAIR, "1,234;7\n1;2", ["error", [1, 2]]),
        (PAIR, "1;2\n1,5\n3;4", [[1, 2], "error", [3, 4]]),
        (PAIR, '"1,5",2\n"1,234",3', [[1.5, 2], "error"]),
        (PAIR, "1,2\nunknown,unknown\nfoo,bar\n3,4", [[1, 2], "error", "error", [3, 4]]),
        (PAIR, "a,b\n1,2\n\n,\nfoo,bar", ["header", [1, 2], "blank", "blank", "error"]),
        (PAIR, "x_1,x_0\n2,1\n4,3", ["header", [1, 2], [3, 4]]),
        (ANY_WIDTH, ",0,1\n0,5,6\n1,7,8", ["header", [5, 6], [7, 8]]),
        (VECTOR, "1\nUSD 5\n\n3", [1, "error", "blank", 3]),
        (PEOPLE, "\ufeffCity;ID;Age\r\nOslo;7;1,5\r\nOslo;8;1,5", ["header", OSLO, OSLO]),
        (PEOPLE, "sep=;\nage;city\n1,5;Oslo", ["blank", "header", OSLO]),
        (PEOPLE, "city,age\nOslo,1.5\nOslo,1.5\nTotal,3", ["header", OSLO, OSLO, "error"]),
        (TEXT, "x\nhello; you", ["header", "hello; you"]),
    ],
)
def test_chunk_boundaries_do_not_affect_the_output(start_job, inputs, table, expected):
    assert not start_job(inputs, table).errors
    lines = table.splitlines(keepends=True)
    for size in (1, 2, len(lines)):
        chunks = ["".join(lines[start : start + size]) for start in range(0, len(lines), size)]
        outputs = [predict_lines(inputs, chunk, error_lines=True) for chunk in chunks]
        assert [line for output in outputs for line in output] == expected


def test_title_gets_a_blank_line_unless_it_is_sent_alone(start_job):
    start_job(PEOPLE, table := "Report,\n,\nage,city\n1.5,Oslo")
    assert predict_lines(PEOPLE, table) == ["blank", "blank", "header", OSLO]
    assert "title" in start_job(PEOPLE, table, single_record=True).errors["0"]
    assert not start_job(PEOPLE, "sep=;\nage;city\n1;a", single_record=True).errors


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        (CONTACTS, {}),
        (CONTACTS, {"columns": "name,email,age"}),
        ({"x": ("float32", (-1, 3))}, {}),
        ({"x": (str, (-1, 3))}, {}),
        (VECTOR, {"columns": ",,x"}),
    ],
)
@pytest.mark.parametrize(
    "table",
    [
        "Ann Lee,ann@example.com,NA\nBob Ray,bob@example.com,37",
        "Ann Lee,ann@example.com,unknown\nBob Ray,bob@example.com,37",
        "Ann Lee,555-0100,,\nBob Ray,555-0199,41,7",
    ],
)
def test_environment_never_contains_a_record(start_job, inputs, options, table):
    environment = start_job(inputs, table, **options).environment
    assert environment.keys() <= {"INFERENCE_KIT_HEADER", "INFERENCE_KIT_SEPARATOR"}


def test_environment_contains_only_the_header_line(start_job):
    table = gzip.compress(b"Salaries of May\ncity,age\nAnn Lee,70250.5\n")
    environment = start_job(PEOPLE, table, suffix=".csv.gz").environment
    assert decode_job_header(environment["INFERENCE_KIT_TABLE_SAMPLE"]) == "city,age\n"


@pytest.mark.parametrize(
    ("inputs", "tables", "rejected"),
    [
        (PAIR, ["1,2", "a,b\n1,2", "b,a\n2,1", "3,4"], "12"),
        (PAIR, ["a,b\n1,2", "B_cm,A_cm\n2,1", "b,a\n2,1", "2,1", "a;b\n1;2"], "1234"),
        (PAIR, ["a,b\n1,2", "A, B\n1,2", "Export of June\na,b\n1,2", "\n"], ""),
        (PEOPLE, ["age,city\n1,a", "city,age\n2,1", "1,2", "id,age,city\n1,2,a"], "123"),
        (PEOPLE, ["1,2", "age,city\n1,a"], "0"),
        (TEXT, ["x\ngood", "comment\nbad"], "1"),
    ],
)
def test_file_with_other_columns_is_rejected(start_job, inputs, tables, rejected):
    assert sorted(start_job(inputs, *tables).errors) == list(rejected)


def test_columns_admits_files_with_and_without_a_header(start_job):
    assert list(start_job(PAIR, "1,2", "a,b\n1,2", "b,a\n2,1", columns="a,b").errors) == ["2"]
    assert predict_lines(PAIR, "1,2") + predict_lines(PAIR, "A,B\n1,2") == [
        [1, 2],
        "header",
        [1, 2],
    ]


def test_parquet_files_are_matched_by_name_or_rejected(start_job):
    frame = pd.DataFrame({"a": [1], "b": [2]})
    files = [frame.to_parquet(), frame[["b", "a"]].to_parquet(), frame.to_parquet(), b"PAR1"]
    assert sorted(start_job(PAIR, *files, suffix=".parquet").errors) == ["1", "3"]
    assert not start_job({"a": "int64", "b": "int64"}, *files[:3], suffix=".parquet").errors
    assert not start_job(PAIR, *files[:3], suffix=".parquet", columns="a,b").errors


@pytest.mark.parametrize(
    ("inputs", "table", "first_record", "second_record"),
    [
        (TEXT, "review\ngood", "review", "good"),
        (PAIR, "0,1\n1.5,2.5", [0, 1], [1.5, 2.5]),
        (PAIR, "2023,2024\n1,2", [2023, 2024], [1, 2]),
        (VECTOR, "0\n1.5", 0, 1.5),
        (VECTOR, "price\n1.5", "error", 1.5),
    ],
)
def test_ambiguous_first_line_requires_a_flag(
    start_job, inputs, table, first_record, second_record
):
    assert "--header or --no-header" in start_job(inputs, table).errors["0"]
    start_job(inputs, table, header="false")
    assert predict_lines(inputs, table, error_lines=True) == [first_record, second_record]
    start_job(inputs, table, header="true")
    assert predict_lines(inputs, table) == ["header", second_record]
    assert predict_lines(inputs, table.split("\n")[1]) == [second_record]


@pytest.mark.parametrize("options", [{"decimal": ","}, {"separator": ";"}])
def test_one_column_accepts_decimal_commas(start_job, options):
    start_job(VECTOR, "x\n1,5\n2,5", **options)
    assert predict_lines(VECTOR, "x\n1,5") + predict_lines(VECTOR, "2,5") == ["header", 1.5, 2.5]


def test_conflicting_files_determine_no_decimal_separator(start_job):
    start_job(PAIR, "0.5;1", "0,5;1")
    assert "--decimal" in get_error(PAIR, "1,234;1")


def test_category_named_total_is_a_record(start_job):
    start_job(PEOPLE, "city,age\na,1")
    assert predict_lines(PEOPLE, "a,5\nb,5\nTotal,7")[-1] == {"age": 7, "city": "Total"}


def test_wide_header_fits_the_environment(start_job):
    inputs, header = {"x": ("float32", (-1, 2000))}, ",".join(f"pixel{n}" for n in range(2000))
    table = f"{header}\n{','.join(['0.125'] * 2000)}"
    assert len(start_job(inputs, table).environment["INFERENCE_KIT_TABLE_SAMPLE"]) <= 10_240
    assert predict_lines(inputs, table)[0] == "header"


def test_job_without_variables_infers_no_number_format(monkeypatch):
    monkeypatch.setenv("SAGEMAKER_BATCH", "true")
    assert "--decimal" in get_error(PAIR, "1,234.0;0.5\n1,234;7")
    assert predict_lines(PAIR, "a,b\n1,2") == ["header", [1, 2]]
    monkeypatch.setenv("SAGEMAKER_BATCH_STRATEGY", "SINGLE_RECORD")
    assert "--header" in get_error(PAIR, "a,b\n")
    assert invoke_echo(PAIR, "a,b\n1,2", CSV, CSV, header=True).text == "x_0,x_1\n1.0,2.0"


@pytest.mark.parametrize(
    ("inputs", "body", "content_type", "expected"),
    [
        (PAIR, b"a,b\n1,2", CSV, ("a", "b")),
        (PAIR, b";a;b\n0;1,5;2", CSV, ("a", "b")),
        (VECTOR, b"price\n1", CSV, ("price",)),
        (PAIR, pd.DataFrame({"b": [1], "a": [2]}).to_parquet(), PARQUET, ("b", "a")),
        (PAIR, pd.DataFrame({"vector": [[1, 2]]}).to_parquet(), PARQUET, ()),
        (PAIR, b"1,2", CSV, ()),
        (PAIR, b"x_0,x_1\n1,2", CSV, ()),
        (PAIR, b"[[1, 2]]", JSON, ()),
        (ANY_WIDTH, b"a,b\n1,2", CSV, ()),
        (TEXT, b"good\nbad", CSV, ()),
        (PEOPLE, b"age,city\n1,a", CSV, ()),
    ],
    ids=range(11),
)
def test_sample_records_only_positional_column_names(
    tmp_path, inputs, body, content_type, expected
):
    assert find_column_names(tmp_path, body, content_type, make_signature(inputs)) == expected
