"""A command that gets a signal or a full disk reports the cause and leaves no partial files."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.packaging_support import create_files, get_exported_models, run_cli
from tests.serving import build_kit_command as command

# Runs the command, which sends itself a signal at the first audit event that holds a given text.
SELF_SIGNALLING_SCRIPT = """
import os, sys
from inference_kit.tools.cli import main

number, event, text, *words = sys.argv[1:]
waiting = [int(number)]
def hook(name, arguments):
    if waiting and name == event and text in str(arguments):
        os.kill(os.getpid(), waiting.pop())
sys.addaudithook(hook)
sys.exit(main(words))
"""


@pytest.fixture
def run(tmp_path):
    """Run a command in an empty directory and TMPDIR. Return the process and the paths in both."""
    (tmp_path / "tmp").mkdir()
    env = {**os.environ, "TMPDIR": str(tmp_path / "tmp"), "PYTHONDONTWRITEBYTECODE": "1"}

    def run_command(argv, **more):
        process = subprocess.run(
            list(map(str, argv)),
            cwd=tmp_path,
            env=env,
            capture_output=True,
            text=True,
            timeout=600,
            **more,
        )
        return process, {path.relative_to(tmp_path) for path in tmp_path.rglob("*")} - {Path("tmp")}

    return run_command


def build_interrupted_command(number, event, text, *argv):
    return [sys.executable, "-c", SELF_SIGNALLING_SCRIPT, int(number), event, text, *argv]


def limit_file_size(size):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda n: n.name)
def test_package_stopped_while_it_writes(run, number):
    argv = ["package", get_exported_models() / "tf1", "-o", "new/m.tar.gz"]
    process, remaining_paths = run(
        build_interrupted_command(number, "open", "PIL/Image.py', 'r'", *argv)
    )
    assert (process.returncode, remaining_paths) == (128 + number, set())


def test_generate_stopped_while_it_writes(run):
    process, remaining_paths = run(
        build_interrupted_command(
            signal.SIGTERM, "open", "/5', 'w'", "generate", get_exported_models() / "tf1"
        )
    )
    assert (process.returncode, remaining_paths) == (128 + signal.SIGTERM, set())


def test_a_killed_generate_does_not_take_its_own_script_for_an_edited_one(run, tmp_path):
    model, code = get_exported_models() / "tf1", tmp_path / "code"
    process, _ = run(
        build_interrupted_command(
            signal.SIGKILL, "os.rename", "requirements.txt", "generate", model
        )
    )
    assert process.returncode == -signal.SIGKILL and (code / "inference.py").exists()
    assert run_cli("generate", model, "-o", code, "--error-lines") == 0
    assert "error_lines=True" in (code / "inference.py").read_text()


def test_generate_on_a_full_disk(run):
    process, remaining_paths = run(
        command("generate", get_exported_models() / "tf1"), preexec_fn=limit_file_size(2000)
    )
    assert (process.returncode, remaining_paths) == (1, set())
    assert "Cannot write code/inference.py: File too large" in process.stderr


def test_package_on_a_full_disk_keeps_the_previous_archive(run, tmp_path):
    model = create_files(
        tmp_path / "m", {"1": get_exported_models() / "tf1/1", "1/assets/a": os.urandom(40 << 20)}
    )
    before = run(command("package", model))[1], (tmp_path / "model.tar.gz").read_bytes()
    process, remaining_paths = run(command("package", model), preexec_fn=limit_file_size(30 << 20))
    assert (remaining_paths, (tmp_path / "model.tar.gz").read_bytes()) == before
    assert process.stderr.startswith("inference-kit: Cannot write model.tar.gz: File too large")
