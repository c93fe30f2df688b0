"""`transform` with local paths, through the real local endpoint."""

import gzip
import io
import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from inference_kit.codecs import tfrecord
from inference_kit.tools.archive.staging import stage_model
from inference_kit.tools.batch import local
from inference_kit.tools.batch.rules import MB, JobFlags, derive_job_rules
from inference_kit.tools.cli import main
from inference_kit.tools.codegen.settings import ScriptSettings


@pytest.fixture(scope="module")
def endpoint(models):
    rules = derive_job_rules({"a.csv": 1}, JobFlags())
    with (
        stage_model(models, ScriptSettings()) as root,
        local.start_batch_endpoint(root, rules, {}) as client,
    ):
        yield client


@pytest.fixture
def job(endpoint, tmp_path):
    """A function that runs a job on {name: content}, and returns its failures and outputs."""
    source, output = tmp_path / "in", tmp_path / "out"

    def run_job(model, contents, **flags):
        for name, content in contents.items():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).write_bytes(content)

        class ModelClient:
            def invoke(self, *request):
                return endpoint.invoke(*request, model=model)

        files = local.map_output_paths(source, output)
        rules = derive_job_rules({str(path): 1 for path in files}, JobFlags(**flags))
        return local.run_job(ModelClient(), files, rules).failures

    def read_outputs():
        actual = (path for path in output.rglob("*") if path.is_file())
        return {path.relative_to(output).as_posix(): path.read_bytes() for path in actual}

    return lambda *arguments, **flags: (run_job(*arguments, **flags), read_outputs())


def test_chunks_are_assembled_in_order(job):
    table = b"".join(b"%d,%d\n" % (n, -n) for n in range(400_000))
    assert job("echo_int64", {"a.csv": table}, payload_mb=1) == ([], {"a.csv.out": table})


@pytest.mark.parametrize("single_record", [False, True])
def test_spreadsheet_file_stays_aligned(job, single_record):
    table = b"\xef\xbb\xbf1,2\r\n\r\n3,4\r\n5,6"
    failures, outputs = job("echo_int32", {"a.csv": table}, single_record=single_record)
    assert (failures, outputs) == ([], {"a.csv.out": b"1,2\n\n3,4\n5,6\n"})


def test_carriage_return_ends_a_line(job):
    assert job("echo_int32", {"a.csv": b"1,2\r3,4\r"}) == ([], {"a.csv.out": b"1,2\n3,4\n"})


@pytest.mark.parametrize("single_record", [False, True])
def test_gzipped_json_lines_keep_their_directories(job, single_record):
    compressed = gzip.compress(b"[1, 2]\n[3, 4]\n")
    contents = {
        "a/x.jsonl.gz": compressed,
        "b/x.jsonl.gz": compressed,
        ".DS_Store": b"?",
        "_SUCCESS": b"",
    }
    expected = b'{"predictions":[[1,2]]}\n{"predictions":[[3,4]]}\n'
    outputs = {"a/x.jsonl.gz.out": expected, "b/x.jsonl.gz.out": expected}
    assert job("echo_int32", contents, single_record=single_record) == ([], outputs)


@pytest.mark.parametrize("single_record", [False, True])
def test_tfrecords_yield_a_line_per_record(job, single_record):
    body = tfrecord.write_records([b"a", b"bb\n"])
    failures, outputs = job("byte_lengths", {"a.tfrecord": body}, single_record=single_record)
    rows = [json.loads(line)["predictions"] for line in outputs["a.tfrecord.out"].splitlines()]
    assert not failures and [row["length"] for (row,) in rows] == [1, 3]


def test_invalid_image_fails_only_its_file(job, tmp_path):
    contents = {"invalid.png": b"\x89PNG truncated"}
    for level in range(9):
        Image.new("L", (1, 1), level).save(tmp_path / "one.png")
        contents[f"{level}.png"] = (tmp_path / "one.png").read_bytes()
    failures, outputs = job("echo_pixels", contents)
    assert len(failures) == 1 and "invalid.png" in failures[0]
    assert {name: json.loads(text)["predictions"] for name, text in outputs.items()} == {
        f"{level}.png.out": [[[[level] * 3]]] for level in range(9)
    }


@pytest.mark.parametrize(
    ("model", "name", "content", "fragments"),
    [
        ("echo_int32", "a.csv", b"1,2\n" * (MB // 4) + b"1,2\n3,x\n", "starts at line 262,145"),
        ("echo_int32", "a.csv", b"1,2\n3,4\r5,6\n", "misaligned"),
        ("echo_int32", "a.csv.gz", gzip.compress(b"1,2\n" * 99)[:-9], "a.csv.gz"),
        ("echo_int32", "a.csv.gz", b"1,2\n", "a.csv.gz"),
    ],
    ids=["invalid cell", "a carriage return inside a line", "truncated gzip", "no gzip"],
)
def test_failed_file_leaves_no_output(job, model, name, content, fragments):
    (failure,), outputs = job(model, {name: content}, payload_mb=1)
    assert fragments in failure and outputs == {}


def test_overlong_name_fails_only_its_file(job):
    long, too_long = "a" * 240 + ".csv", "b" * 250 + ".csv"
    (failure,), outputs = job("echo_int32", dict.fromkeys([long, too_long, "c.csv"], b"1,2\n"))
    assert too_long in failure and outputs == {f"{long}.out": b"1,2\n", "c.csv.out": b"1,2\n"}


def test_parquet_input_yields_parquet_output(job):
    frame = pd.DataFrame({"height": [1.0, 3.0], "weight": [2.0, 4.0]})
    failures, outputs = job("one_input_per_column", {"a.parquet": frame.to_parquet()})
    scores = pd.read_parquet(io.BytesIO(outputs["a.parquet.out"]))
    assert not failures and scores.to_dict("list") == {"score": [21, 43]}


@pytest.mark.slow
def test_memory_is_independent_of_input_size(endpoint, tmp_path):
    source = tmp_path / "a.csv"
    source.write_bytes((b",".join([b"0.123456789"] * 30) + b"\n") * 120_000)
    assert source.stat().st_size > 40 * MB

    class ModelClient:
        def invoke(self, *request):
            return endpoint.invoke(*request, model="tabular")

    rules = derive_job_rules({"a.csv": 1}, JobFlags(payload_mb=1))
    tracemalloc.start()
    try:
        result = local.run_job(ModelClient(), {source: tmp_path / "out"}, rules)
        assert tracemalloc.get_traced_memory()[1] < 12 * MB
    finally:
        tracemalloc.stop()
    assert result.record_count == 120_000


@pytest.mark.slow
def test_command_resumes_and_never_overwrites(models, tmp_path, capsys):
    source, output = tmp_path / "in", tmp_path / "out"
    source.mkdir()
    output.mkdir()
    rows = [b"%d,1.0000000000\n" % n for n in range(100_000)]
    rows[90_000] = b"?,1\n"
    (source / "a.csv").write_bytes(b"weight,height\n" + b"".join(rows))
    (source / "b.csv").write_bytes(b"1,1\n")
    (output / "b.csv.out").write_text("mine")
    argv = ["transform", str(models / "one_input_per_column"), str(source), str(output)]
    argv += ["--columns", "weight,height", "--error-lines", "--payload-mb", "1"]

    assert main(argv) == 1
    assert "nothing is overwritten" in capsys.readouterr().err
    assert main([*argv[:3], str(source / "out")]) == 1
    assert "inside the input" in capsys.readouterr().err
    assert main([*argv, "--resume", "--dry-run"]) == 0
    assert [path.name for path in output.iterdir()] == ["b.csv.out"]

    assert main([*argv, "--resume"]) == 0
    assert "100,001 records" in capsys.readouterr().out
    assert (output / "b.csv.out").read_text() == "mine"
    header, *lines = (output / "a.csv.out").read_text().splitlines()
    assert header == "score" and "error" in lines.pop(90_000).lower()
    np.testing.assert_array_equal(
        np.array(lines, float), np.delete(np.arange(1e5) * 10 + 1, 90_000)
    )


def test_command_matches_all_files_to_the_first(models, tmp_path, capsys):
    rows = "".join(f"{n:07};1,234;{'NA' if n == 70_000 else 0}\n" for n in range(80_000))
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.csv").write_text(f"id;height;weight\nfirst;0,5;0\n{rows}")
    (tmp_path / "in/b.csv").write_text("id;weight;height\nsecond;0;1\n")
    argv = ["transform", models / "one_input_per_column", tmp_path / "in", tmp_path / "out"]
    assert main([*map(str, argv), "--keep=id", "--missing=weight=1", "--payload-mb=1"]) == 1
    assert "b.csv: The file has 'id,weight,height'" in capsys.readouterr().err
    assert not (tmp_path / "out/b.csv.out").exists()
    scores = pd.read_csv(tmp_path / "out/a.csv.out", dtype=str).set_index("id")["score"]
    assert scores.index.tolist() == ["first", *(f"{n:07}" for n in range(80_000))]
    assert (scores.pop("first"), scores.pop("0070000"), set(scores)) == ("0.5", "11.234", {"1.234"})
