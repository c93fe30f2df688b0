import json
import os
import shutil

import pytest

from inference_kit.tfs.saved_model.reader import read_signatures
from inference_kit.tools import targets
from inference_kit.tools.archive.sample import STORED_SAMPLE_PREFIX, build_sample_request
from inference_kit.tools.archive.tarball import unpack_archive
from inference_kit.tools.dependencies import wheels
from inference_kit.tools.package.stored_sample import COLUMNS_RECORD
from tests.packaging_support import (
    create_files,
    create_manual_archive,
    create_wheel,
    get_exported_models,
    get_package_models,
    read_members,
    run_cli,
)

SCRIPT = "from inference_kit import handler\n"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The current directory, in which `package` fetches no wheels."""
    monkeypatch.setattr(wheels, "install_wheels", lambda *arguments: None)
    monkeypatch.setattr("inference_kit.tools.package.build.check_code", lambda *arguments: [])
    monkeypatch.chdir(tmp_path)
    return tmp_path


def package_and_read_samples(*arguments):
    assert run_cli("package", *arguments) == 0
    return [
        body
        for name, body in read_members(arguments[-1]).items()
        if name.startswith(STORED_SAMPLE_PREFIX)
    ]


def test_archives_are_reproducible_and_omit_hidden_files(tmp_path):
    model = shutil.copytree(get_exported_models() / "tf1/1", tmp_path / "export")
    archive = model / "model.tar.gz"
    assert run_cli("package", model, "-o", archive) == 0
    first_bytes = archive.read_bytes()
    create_files(model, {".env": "secret", "__pycache__/x.pyc": ""})
    os.utime(model / "saved_model.pb", (1, 1))
    (model / "saved_model.pb").chmod(0o600)
    assert run_cli("package", model, "-o", archive) == 0
    assert archive.read_bytes() == first_bytes
    files = read_members(archive)
    assert {"1/saved_model.pb", "code/inference.py", "code/lib/PIL/Image.py"} <= files.keys()
    excluded = ("code/requirements.txt", "code/lib/numpy", "code/lib/inference_kit/tools")
    assert not [name for name in files if name.startswith(excluded)]
    assert json.loads(files[targets.MANIFEST])["image"] == "2.21"
    assert run_cli("package", archive, "-o", tmp_path / "again.tar.gz") == 0
    assert read_members(tmp_path / "again.tar.gz") == files
    assert run_cli("package", archive, "-o", archive) == 1


def test_wheels_and_markers_are_resolved_for_the_image(tmp_path, capsys):
    lines = [
        "\ufeff--find-links ../wheels",
        "kittest_outer",
        "kittest_old; python_version < '3.13'",
        "kittest_x86; platform_machine == 'x86_64'",
    ]
    files = {"inference.py": SCRIPT, "requirements.txt": "\r\n".join(lines)}
    code = create_files(tmp_path / "code", files)
    (index := tmp_path / "wheels").mkdir()
    create_wheel(index, "kittest_outer", "requests", "kittest_arm; platform_machine == 'aarch64'")
    for name in ("kittest_old", "kittest_x86", "kittest_arm"):
        create_wheel(index, name)
    flags = ["--code", code, "--arch", "arm", "-o", tmp_path / "m.tar.gz"]
    assert run_cli("package", get_exported_models() / "tf1", *flags) == 0
    assert "AWS ended security patches for the 2.19 arm image" in capsys.readouterr().err
    names = read_members(tmp_path / "m.tar.gz")
    packages = {name.split("/")[2] for name in names if name.startswith("code/lib/")}
    assert {"kittest_outer.py", "kittest_old.py", "kittest_arm.py", "numpy"} <= packages
    assert packages.isdisjoint({"kittest_x86.py", "requests", "urllib3", "bin"})
    assert any(name.endswith(".cpython-312-aarch64-linux-gnu.so") for name in names)
    assert run_cli("check", tmp_path / "m.tar.gz", "--static") == 0
    assert run_cli("check", tmp_path / "m.tar.gz", "--static", "--arch", "x86") == 1


@pytest.mark.parametrize(
    ("files", "flags", "message"),
    [
        ({"inference.py": SCRIPT, "requirements.txt": "numpy>=2"}, [], "never replaced"),
        ({"inference.py": SCRIPT, "lib/grpc/__init__.py": ""}, [], "code/lib/grpc"),
        ({"inference.py": SCRIPT + "import tensorflow"}, [], "tensorflow"),
        ({"inference.py": SCRIPT}, ["--pixels", "0-1"], "a script already"),
        ({"serve.py": SCRIPT}, [], "has no inference.py"),
        ({"inference.py": SCRIPT}, ["--trust-code"], "apply to an export"),
        ({"inference.py": SCRIPT}, ["--image", "1.15"], "serve unchanged"),
        ({"inference.py": SCRIPT}, ["--image", "2.18"], "Omit --image to build for the 2.21"),
        ({"inference.py": SCRIPT}, ["--image", "2.21", "--arch", "arm"], "one of 2.19."),
    ],
)
def test_an_archive_that_would_not_start_is_not_written(tmp_path, capsys, files, flags, message):
    code, archive = create_files(tmp_path / "code", files), tmp_path / "m.tar.gz"
    assert (
        run_cli("package", get_exported_models() / "tf1", "--code", code, "-o", archive, *flags)
        == 1
    )
    assert message in capsys.readouterr().err
    assert not archive.exists()


def test_a_wheel_with_an_undeclared_requirement_is_rejected(tmp_path, capsys):
    files = {"inference.py": f"{SCRIPT}import kittest_new", "requirements.txt": "-f .\nkittest_new"}
    code, archive = create_files(tmp_path / "code", files), tmp_path / "m.tar.gz"
    create_wheel(code, "kittest_new", source="from numpy import trapezoid")  # new in numpy 2
    exit_code = run_cli("package", get_exported_models() / "tf1", "--code", code, "-o", archive)
    stderr = capsys.readouterr().err
    if "Not checked locally" in stderr:
        pytest.skip("This machine cannot run the image's Python.")
    assert exit_code == 1 and "cannot import name 'trapezoid'" in stderr and not archive.exists()


def test_an_archive_with_misplaced_code_is_repaired_and_keeps_its_files(project):
    files = {"m": get_exported_models() / "tf1/1", "m/code/inference.py": SCRIPT, "vocab.txt": "a"}
    assert run_cli("package", create_manual_archive(project, files)) == 0
    actual = read_members("model.tar.gz")
    assert (actual["code/inference.py"].decode(), actual["vocab.txt"]) == (SCRIPT, b"a")
    assert "m/1/saved_model.pb" in actual and "m/1/code/inference.py" not in actual


def test_a_model_inside_the_code_directory_is_packed_once_and_links_are_followed(project):
    create_files(
        project,
        {"inference.py": SCRIPT, "vocab.txt": "a", "export": get_exported_models() / "bert/1"},
    )
    (project / "export/assets").mkdir(exist_ok=True)
    (project / "export/assets/vocab.txt").symlink_to(project / "vocab.txt")
    assert run_cli("package", "export", "--code", ".") == 0
    actual = read_members("model.tar.gz")
    assert actual["1/assets/vocab.txt"] == actual["code/vocab.txt"] == b"a"
    assert [name for name in actual if name.endswith("saved_model.pb")] == ["1/saved_model.pb"]


def test_a_users_sitecustomize_is_preserved(project, capsys):
    create_files(project, {"code/inference.py": SCRIPT, "code/lib/sitecustomize.py": "import os\n"})
    assert run_cli("package", get_exported_models() / "tf1", "--code", "code") == 0
    assert read_members("model.tar.gz")["code/lib/sitecustomize.py"] == b"import os\n"
    assert "Keeping your code/lib/sitecustomize.py" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        ("no_signature", [], "has no signature"),
        ("xla", [], "jit_compile"),
        ("keras_unsaved", [], "model.export"),
        ("keras", ["--labels", "labels.txt"], "Pass --pixels"),
    ],
)
def test_a_faulty_archive_is_written_only_with_skip_check(project, capsys, model, flags, message):
    create_files(project, {"labels.txt": "a\nb\nc\nd\n"})
    for extra_flags, is_written in (([], False), (["--skip-check"], True)):
        assert run_cli("package", get_exported_models() / model, *flags, *extra_flags) == (
            not is_written
        )
        assert message in capsys.readouterr().err
        assert (project / "model.tar.gz").exists() == is_written


def test_random_operations_are_a_fault_until_they_are_declared(project, capsys):
    assert run_cli("package", get_package_models() / "augmented") == 1
    assert "--allow-random" in capsys.readouterr().err
    assert run_cli("package", get_package_models() / "augmented", "--allow-random") == 0
    assert run_cli("package", "model.tar.gz", "-o", "again.tar.gz") == 0


def test_state_is_reported(project, capsys):
    assert run_cli("package", get_package_models() / "stateful") == 0
    assert "AssignVariableOp" in capsys.readouterr().err


def test_a_stored_sample_survives_repackaging_until_it_is_replaced(project):
    create_files(project, {"a.csv": "1,2,3,4", "b.json": "[[4,3,2,1]]"})
    model = get_exported_models() / "tf1"
    assert package_and_read_samples(model, "--sample", "a.csv", "-o", "1.tgz") == [b"1,2,3,4"]
    assert package_and_read_samples("1.tgz", "-o", "2.tgz") == [b"1,2,3,4"]
    assert package_and_read_samples("2.tgz", "--sample", "b.json", "-o", "3.tgz") == [
        b"[[4,3,2,1]]"
    ]


def test_a_sample_and_its_column_names_are_dropped_when_the_model_changes(project, capsys, caplog):
    create_files(project, {"rows.csv": "a,b\n1,2\n"})
    model = get_package_models() / "weighted_sum"
    assert package_and_read_samples(model, "--sample", "rows.csv", "-o", "1.tgz")
    unpack_archive(project / "1.tgz", root := project / "unpacked")
    columns = json.loads((root / "1" / COLUMNS_RECORD).read_text())["columns"]
    assert columns == {"serving_default": ["a", "b"]}
    assert package_and_read_samples(root, "-o", "2.tgz")
    assert read_members("2.tgz") == read_members("1.tgz")
    create_files(root, {"1": get_package_models() / "reversed_sum/1"})
    assert (
        build_sample_request(root).file is None and "recorded for other model files" in caplog.text
    )
    capsys.readouterr()
    assert not package_and_read_samples(root, "-o", "3.tgz")
    assert capsys.readouterr().err.count("recorded for other model files") == 2
    assert f"1/{COLUMNS_RECORD}" not in read_members("3.tgz")


@pytest.mark.slow
def test_a_convolutional_model_is_frozen_and_its_sample_stays_valid(project):
    create_files(project, {"request.json": json.dumps({"instances": [[[[0]] * 4] * 4]})})
    model = get_package_models() / "convolutional"
    assert package_and_read_samples(model, "--sample", "request.json", "-o", "1.tgz")
    assert "1/variables/variables.index" not in read_members("1.tgz")
    assert package_and_read_samples("1.tgz", "-o", "2.tgz")
    unpack_archive(project / "2.tgz", project / "root")
    assert read_signatures(project / "root/1").keys() == read_signatures(model / "1").keys()
    assert run_cli("package", model, "--no-optimize") == 0
    assert "1/variables/variables.index" in read_members("model.tar.gz")
