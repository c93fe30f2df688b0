"""Archives and generated directories that earlier releases wrote still open, serve and repackage.

made_by_0.1.0.tar.xz is from commit acb9e09, and made_by_0.2.0.tar.xz from 5dc75fd. Each holds the
unpacked results of these commands, without third-party wheels:

    inference-kit generate export -o generated --labels labels.txt --top-k 2
    inference-kit package export --code generated                               # archive/

0.2.0 built archive/ with `--include 1/notes.txt --sample rows.csv`, and also ran:

    inference-kit package export --code generated --image 2.16 --skip-check     # archive_2_16/
    inference-kit package export --no-script                                    # no_script/

The model's scores for [a, b] are [a, b, (a + b) / 2]. export/1 also contained a notes.txt.
"""

import json
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from inference_kit import __version__
from inference_kit.tools import targets
from inference_kit.tools.archive import tarball
from inference_kit.tools.archive.sample import STORED_SAMPLE_PREFIX
from inference_kit.tools.archive.staging import stage_model
from inference_kit.tools.dependencies import installed, requirements, wheels
from inference_kit.tools.dependencies.kit import get_template_path, list_bundled_files
from inference_kit.tools.files import list_files
from inference_kit.tools.local.hosting import run_host
from inference_kit.tools.local.image_python import resolve_image_python
from inference_kit.tools.local.tfs import run_tfs
from tests.packaging_support import create_files, read_members, run_cli
from tests.serving import invoke_endpoint, run_serve_command

REQUEST = '{"instances": [[4, 2]]}'
SITECUSTOMIZE = "code/lib/sitecustomize.py"
# A wheel that each release accepted, and that the current kit replaces.
OUTDATED_WHEEL = {"0.1.0": "pillow==10.4.0", "0.2.0": "pillow==11.3.0"}


def extract_fixture(version, directory):
    with tarfile.open(Path(__file__).with_name(f"made_by_{version}.tar.xz")) as tar:
        tar.extractall(directory, filter="data")
    return directory


def restore_archive(root, *additional_requirements):
    """Install the wheels that the fixture omits, and return the packed archive."""
    lines = requirements.split_lines((root.parent / "generated/requirements.txt").read_text())
    target = targets.read_archive_target(root)
    wheels.install_wheels(
        None, [*lines, *additional_requirements], target, root / "code/lib", print
    )
    tarball.write_archive(
        list_files(root, include_hidden=True), archive := root.with_suffix(".tar.gz")
    )
    return archive


@pytest.fixture(scope="module", params=OUTDATED_WHEEL)
def release(request, tmp_path_factory):
    """A directory named after the release, with the fixture's contents and archive.tar.gz."""
    directory = extract_fixture(request.param, tmp_path_factory.mktemp("release") / request.param)
    restore_archive(directory / "archive", OUTDATED_WHEEL[request.param])
    return directory


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = extract_fixture("0.1.0", tmp_path_factory.mktemp("server")) / "archive"
    with run_tfs({"model": root}) as tfs:
        yield tfs


def assert_serves(archive, server):
    python = resolve_image_python(targets.get_target(), print).path
    with stage_model(archive) as root, run_host(root, [server], "model", python=python) as host:
        assert invoke_endpoint(host.url, REQUEST).json()["predictions"][0]["labels"] == [
            "left",
            "both",
        ]


def test_the_archive_serves_with_its_bundled_kit(release, server):
    bundled_init = read_members(release / "archive.tar.gz")["code/lib/inference_kit/__init__.py"]
    assert f'"{release.name}"'.encode() in bundled_init
    assert_serves(release / "archive.tar.gz", server)


def test_repackaging_keeps_the_users_files_and_updates_the_kit(release, server, tmp_path):
    assert run_cli("package", release / "archive.tar.gz", "-o", tmp_path / "new.tar.gz") == 0
    before, after = read_members(release / "archive.tar.gz"), read_members(tmp_path / "new.tar.gz")
    user_files = [
        name for name in before if name.startswith(STORED_SAMPLE_PREFIX) or "code/lib/" not in name
    ]
    assert "1/notes.txt" in user_files and all(after[name] == before[name] for name in user_files)
    assert f'"{__version__}"'.encode() in after["code/lib/inference_kit/__init__.py"]
    assert not any(name.startswith(("code/lib/pillow-10", "code/lib/pillow-11")) for name in after)
    assert (
        after[SITECUSTOMIZE]
        == get_template_path("sitecustomize").read_bytes()
        != before[SITECUSTOMIZE]
    )
    assert json.loads(after[targets.MANIFEST])["image"] == "2.20"
    assert_serves(tmp_path / "new.tar.gz", server)


def test_the_generated_directory_is_packaged(release, server, tmp_path):
    flags = ["--code", release / "generated", "-o", tmp_path / "new.tar.gz"]
    assert run_cli("package", release / "archive/1", *flags) == 0
    assert_serves(tmp_path / "new.tar.gz", server)


def test_the_generated_directory_is_regenerated_unless_it_was_edited(release, tmp_path):
    code = shutil.copytree(release / "generated", tmp_path / "code")
    labels = release / "generated/labels.txt"
    arguments = ["generate", release / "archive/1", "-o", code, "--labels", labels]
    script = (code / "inference.py").read_text()
    create_files(code, {"inference.py": script + "# edited\n"})
    assert run_cli(*arguments) == 1
    create_files(code, {"inference.py": script})
    assert run_cli(*arguments, "--top-k", 3) == 0
    assert re.search(r"\bk=3|top_k\W+3", (code / "inference.py").read_text())
    kit_files = {name for name in list_files(code) if name.startswith("inference_kit/")}
    assert kit_files == list_bundled_files().keys()


@pytest.mark.slow
def test_serve_and_check_accept_the_archive_before_and_after_repackaging(release, tmp_path):
    with run_serve_command(release / "archive.tar.gz", log=tmp_path / "log") as process:
        response = invoke_endpoint(process.url, REQUEST)
    assert response.json()["predictions"][0]["labels"] == ["left", "both"]
    create_files(tmp_path, {"request.json": REQUEST, "expected.json": response.text})
    assert run_cli("package", release / "archive.tar.gz", "-o", tmp_path / "new.tar.gz") == 0
    flags = ["--sample", tmp_path / "request.json", "--expect", tmp_path / "expected.json"]
    for archive in (release / "archive.tar.gz", tmp_path / "new.tar.gz"):
        assert run_cli("check", archive, *flags) == 0


def test_an_archive_for_python_3_10_is_repackaged_for_the_default_image(server, tmp_path, capsys):
    root = extract_fixture("0.2.0", tmp_path) / "archive_2_16"
    archive = restore_archive(root, "markupsafe==3.0.2")  # a user's compiled package
    assert run_cli("inspect", archive) == 0
    assert run_cli("package", archive, "-o", tmp_path / "new.tar.gz") == 0
    assert "built for the 2.16 x86 image" in capsys.readouterr().err
    tarball.unpack_archive(tmp_path / "new.tar.gz", new_root := tmp_path / "new")
    assert targets.read_archive_target(new_root) == targets.get_target()
    versions = installed.read_versions(new_root / "code/lib")
    assert versions["markupsafe"] == "3.0.2" and "numpy" not in versions
    assert not list(new_root.rglob("*cpython-310*"))
    assert_serves(tmp_path / "new.tar.gz", server)


def test_an_archive_without_a_script_is_repackaged(tmp_path):
    root = extract_fixture("0.2.0", tmp_path) / "no_script"
    tarball.write_archive(list_files(root), archive := tmp_path / "old.tar.gz")
    assert run_cli("check", archive, "--static") == 0
    assert run_cli("package", archive, "--no-script", "-o", tmp_path / "new.tar.gz") == 0
    before, after = read_members(archive), read_members(tmp_path / "new.tar.gz")
    del before[targets.NO_SCRIPT_MANIFEST]
    assert json.loads(after.pop(targets.NO_SCRIPT_MANIFEST))["image"] == "2.20"
    assert after == before


def test_sitecustomize_runs_without_the_kit():
    subprocess.run([sys.executable, "-I", "-S", get_template_path("sitecustomize")], check=True)
