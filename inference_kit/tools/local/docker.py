"""Runs an unpacked archive in AWS's image, or in another, as SageMaker does."""

import os
import platform
import shutil
import subprocess
import uuid
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from inference_kit.errors import UsageError
from inference_kit.tools import targets
from inference_kit.tools.local.hosting import open_tcp_listener
from inference_kit.tools.local.processes import (
    LOOPBACK,
    Service,
    create_temporary_directory,
    find_free_port,
    is_http_ready,
    run_at_exit,
)

_PUBLIC_VERSIONS = ("2.19", "2.20", "2.21")


class Container(Service):
    port: int
    url: str
    description: str
    container_name: str


def find_engine_error() -> str | None:
    """Return the reason that Docker is unusable, or None if an engine responds."""
    if shutil.which("docker") is None:
        return "the docker command is not installed"
    process = subprocess.run(["docker", "version"], capture_output=True, text=True)
    return f"no Docker engine responds ({process.stderr.strip()})" if process.returncode else None


def get_image_uri(target: targets.Target) -> str:
    """Return the ECR Public URI of AWS's image if it has one, else the URI in AWS_REGION."""
    if target.version in _PUBLIC_VERSIONS:
        return target.get_public_image_uri()
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
    return target.get_image_uri(region)


@contextmanager
def run_container(
    root: Path,
    image: str,
    port: int = 0,
    env: Mapping[str, str] | None = None,
    *,
    stream_logs: bool = False,
) -> Iterator[Container]:
    """Serve `root` as /opt/ml/model on 127.0.0.1, and remove the container on exit."""
    if problem := find_engine_error():
        raise UsageError(f"Cannot run a container: {problem}. Start Docker, or drop --docker.")
    port = port or find_free_port()
    open_tcp_listener(port).close()
    env = {"OPT_OUT_TRACKING": "true", **(env or {})}
    name = f"inference-kit-{uuid.uuid4().hex[:12]}"
    source = f"source={root.resolve()}".replace('"', '""')  # --mount is a line of CSV
    command = ["docker", "run", "--rm", "--name", name]
    command += ["--mount", f'type=bind,"{source}",target=/opt/ml/model,readonly']
    command += ["--publish", f"{LOOPBACK}:{port}:{env.get('SAGEMAKER_BIND_TO_PORT', 8080)}"]
    target = targets.read_archive_target(root)
    if target and target.machine != platform.machine():
        command += ["--platform", "linux/amd64" if target.arch == "x86" else "linux/arm64"]
    command += [f"--env={key}={value}" for key, value in env.items()]
    # The second attempt removes a container that the engine was still creating.
    remove = 'docker rm --force "$1" | grep -q . || { sleep 1; docker rm --force "$1"; }'
    with create_temporary_directory() as temporary_directory, run_at_exit(remove, name):
        container = Container(
            f"The container of {image}",
            [*command, "--", image, "serve"],
            dict(os.environ),
            lambda: is_http_ready((LOOPBACK, port), "/ping"),
            None if stream_logs else temporary_directory / "log",
            startup_timeout_seconds=3600,  # the first run pulls the image
        )
        container.port, container.url = port, f"http://{LOOPBACK}:{port}"
        container.description, container.container_name = f"image: {image}", name
        with closing(container):
            container.restart()
            yield container
