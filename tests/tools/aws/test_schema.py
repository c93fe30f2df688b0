"""An update compares the new archive's schema with the deployed one."""

import shutil

import pytest

from inference_kit.tools.aws.endpoint.schema import find_breaking_changes, read_schema
from inference_kit.tools.model_records import write_record
from inference_kit.tools.package.stored_sample import COLUMNS_RECORD
from tests.tools.aws.inspection import SHOP_FLAGS, create_unmanaged_endpoint, make_bucket

KIT = "import inference_kit as ik\n"


def make_script(keywords):
    return {"inference.py": f"{KIT}handler = ik.make_handler({keywords})\n"}


@pytest.fixture
def read_test_schema(models, tmp_path_factory):
    def read_archive_schema(model="tabular", files=None, model_path="1"):
        root = tmp_path_factory.mktemp("archive")
        shutil.copytree(models / model / "1", root / model_path)
        (root / "code").mkdir()
        for name, text in (make_script("") | (files or {})).items():
            (root / "code" / name).write_text(text)
        return read_schema(root)

    return read_archive_schema


@pytest.mark.parametrize(
    ("old_files", "new_files", "expected"),
    [
        (
            {"labels.txt": "cat\ndog\n"},
            {"labels.txt": "dog\ncat\nfox\n"},
            ['~ labels.0: "cat" -> "dog"', '~ labels.1: "dog" -> "cat"', '+ labels.2: "fox"'],
        ),
        ({"labels.txt": "\ufeffcat \r\n\r\ndog"}, {"inference.py": "labels = ['cat', 'dog']"}, []),
        (
            {"labels.json": '{"1": "cat"}'},
            {"labels.json": '{"2": "cat"}'},
            ["- labels.1", "+ labels.2"],
        ),
        (
            {"labels.json": '{"1": "cat"}'},
            {"labels.txt": "cat", "inference.py": "names = dict(enumerate(labels, start=1))"},
            [],
        ),
        ({"inference.py": "CLASS_NAMES = ('cat',)"}, {}, ['- labels.0: "cat"']),
        (
            {"inference.py": "def postprocess(outputs): return {'score': 1}"},
            {"inference.py": "def postprocess(outputs): return {'risk': 1}"},
            ["- response_keys.score", "+ response_keys.risk"],
        ),
        (
            make_script("request_inputs={'text': str}"),
            make_script("request_inputs={'review': str}"),
            [
                "- signatures.serving_default.inputs.text",
                "+ signatures.serving_default.inputs.review",
            ],
        ),
        (
            make_script("request_inputs={'x': ('float32', (-1, 4))}"),
            make_script("request_inputs={'x': ('float32', (-1, 5))}"),
            ['~ signatures.serving_default.inputs.x: "float32 [-1, 4]" -> "float32 [-1, 5]"'],
        ),
        (
            make_script("request_inputs={'text': str}"),
            make_script("request_inputs={'text': str, 'language': str | None}"),
            [],
        ),
        (make_script("columns=['a', 'b']"), make_script("columns=['b', 'a']"), ["~ columns"]),
        ({}, make_script("columns=['a', 'b']"), []),
    ],
)
def test_script_and_label_changes(read_test_schema, old_files, new_files, expected):
    lines = find_breaking_changes(
        *(read_test_schema(files=files) for files in (old_files, new_files))
    )
    assert len(lines) == len(expected) and all(map(str.startswith, lines, expected)), lines


def test_signature_changes(read_test_schema):
    lines = find_breaking_changes(read_test_schema("echo_float32"), read_test_schema("echo_int32"))
    assert [line.split(":")[0] for line in lines] == [
        "~ signatures.serving_default.inputs.x",
        "~ signatures.serving_default.outputs.y",
    ]
    assert not find_breaking_changes(read_test_schema(), read_test_schema(model_path="renamed/7"))
    full = read_test_schema("many_signatures")
    reduced = {key: value for key, value in full.items() if key != "signatures.other"}
    assert find_breaking_changes(full, reduced) and not find_breaking_changes(reduced, full)


def test_recorded_column_order_is_compared(models, tmp_path):
    schemas = []
    directory = shutil.copytree(models / "echo_float32/1", tmp_path / "1")
    for names in (["a", "b"], ["b", "a"]):
        write_record(directory, COLUMNS_RECORD, {"columns": {"serving_default": names}})
        schemas.append(read_schema(tmp_path))
    assert find_breaking_changes(*schemas) == [
        '~ columns.serving_default: ["a", "b"] -> ["b", "a"]'
    ]


def test_update_stops_unless_change_is_allowed(aws, run_cli, make_archive):
    run_cli("deploy", make_archive(), *SHOP_FLAGS)
    resources = aws.list_resources()
    update = ("deploy", make_archive(model="echo_int32"), *SHOP_FLAGS)
    for flags in [(), ("--dry-run",)]:
        exit_code, output = run_cli(*update, *flags)
        assert exit_code == 1 and "--allow-schema-change" in output
        assert '- signatures.serving_default.inputs.features: "float32 [-1, 30]"' in output
    assert aws.list_resources() == resources and not aws.updates
    assert run_cli(*update, "--allow-schema-change")[0] == 0


def test_overwritten_s3_archive_is_compared_by_hash(aws, run_cli, make_archive):
    def deploy_from_s3(*argv, **archive_options):
        aws.client("s3").upload_file(str(make_archive(**archive_options)), "models", "m.tar.gz")
        return run_cli("deploy", *argv, *SHOP_FLAGS)

    make_bucket(aws, "models")
    uri = "s3://models/m.tar.gz"
    assert deploy_from_s3(uri)[0] == deploy_from_s3(uri, files={"code/notes": "v2"})[0] == 0
    for argv in ([uri], ["--env", "A=1"], [make_archive("local.tar.gz", model="echo_int32")]):
        exit_code, output = deploy_from_s3(*argv, model="echo_int32")
        assert exit_code == 1 and "schema hashes differ" in output and "overwritten" in output


def test_unreadable_archive_of_unmanaged_endpoint_is_reported(aws, run_cli, make_archive):
    create_unmanaged_endpoint(aws)
    exit_code, output = run_cli("deploy", make_archive(), *SHOP_FLAGS, "--take-over")
    assert exit_code == 0 and "the schema was not compared" in output
