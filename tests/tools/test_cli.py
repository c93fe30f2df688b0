import subprocess
import sys

import pytest

from tests.packaging_support import get_exported_models

# Runs the CLI as if the comma-separated modules of its first argument were not installed.
WITHOUT_MODULES = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[1].split(",")))
from inference_kit.tools.cli import main
sys.exit(main(sys.argv[2:]))
"""
SERVER_MODULES = (
    "cykooz_resizer,falcon,gevent,google_crc32c,grpc,gunicorn,isal,orjson,PIL,pybase64,requests,"
    "simdjson,simplejpeg,tensorflow,uv"
)


def run_without(modules, *argv, cwd):
    command = [sys.executable, "-c", WITHOUT_MODULES, modules, *map(str, argv)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd)


@pytest.mark.parametrize("command", ["inspect", "generate"])
def test_command_needs_only_the_base_dependencies(command, tmp_path):
    process = run_without(
        f"{SERVER_MODULES},boto3", command, get_exported_models() / "keras", cwd=tmp_path
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    ("command", "modules", "extra"),
    [
        ("package", SERVER_MODULES, "package"),
        ("serve", SERVER_MODULES, "local"),
        ("serve", "gunicorn", "local"),
        ("status", "boto3,botocore", "aws"),
    ],
)
def test_missing_module_names_the_install_command(command, modules, extra, tmp_path):
    argument = "name" if command == "status" else get_exported_models() / "tf1"
    process = run_without(modules, command, argument, cwd=tmp_path)
    assert process.returncode == 1 and "Traceback" not in process.stderr
    assert f'pip install ".[{extra}]"' in process.stderr
