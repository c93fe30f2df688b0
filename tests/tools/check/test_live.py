import json
import sys

import numpy as np
import pytest
from PIL import Image

from inference_kit.tools.check import live
from inference_kit.tools.local.image_python import ImagePython
from tests.packaging_support import (
    copy_with_operation,
    create_files,
    create_manual_archive,
    get_exported_models,
    load_recorded_arrays,
    run_cli,
)

HANDLER_PAIR = """
import json
def input_handler(data, context):
    return data.read()
def output_handler(response, context):
    return json.dumps({"outputs": [row[::STEP] for row in response.json()["outputs"]]}), None
"""
DEFAULT_SCRIPT = "from inference_kit import handler\n"
PREPROCESS_SCRIPT = """
import io
import numpy as np
from PIL import Image
import inference_kit as ik
handler = ik.make_handler(lambda i: {}, request_inputs={})
"""
CSV_ONLY_SCRIPT = """
def handler(data, context):
    assert context.request_content_type == "text/csv"
    return data.read(), "text/plain"
"""
# As recent releases of pyarrow do, without declaring it.
NEEDS_NUMPY_2 = "import numpy\nassert numpy.__version__ >= '2', 'needs numpy 2'\n"


def run_check(capsys, *arguments):
    """Return the JSON report, with the findings' rules as `rules`."""
    capsys.readouterr()
    exit_code = run_cli("check", "--json", *arguments)
    report = json.loads(capsys.readouterr().out)
    assert exit_code == (not report["ok"])
    return report | {"rules": [item["rule"] for item in report["findings"]]}


def package_script(directory, script, files=()):
    code = create_files(directory / "code", {"inference.py": script, **dict(files)})
    assert (
        run_cli(
            "package", get_exported_models() / "tf1", "--code", code, "-o", directory / "m.tar.gz"
        )
        == 0
    )
    return directory / "m.tar.gz"


def test_stored_image_is_compared_except_for_preprocessing(tmp_path, capsys):
    archive, photo = tmp_path / "m.tar.gz", tmp_path / "photo.png"
    Image.linear_gradient("L").save(photo)
    flags = ["--top-k", 2, "--pixels", "0-1", "--sample", photo, "-o", archive]
    assert run_cli("package", get_exported_models() / "keras", *flags) == 0
    report = run_check(capsys, archive)
    (prediction,) = report["predictions"]
    assert (report["rules"], prediction["compared"]) == ([], ["scores"])
    assert list(prediction) == ["model", "signature", "compared", "verdict"]
    assert "preprocessing was outside" in prediction["verdict"]
    assert "resized and scaled" in report["not_checked"][-1]


@pytest.mark.parametrize(
    ("pixels", "rules"),
    [pytest.param("0-1", [], marks=pytest.mark.slow), ("signed", ["wrong-answer"])],
)
def test_expect_detects_a_wrong_pixel_scale(tmp_path, capsys, pixels, rules):
    archive, photo, reference = (tmp_path / name for name in ("m.tar.gz", "x.png", "y.npy"))
    inputs, outputs = load_recorded_arrays("keras")
    Image.fromarray((inputs["image"][0] * 255).round().astype("uint8")).save(photo)
    np.save(reference, outputs["output_0"][:1])
    assert (
        run_cli("package", get_exported_models() / "keras", "--pixels", pixels, "-o", archive) == 0
    )
    assert run_check(capsys, archive, "--sample", photo, "--expect", reference)["rules"] == rules


@pytest.mark.slow
def test_synthetic_requests_cover_examples_and_composites(tmp_path, capsys):
    archive = create_manual_archive(
        tmp_path, {name: get_exported_models() / name for name in ("composite", "parse_v2")}
    )
    assert run_cli("package", archive, "-o", tmp_path / "m.tar.gz") == 0
    report = run_check(capsys, tmp_path / "m.tar.gz")
    assert report["rules"] == [
        "default-model"
    ]  # a warning: the kit rejects a request that names no model
    assert [item["compared"] for item in report["predictions"]] == [["total"], ["age", "k"]]


@pytest.mark.parametrize(
    ("inputs", "preprocess", "rules", "ok"),
    [
        (
            "{'a': str, 'b': str}",
            "[[len(a), len(b), 0, 0] for a, b in zip(i['a'], i['b'])]",
            [],
            True,
        ),
        ("{'f': bytes}", "[Image.open(io.BytesIO(f)).getbbox() for f in i['f']]", [], True),
        ("{'f': bytes}", "[np.load(io.BytesIO(f)) for f in i['f']]", ["not-predicted"], True),
        ("{'f': bytes}", "misspelled(i)", ["prediction-failed"], False),
    ],
    ids=["two texts", "an image", "an unknown format", "a broken script"],
)
@pytest.mark.slow
def test_synthetic_request_matches_request_inputs(tmp_path, capsys, inputs, preprocess, rules, ok):
    report = run_check(
        capsys, package_script(tmp_path, PREPROCESS_SCRIPT.format(preprocess, inputs))
    )
    assert (report["rules"], report["ok"], len(report["predictions"])) == (rules, ok, not rules)


def test_custom_handler_is_sent_a_content_type_that_it_mentions(tmp_path, capsys):
    archive = create_manual_archive(
        tmp_path, {"1": get_exported_models() / "tf1/1", "code/inference.py": CSV_ONLY_SCRIPT}
    )
    assert len(run_check(capsys, archive, "--no-compare")["predictions"]) == 1


@pytest.mark.parametrize(
    ("script", "rule"),
    [
        (HANDLER_PAIR.replace("STEP", "-1"), "wrong-answer"),
        (HANDLER_PAIR, "prediction-failed"),
        (HANDLER_PAIR + "open('labels.txt')", "does-not-start"),
    ],
    ids=lambda value: value if "\n" not in value else "",
)
@pytest.mark.slow
def test_runtime_fault_is_reported(tmp_path, capsys, script, rule):
    archive = create_manual_archive(
        tmp_path, {"1": get_exported_models() / "tf1/1", "code/inference.py": script}
    )
    report = run_check(capsys, archive, *["--no-compare"] * (rule != "wrong-answer"))
    assert (report["rules"], report["predictions"]) == (["joined-over-rest", rule], [])


@pytest.mark.slow
@pytest.mark.parametrize(("module", "rules"), [("scipy", []), ("newer", ["does-not-start"])])
def test_script_runs_with_the_images_packages(tmp_path, capsys, module, rules):
    archive = package_script(
        tmp_path, f"{DEFAULT_SCRIPT}import {module}", {"lib/newer.py": NEEDS_NUMPY_2}
    )
    assert run_check(capsys, archive, "--no-compare")["rules"] == rules


@pytest.mark.slow
def test_image_package_that_is_missing_locally_is_not_a_fault(tmp_path, capsys, monkeypatch):
    python = ImagePython(sys.executable, "3.14", False, ("The image's packages.",))
    monkeypatch.setattr(live, "resolve_image_python", lambda target, note: python)
    report = run_check(
        capsys, package_script(tmp_path, f"{DEFAULT_SCRIPT}import awscli"), "--no-compare"
    )
    assert report["ok"] and "'awscli', which the image has" in report["skipped"]


@pytest.mark.slow
def test_load_beyond_the_containers_timeout_is_a_fault(tmp_path, capsys):
    archive = create_manual_archive(tmp_path, {"1": get_exported_models() / "tf1/1"})
    report = run_check(
        capsys, archive, "--no-compare", "--env", "SAGEMAKER_TFS_WAIT_TIME_SECONDS=0"
    )
    assert (report["rules"], report["ok"]) == (["slow-load"], False)


@pytest.mark.slow
def test_tensorflow_text_operation_that_is_missing_locally_is_not_a_fault(tmp_path, capsys):
    if live.find_spec("tensorflow_text"):
        pytest.skip("TensorFlow Text is installed")
    report = run_check(
        capsys, copy_with_operation(tmp_path, "tf1", "RougeL").parent, "--no-compare"
    )
    assert report["ok"] and "'tensorflow_text'" in report["skipped"]


@pytest.mark.slow
def test_script_reads_files_at_the_container_path(tmp_path, capsys):
    script = f"{CSV_ONLY_SCRIPT}assert open('/opt/ml/model/vocab.txt').read() == 'a'"
    root = create_files(
        tmp_path,
        {"1": get_exported_models() / "tf1/1", "code/inference.py": script, "vocab.txt": "a"},
    )
    assert run_check(capsys, root, "--no-compare")["rules"] == []
    assert (root / "code/inference.py").read_text() == script


@pytest.mark.parametrize(
    ("line", "rules"),
    [
        ("(base / 'cache.txt').write_text('a')", ["does-not-start"]),
        ("(base / 'cache').mkdir()", ["does-not-start"]),
        ("base.mkdir(exist_ok=True); tempfile.TemporaryFile().write(b'a')", []),
    ],
)
@pytest.mark.slow
def test_model_directory_is_read_only(tmp_path, capsys, line, rules):
    start = "import pathlib, tempfile\nbase = pathlib.Path(__file__).parent\n"
    root = create_files(
        tmp_path,
        {"1": get_exported_models() / "tf1/1", "code/inference.py": start + line + CSV_ONLY_SCRIPT},
    )
    assert run_check(capsys, root, "--no-compare")["rules"] == rules
    assert [path.name for path in (root / "code").iterdir()] == ["inference.py"]
