import json
import subprocess
import sys

import pytest

from inference_kit.tools import model_records
from inference_kit.tools.check import run_static_checks, unpack_temporarily
from inference_kit.tools.dependencies import kit as bundled_kit
from inference_kit.tools.targets import get_target
from tests.packaging_support import (
    create_files,
    create_manual_archive,
    get_exported_models,
    run_cli,
)
from tests.tools.optimize.models import get_model

HANDLER = "def handler(data, context):\n    return data.read(), 'application/json'\n"
SCRIPT, MODEL = "code/inference.py", object()
MULTI_MODEL_ENV = {"SAGEMAKER_MULTI_MODEL": "true"}


def build_archive(directory, files):
    if MODEL not in files.values():
        files = {"1": MODEL, **files}
    return create_manual_archive(
        directory,
        {n: get_exported_models() / "tf1/1" if c is MODEL else c for n, c in files.items()},
    )


def list_faults(path, image, env=None):
    with unpack_temporarily(path, include_weights=False) as root:
        return [
            finding for finding in run_static_checks(root, image, env or {}) if finding.is_fault
        ]


def list_fault_rules(directory, files, image=None, env=None):
    return [
        fault.rule for fault in list_faults(build_archive(directory, files), get_target(image), env)
    ]


def make_wheel_files(tag):
    return {SCRIPT: HANDLER, "code/lib/x-1.dist-info/WHEEL": f"Tag: {tag}\n"}


@pytest.mark.parametrize(
    ("rule", "files"),
    [
        ("no-version-folder", {".": MODEL}),
        ("no-version-folder", {"model/v1": MODEL}),
        ("empty-version", {"2/notes.txt": ""}),
        ("unreadable-model", {"2/saved_model.pb": "junk"}),
        ("model-names", {"1": MODEL, "01": MODEL}),
        ("model-names", {"a/m/1": MODEL, "b/m/1": MODEL}),
        ("misplaced-code", {"inference.py": HANDLER}),
        ("misplaced-code", {"m/1": MODEL, "m/code/inference.py": HANDLER}),
        ("misplaced-code", {"code/serve.py": HANDLER}),
        ("no-handler", {SCRIPT: "def input_handler(data, context): pass"}),
        ("no-handler", {SCRIPT: "def handler(data): pass"}),
        ("syntax", {SCRIPT: "def handler(:"}),
        ("missing-import", {SCRIPT: HANDLER + "import tensorflow as tf"}),
        ("missing-import", {SCRIPT: HANDLER + "from tensorflow_serving.apis import predict_pb2"}),
        ("missing-import", {SCRIPT: HANDLER + "def late():\n    from PIL import Image"}),
        ("missing-import", {SCRIPT: HANDLER + "import helpers", "code/helpers.py": "import cv2"}),
        ("missing-import", {SCRIPT: HANDLER + "from . import helpers", "code/helpers.py": ""}),
        (
            "hidden-requirements",
            {SCRIPT: HANDLER, "code/lib/a.py": "", "code/requirements.txt": "b"},
        ),
        ("foreign-wheel", make_wheel_files("cp310-cp310-manylinux2014_x86_64")),
        ("foreign-wheel", make_wheel_files("cp312-cp312-manylinux2014_aarch64")),
        ("foreign-wheel", make_wheel_files("cp312-cp312-manylinux_2_39_x86_64")),
        ("foreign-wheel", {SCRIPT: HANDLER, "code/lib/x/_x.cpython-312-darwin.so": ""}),
        ("shadowed-package", {SCRIPT: HANDLER, "code/lib/google/protobuf/__init__.py": ""}),
        ("shadowed-package", {SCRIPT: HANDLER, "code/json.py": ""}),
        ("default-model", {"a/1": MODEL, "b/1": MODEL}),
    ],
)
def test_fault_is_reported_with_its_rule_id_and_fix(tmp_path, capsys, rule, files):
    assert run_cli("check", build_archive(tmp_path, files), "--json") == 1
    report = json.loads(capsys.readouterr().out)
    (fault,) = [finding for finding in report["findings"] if finding["is_fault"]]
    assert (fault["rule"], report["ok"]) == (rule, False)
    assert fault["problem"] and fault["fix"]


@pytest.mark.parametrize(
    "files",
    [
        {},
        {SCRIPT: "\ufeff" + HANDLER + "import numpy, requests, json\nfrom google import protobuf"},
        {SCRIPT: HANDLER + "try:\n    import ujson\nexcept ImportError:\n    pass"},
        {SCRIPT: HANDLER + "if __name__ == '__main__':\n    import tensorflow"},
        {SCRIPT: HANDLER + "import PIL", "code/requirements.txt": "Pillow==11.0.0"},
        {SCRIPT: "from helpers import handler", "code/helpers.py": HANDLER},
        make_wheel_files("cp39-abi3-manylinux_2_28_x86_64"),
    ],
)
def test_valid_archive_has_no_faults(tmp_path, files):
    assert list_fault_rules(tmp_path, files) == []


def test_older_images_lack_numpy(tmp_path):
    assert list_fault_rules(tmp_path, {SCRIPT: HANDLER + "import numpy"}, "2.19") == [
        "missing-import"
    ]


def test_environment_selects_the_default_model(tmp_path):
    files, name = {"a/1": MODEL, "b/1": MODEL}, "SAGEMAKER_TFS_DEFAULT_MODEL_NAME"
    assert list_fault_rules(tmp_path, files, env={name: "b"}) == []
    assert list_fault_rules(tmp_path, files, env={name: "c"}) == ["default-model"]


def test_multi_model_rules(tmp_path):
    files = {"m/1": MODEL, SCRIPT: "from helpers import handler", "code/helpers.py": HANDLER}
    assert list_fault_rules(tmp_path, files, env=MULTI_MODEL_ENV) == [
        "multi-model-layout",
        "missing-import",
    ]


def test_missing_model_and_missing_weights(tmp_path):
    graph = (get_exported_models() / "tf1/1/saved_model.pb").read_bytes()
    for rule, files in {
        "no-model": {"m.keras": ""},
        "missing-weights": {"1/saved_model.pb": graph},
    }.items():
        (fault,) = list_faults(create_manual_archive(tmp_path / rule, files), get_target())
        assert fault.rule == rule


@pytest.mark.parametrize("directory", ["code/lib", "code"])
def test_bundled_kit_without_a_wheel_is_a_fault(tmp_path, directory):
    modules = {
        f"code/lib/{m}.py": "" for m in bundled_kit.get_required_modules().values() if m != "numpy"
    }
    kit_files = {
        f"{directory}/{n}": p.read_bytes() for n, p in bundled_kit.list_bundled_files().items()
    }
    files = {SCRIPT: "from inference_kit import handler", **kit_files, **modules}
    assert list_fault_rules(tmp_path / "complete", files) == []
    del files["code/lib/isal.py"]
    assert list_fault_rules(tmp_path, files) == ["missing-wheel"]


@pytest.mark.parametrize(
    ("source", "version", "expected"),
    [
        ("x = t'{1}'", "2.21", ["syntax"]),
        ("def f[T = int](): pass", "2.21", ["syntax"]),
        ("try: pass\nexcept KeyError, OSError: pass", "2.21", ["syntax"]),
        ("lazy import json", "2.21", ["syntax"]),
        ("x = [*row for row in []]", "2.21", ["syntax"]),
        ("return", "2.21", ["syntax"]),
        ("type Row = list[int]", "2.21", []),
        ("type Row = list[int]", "2.18", ["syntax"]),
        ("import annotationlib", "2.21", ["missing-import"]),
        ("from compression import zstd", "2.21", ["missing-import"]),
        ("from concurrent import interpreters", "2.21", ["missing-import"]),
        ("from typing import TypeIs", "2.21", ["missing-import"]),
        ("import audioop, cgi, imghdr, tomllib\nfrom typing import override", "2.21", []),
        ("import imp", "2.21", ["missing-import"]),
        ("import imp", "2.18", []),
        ("import tomllib", "2.18", ["missing-import"]),
    ],
)
def test_script_is_checked_against_the_images_python(tmp_path, source, version, expected):
    assert list_fault_rules(tmp_path, {SCRIPT: HANDLER + source}, version) == expected


CUSTOM_INPUT = "def input_handler(data, context): pass\n"
CUSTOM_OUTPUT = "def output_handler(response, context): pass\n"


@pytest.mark.parametrize(
    ("script", "fix"),
    [
        (CUSTOM_INPUT + CUSTOM_OUTPUT, "json.loads(input_handler(data, context))"),
        (CUSTOM_INPUT + "output_handler = ik.output_handler", "json.loads(input_handler("),
        (CUSTOM_OUTPUT + "input_handler = ik.input_handler", "ik.predict(input_handler(data"),
        ("from inference_kit import input_handler, output_handler", "import handler"),
        ("def handler(data, context): print(context.rest_uri)", "ik.predict(inputs"),
        (CUSTOM_INPUT + CUSTOM_OUTPUT + HANDLER, None),
    ],
)
def test_rest_warning_gives_the_fix_for_each_handler_combination(tmp_path, script, fix):
    findings = run_static_checks(create_files(tmp_path, {SCRIPT: script}), get_target(), {})
    findings = [finding for finding in findings if finding.rule == "joined-over-rest"]
    assert len(findings) == bool(fix)
    for finding in findings:
        assert fix in finding.fix and "dynamic batching" in finding.problem and not finding.is_fault


def run_static_check(capsys, *arguments):
    run_cli("check", "--static", "--json", *arguments)
    return json.loads(capsys.readouterr().out)


def test_json_keys_and_end_of_patch_warning(tmp_path, capsys):
    report = run_static_check(capsys, build_archive(tmp_path, {}), "--image", "2.18")
    (finding,) = report.pop("findings")
    assert report == {
        "ok": True,
        "image": {"version": "2.18", "arch": "x86"},
        "predictions": [],
        "not_checked": [],
        "skipped": "--static was given.",
    }
    assert list(finding) == ["rule", "problem", "fix", "is_fault"]
    assert finding["rule"] == "image-end-of-patch" and "--image" in finding["fix"]


def test_stale_records_are_warnings(tmp_path, capsys):
    root = create_files(tmp_path, {"1": get_model("dense") / "1"})
    for name in (model_records.TUNING_RECORD, model_records.REFERENCE_RECORD):
        model_records.write_record(root / "1", name, {})
    report = run_static_check(capsys, create_files(root, {"1": get_model("centered") / "1"}))
    rules = [finding["rule"] for finding in report["findings"]]
    assert report["ok"] and rules.count("stale-record") == 2


def test_random_operations_are_a_fault_unless_allowed(capsys):
    assert not run_static_check(capsys, get_model("augmented"))["ok"]
    assert run_static_check(capsys, get_model("augmented"), "--allow-random")["ok"]


def test_modules_that_deploy_loads_need_only_base_dependencies():
    modules = "check, check.report, environment, signatures.describe, signatures.samples"
    program = "".join(f"import inference_kit.tools.{name}\n" for name in modules.split(", "))
    program += "import sys; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"uv", "grpc", "PIL", "simdjson", "orjson", "isal", "tensorflow"}.isdisjoint(imported)
