"""Cached virtual environments for v2 and v3 of the `sagemaker` SDK, which conflict."""

import hashlib
import os
import subprocess
import sys
import tomllib
from pathlib import Path

from tests.aws_account import build_dummy_environment

ROOT = Path(__file__).parent.parent
SDK_REQUIREMENTS = {"v2": "sagemaker==2.257.7", "v3": "sagemaker==3.27.0"}
TELEMETRY_OPT_OUT = """
SchemaVersion: '1.0'
SageMaker: {PythonSDK: {Modules: {TelemetryOptOut: true}}}
"""
# Both SDKs pass STS's public URL to boto3, which overrides AWS_ENDPOINT_URL. So give every client
# the loopback URL explicitly, and fail before any other host is resolved.
LOOPBACK_ONLY = """
import os, sys, botocore.session
create_client = botocore.session.Session.create_client
botocore.session.Session.create_client = lambda self, *args, **kwargs: create_client(
    self, *args, **kwargs | {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}
)
def reject_remote_host(event, args):
    if event == "socket.getaddrinfo" and args[0] != "127.0.0.1":
        print(f"The SDK tried to resolve {args[0]}", flush=True)
        os._exit(3)
sys.addaudithook(reject_remote_host)
"""


def prepare_sdk_environment(version, url):
    """Return an interpreter with SDK `version`, and an environment that directs it to `url`."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = [SDK_REQUIREMENTS[version], *project["dependencies"]]
    cache_key = hashlib.sha256(repr((requirements, sys.version)).encode()).hexdigest()[:12]
    directory = ROOT / ".sdk_cache" / f"{version}-{cache_key}"
    python, config_path = directory / "bin/python", directory / "sagemaker.yaml"
    if not config_path.exists():  # written last, so it marks a complete installation
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, directory], check=True)
        subprocess.run([*uv, "pip", "install", "--python", python, *requirements], check=True)
        config_path.write_text(TELEMETRY_OPT_OUT)
    env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # v3 takes long to compile
    return python, env | build_dummy_environment(url) | {
        "PYTHONPATH": str(ROOT),
        "SAGEMAKER_USER_CONFIG_OVERRIDE": str(config_path),
        "SAGEMAKER_SUPPRESS_V2_WARNING": "1",
        "MLFLOW_DISABLE_TELEMETRY": "true",  # v3 imports mlflow
        "DO_NOT_TRACK": "true",
    }


def run_sdk_script(version, url, script, directory):
    python, env = prepare_sdk_environment(version, url)
    command = [python, "-W", "ignore::SyntaxWarning", "-c", LOOPBACK_ONLY + script]
    process = subprocess.run(command, env=env, cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
