"""`serve --docker` and the emulator image, on a real engine. `.ci/with-docker` starts one."""

import json
import os
import shutil
import ssl
import subprocess
import uuid
from pathlib import Path

import pytest
from uv import find_uv_bin

from inference_kit.errors import UsageError
from inference_kit.tools import targets
from inference_kit.tools.local import docker
from tests.serving import (
    build_kit_command,
    create_model_directory,
    invoke_endpoint,
    run_serve_command,
    wait_until,
)

PROJECT = Path(__file__).parents[3]
PROBE = """
import importlib.util, json, os, sys
from importlib.metadata import version

def handler(data, context):
    return json.dumps({
        "python": sys.version_info[:2],
        "versions": {name: version(name) for name in json.loads(data.read())},
        "found": [name for name in ("tensorflow", "PIL", "inference_kit", "pandas")
                  if importlib.util.find_spec(name)],
        "writable": os.access("/opt/ml/model", os.W_OK),
        "env": [os.environ.get(name) for name in ("OPT_OUT_TRACKING", "GREETING")],
    }), "application/json"
"""


def run_command(*argv):
    process = subprocess.run(list(map(str, argv)), capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
    return process.stdout


def find_python_3_12():
    """Return the prefix of a self-contained Python 3.12, or None."""
    uv_python = subprocess.run(
        [find_uv_bin(), "python", "find", "--system", "3.12"], capture_output=True, text=True
    ).stdout.strip()
    candidates = [*Path.home().glob(".pyenv/versions/3.12*/bin/python3.12"), Path(uv_python)]
    prefixes = [path.resolve().parents[1] for path in candidates if path.is_file()]
    return next((prefix for prefix in prefixes if prefix != Path("/usr")), None)


def import_base(directory, name):
    """Import Debian, this machine's Python 3.12, and its CA certificates as the image `name`."""
    python = find_python_3_12()
    if python is None or os.geteuid() != 0 or not shutil.which("debootstrap"):
        pytest.skip("a base image needs root, debootstrap and Python 3.12; or set TEST_BASE_IMAGE")
    run_command(
        "debootstrap",
        "--variant=minbase",
        "--include=python3,ca-certificates",
        "bookworm",
        directory,
    )
    ignored = shutil.ignore_patterns("site-packages", "test", "*.a", "*.opt-?.pyc")
    shutil.copytree(python, directory / python.relative_to("/"), symlinks=True, ignore=ignored)
    bundle = "/etc/ssl/certs/ca-certificates.crt"
    shutil.copy(ssl.get_default_verify_paths().cafile or bundle, f"{directory}{bundle}")
    changes = [
        f"ENV PATH={python}/bin:/usr/bin:/bin",
        f"ENV SSL_CERT_FILE={bundle} PIP_CERT={bundle}",
    ]
    with subprocess.Popen(["tar", "-C", directory, "-c", "."], stdout=subprocess.PIPE) as tar:
        command = ["docker", "import", *(f"--change={change}" for change in changes), "-", name]
        subprocess.run(command, stdin=tar.stdout, check=True)
    shutil.rmtree(directory)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    if problem := docker.find_engine_error():
        pytest.skip(f"{problem}; run the tests under .ci/with-docker")
    name = f"inference-kit-test-{uuid.uuid4().hex[:8]}"
    base = os.environ.get("TEST_BASE_IMAGE") or f"{name}-base"
    try:
        if base.startswith(name):
            import_base(tmp_path_factory.mktemp("base"), base)
        build = ["docker", "build", "--network=host", f"--build-arg=BASE={base}", "--tag", name]
        run_command(*build, "--file", PROJECT / "docker/Dockerfile", PROJECT)
        yield name
    finally:
        subprocess.run(["docker", "rmi", "--force", name, f"{name}-base"], capture_output=True)


def list_containers(image):
    return run_command("docker", "ps", "--all", "--quiet", f"--filter=ancestor={image}").split()


@pytest.mark.slow
def test_archive_gives_equal_predictions_under_serve_docker_and_transform(image, models, tmp_path):
    archive, rows = tmp_path / "model.tar.gz", tmp_path / "rows.csv"
    run_command(*build_kit_command("package", models / "tabular", "-o", archive))
    rows.write_text("".join(",".join([str(row / 7)] * 30) + "\n" for row in range(20)))

    def post_rows(url):
        return invoke_endpoint(
            url, rows.read_text(), content_type="text/csv", accept="text/csv"
        ).text

    with run_serve_command(archive, log=tmp_path / "here.log") as here:
        expected = post_rows(here.url).splitlines()
    assert len(set(expected)) == 20 and float(expected[0]) == 0.5

    log = tmp_path / "docker.log"
    with run_serve_command(archive, "--docker", "--image", image, log=log) as contained:
        assert post_rows(contained.url).splitlines() == expected
        wait_until(lambda: "status=200" in log.read_text())
        contained.kill()
    wait_until(lambda: not list_containers(image))

    run_command(
        *build_kit_command("transform", archive, rows, tmp_path / "out", "--accept", "text/csv")
    )
    assert (tmp_path / "out/rows.csv.out").read_text().splitlines() == expected


@pytest.mark.slow
def test_check_predicts_in_the_container(image, models, tmp_path):
    run_command(*build_kit_command("package", models / "tabular", "-o", tmp_path / "model.tar.gz"))
    report = run_command(
        *build_kit_command("check", tmp_path / "model.tar.gz", "--docker", "--image", image)
    )
    assert "equal to the model called directly" in report
    assert not list_containers(image)


@pytest.mark.slow
def test_the_container_is_set_up_as_on_sagemaker(image, models, tmp_path):
    root = create_model_directory(tmp_path / 'odd, "name"', script=PROBE)
    shutil.copytree(models / "tabular/1", root / "1")
    packages = targets.get_target().packages
    with docker.run_container(root, image, env={"GREETING": "a b=c"}) as container:
        seen = invoke_endpoint(container.url, list(packages)).json()
        [details] = json.loads(run_command("docker", "inspect", container.container_name))
    assert seen == {
        "python": [3, 12],
        "versions": {name: pin.removeprefix("==") for name, pin in packages.items()},
        "found": ["pandas"],
        "writable": False,
        "env": ["true", "a b=c"],
    }
    assert [binding["HostIp"] for binding in details["NetworkSettings"]["Ports"]["8080/tcp"]] == [
        "127.0.0.1"
    ]
    assert not list_containers(image)


@pytest.mark.slow
def test_a_container_that_stops_is_reported_with_its_log(image, tmp_path):
    with (
        pytest.raises(UsageError, match="would find no model"),
        docker.run_container(tmp_path, image),
    ):
        pass
    assert not list_containers(image)


def test_a_missing_docker_command_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with (
        pytest.raises(UsageError, match="docker command is not installed"),
        docker.run_container(tmp_path, "any"),
    ):
        pass


def test_the_default_image_follows_the_target(monkeypatch):
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    assert docker.get_image_uri(targets.get_target()) == targets.get_target().get_public_image_uri()
    old = targets.get_target("2.16", "arm")
    assert docker.get_image_uri(old) == old.get_image_uri("eu-west-1")
