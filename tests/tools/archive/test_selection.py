"""An archive contains the files that the endpoint needs, and no others."""

import gzip
import shutil

import pytest

from inference_kit.tools.dependencies import wheels
from tests.packaging_support import (
    create_files,
    create_manual_archive,
    get_exported_models,
    read_members,
    run_cli,
)

SCRIPT = "from inference_kit import handler\n"
KEY = "-----BEGIN OPENSSH " + "PRIVATE KEY-----\nbm90IGEga2V5\n"
MODEL = {
    "1/saved_model.pb",
    "1/variables/variables.index",
    "1/variables/variables.data-00000-of-00001",
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The current directory, with a model in export/. No wheels are fetched."""
    monkeypatch.setattr(wheels, "install_wheels", lambda *arguments: None)
    monkeypatch.chdir(
        create_files(tmp_path / "project", {"export": get_exported_models() / "tf1/1"})
    )
    return tmp_path / "project"


def run_package(*arguments):
    return run_cli("package", "--skip-check", "-o", "model.tar.gz", *arguments)


def list_packed_files(*arguments):
    assert run_package(*arguments) == 0
    names = (name for name in read_members("model.tar.gz") if not name.startswith("code/lib/"))
    return {name for name in names if not name.endswith("fingerprint.pb")}


def test_only_served_files_are_taken_from_model(project, capsys):
    unrelated = ["id_rsa", "prod.env", "data/train.csv", "old.tar.gz", "export/tf_model.h5"]
    create_files(
        project, dict.fromkeys([*unrelated, "export/assets.extra/tf_serving_warmup_requests"], "x")
    )
    (project / "broken").symlink_to("nowhere")
    expected = {f"export/{name}" for name in {*MODEL, "1/assets.extra/tf_serving_warmup_requests"}}
    assert list_packed_files(".") == expected | {"code/inference.py"}
    output = capsys.readouterr()
    assert "'export/tf_model.h5'" in output.err and "--include" in output.err
    assert "export/1/ (SavedModel)" in output.out


def test_include_takes_files_directories_and_wildcards(project):
    names = ["export/a.txt", "export/b.txt", "export/more/c", "export/d.h5", "elsewhere/vocab"]
    create_files(project, dict.fromkeys(names, "x"))
    flags = ["--include", "*.txt", "--include", "export/more", "--include", "elsewhere/vocab"]
    included = {"1/a.txt", "1/b.txt", "1/more/c", "code/vocab"}
    assert list_packed_files("export", *flags) == {*MODEL, *included, "code/inference.py"}
    assert run_package("export", "--include", "absent") == 1


@pytest.mark.parametrize("mention", ["'vocab.txt'", "'/opt/ml/model/1/vocab.txt'"])
def test_omitting_a_file_that_the_script_references_is_an_error(project, capsys, mention):
    create_files(
        project, {"export/vocab.txt": "a", "code/inference.py": f"{SCRIPT}NAME = {mention}"}
    )
    assert run_package("export", "--code", "code") == 1
    assert "--include vocab.txt" in capsys.readouterr().err
    assert "1/vocab.txt" in list_packed_files("export", "--code", "code", "--include", "vocab.txt")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("id_rsa", "x"),
        ("keys/deploy", KEY),
        ("server.pem", "x"),
        ("credentials.json", "{}"),
        ("Me_accessKeys.csv", "x"),
        ("prod.env", "A=1"),
        ("db.yaml", "url: postgres://app:" + "h8Tq2x@db.internal/shop"),
        ("adc.json", '{"refresh_token": "1//' + "a" * 30 + '"}'),
        ("maps.cfg", "key = AIza" + "a" * 35),
        ("backup.tar.xz", "x"),
        ("lib/.env", "A=1"),
        ("project-1a2b.json", repr({"private_key": KEY})),
        ("settings.py", "KEY = 'AKIA" + "A" * 16 + "'"),
        ("hub.yaml", "token: hf_" + "a" * 34),
        ("v1/model.tar.gz", "x"),
    ],
)
def test_a_secret_or_an_earlier_archive_is_rejected_unless_included(project, capsys, name, content):
    create_files(project / "code", {"inference.py": SCRIPT, name: content})
    assert run_package("export", "--code", "code", "--include", ".") == 1
    message = capsys.readouterr().err
    assert f"--include {name}" in message and "AKIA" not in message
    assert not (project / "model.tar.gz").exists()
    assert run_package("export", "--code", "code", "--include", name) == 0
    assert read_members("model.tar.gz")[f"code/{name}"] == content.encode()


def test_a_secret_or_an_archive_is_detected_by_content(project, capsys):
    earlier = create_manual_archive(project, {"1": project / "export"}).read_bytes()
    files = {"inference.py": SCRIPT, "release-3": earlier, "notes.txt": KEY.encode("utf-16")}
    shutil.make_archive(create_files(project / "code", files) / "export", "zip", project / "export")
    assert run_package("export", "--code", "code") == 1
    stderr = capsys.readouterr().err
    assert all(
        f"  {name} looks like" in stderr for name in ("release-3", "notes.txt", "export.zip")
    )


def test_files_that_only_resemble_secrets_are_packed(project):
    files = {
        "inference.py": SCRIPT,
        "credentials.py": "import os\nKEY = os.environ['AWS_SECRET_ACCESS_KEY']",
        "id_rsa.pub": "ssh-rsa AAAA",
        "ca.pem": "-----BEGIN CERTIFICATE-----\n",
        "tokens.txt": "a",
        "db.py": "URL = f'postgres://app:{password}@db'  # such as postgres://me:password@host",
        "vocab.txt.gz": gzip.compress(b"a\n" * 500),
        "tokenizer.json": "{}",
        "lib/x/test.key": KEY,
        "lib/x-1.dist-info/RECORD": "x/test.key,,\n",
    }
    assert run_package("export", "--code", create_files(project / "code", files)) == 0
    assert {f"code/{name}" for name in files} <= read_members("model.tar.gz").keys()


@pytest.mark.parametrize(("target", "name"), [("shared", "link/a.py"), ("shared/a.py", "link")])
def test_an_external_link_is_rejected_unless_included(project, capsys, target, name):
    create_files(project, {"code/inference.py": SCRIPT, "shared/a.py": ""})
    (project / "code/link").symlink_to(project / target)
    (project / "code/inner.py").symlink_to("inference.py")
    assert run_package("export", "--code", "code") == 1
    message = capsys.readouterr().err
    assert "link is a link that points outside" in message and "inner.py" not in message
    names = list_packed_files("export", "--code", "code", "--include", "code/link")
    assert {f"code/{name}", "code/inner.py"} <= names


@pytest.mark.parametrize("model", ["export", "."])
def test_a_project_root_as_the_code_directory(project, capsys, model):
    files = {
        "inference.py": f"{SCRIPT}import lookup",
        "lookup.py": "TABLE = 'cities.csv'",
        "train.py": "TABLE = 'data/train.csv'",
        **dict.fromkeys(["data/train.csv", "data/cities.csv", "export/tf_model.h5"], "x"),
    }
    create_files(project, files)
    for _ in range(2):  # the output file does not count as an earlier archive
        names = {
            name for name in list_packed_files(model, "--code", ".") if name.startswith("code/")
        }
        assert names == {f"code/{name}" for name in files if not name.endswith(("n.csv", ".h5"))}
    assert "data/train.csv" in capsys.readouterr().err


def test_training_files_are_packed_only_if_the_script_or_its_config_references_them(project):
    referenced = {"inference.py": f"{SCRIPT}CONFIG = 'app.yaml'", "app.yaml": "head: small.h5"}
    referenced |= {"small.h5": "x", "cities.csv": "x"}
    unused = ["train_2024.csv", "runs/ckpt-1.data-00000-of-00001", "runs/events.out.tfevents.1.a"]
    create_files(project / "code", referenced | dict.fromkeys(unused, "x"))
    assert list_packed_files("export", "--code", "code") == MODEL | {
        f"code/{name}" for name in referenced
    }


def test_a_script_beside_the_model_is_reported_as_unused(project, capsys):
    create_files(project, {"inference.py": SCRIPT})
    assert run_package(".") == 0 and "pass its directory as --code" in capsys.readouterr().err


def test_assets_are_screened_without_a_script_too(project, capsys):
    create_files(
        project / "export", {"assets/id_rsa": KEY, "assets.extra/tf_serving_warmup_requests": ""}
    )
    assert run_package("export", "--no-script") == 1
    assert "--include assets/id_rsa" in capsys.readouterr().err
    assert "1/assets/id_rsa" in list_packed_files(
        "export", "--no-script", "--include", "assets/id_rsa"
    )


def test_a_saved_model_as_the_code_directory_is_packed_once(project):
    create_files(project, {"export/inference.py": SCRIPT})
    assert list_packed_files("export", "--code", "export") == {*MODEL, "code/inference.py"}


def test_an_archive_keeps_all_its_files_but_is_screened_for_secrets(project, tmp_path):
    files = {"1": project / "export", "code/inference.py": SCRIPT, "notes/a.h5": "x"}
    assert "notes/a.h5" in list_packed_files(create_manual_archive(tmp_path, files))
    assert run_package(create_manual_archive(tmp_path, {"id_rsa": KEY})) == 1


def test_a_partially_copied_version_is_rejected(project, capsys):
    create_files(project, {"m/1": project / "export", "m/2/variables/variables.index": ""})
    assert run_package("m") == 1
    assert "'2' is named like a version" in capsys.readouterr().err


def test_the_summary_is_short_and_largest_first(project, capsys):
    tables = {f"{size}.txt": "x" * size * 1_000_000 for size in range(1, 4)}
    create_files(
        project / "code", {"inference.py": SCRIPT, **tables, **dict.fromkeys("abcdefgh", "")}
    )
    assert run_package("export", "--code", "code") == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[:3] == [[f"{size}.0", "MB", f"code/{size}.txt"] for size in (3, 2, 1)]
    assert len(lines) == 9


@pytest.mark.parametrize(
    ("source", "is_bundled"), [("", False), ("import inference_kit as ik\nik.Client", True)]
)
def test_client_modules_are_bundled_only_if_imported(project, source, is_bundled):
    create_files(project / "code", {"inference.py": SCRIPT, "other.py": source})
    assert run_package("export", "--code", "code") == 0
    parts = {
        name.split("/")[3] for name in read_members("model.tar.gz") if "/inference_kit/" in name
    }
    assert ("client" in parts, "sdk.py" in parts) == (is_bundled, is_bundled)
    assert "pipeline" in parts
