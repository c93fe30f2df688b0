"""`inference-kit serve` through the command line."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import boto3
import pytest
import requests
from botocore.config import Config

from inference_kit.errors import UsageError
from inference_kit.tools.archive import tarball
from inference_kit.tools.files import list_files
from inference_kit.tools.local.endpoint import run_endpoint
from tests.serving import (
    KIT_SCRIPT,
    build_kit_command,
    create_model_directory,
    invoke_endpoint,
    is_running,
    list_descendants,
    run_serve_command,
    wait_until,
)


@pytest.fixture
def runtime(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    return lambda url: boto3.client(
        "sagemaker-runtime",
        endpoint_url=url,
        region_name="us-east-1",
        aws_access_key_id="dummy",
        aws_secret_access_key="dummy",
        config=Config(retries={"total_max_attempts": 1}, read_timeout=120),
    )


def invoke_runtime(client, body, **fields):
    response = client.invoke_endpoint(EndpointName="any", Body=body, **fields)
    return json.load(response["Body"])


def build_script(text):
    return f"def handler(data, context):\n    return {text}, 'application/json'\n"


def test_a_packaged_archive_serves_boto3_and_leaves_no_process(models, tmp_path, runtime):
    archive, log = tmp_path / "model.tar.gz", tmp_path / "log"
    subprocess.run(build_kit_command("package", models / "echo_float32", "-o", archive), check=True)
    with run_serve_command(archive, "--embedded", log=log) as served:
        assert "TF Serving: the embedded server" in log.read_text()
        client = runtime(served.url)
        assert invoke_runtime(client, "1,2", ContentType="text/csv") == {"predictions": [[1, 2]]}
        with pytest.raises(client.exceptions.ModelError) as caught:
            invoke_runtime(client, "[[1, 2, 3]]", Accept="application/x-npy")
        assert caught.value.response["OriginalStatusCode"] == 400
        assert "'x'" in json.loads(caught.value.response["OriginalMessage"])["error"]
        with pytest.raises(client.exceptions.ValidationError, match="not a multi-model"):
            invoke_runtime(client, "[[1, 2]]", TargetModel="a.tar.gz")
        with pytest.raises(client.exceptions.ValidationError, match="above SageMaker's"):
            invoke_runtime(client, bytes(26 << 20))

        processes = list_descendants(served.pid)
        assert len(processes) >= 3
        served.kill()
        wait_until(lambda: not any(map(is_running, processes)))


def test_reload_follows_edits_and_survives_a_broken_one(models, tmp_path):
    script = create_model_directory(tmp_path, script=build_script("'1'")) / "code/inference.py"
    log = tmp_path / "log"
    with run_serve_command(
        models / "tabular", "--code", script.parent, "--reload", log=log
    ) as served:
        assert invoke_endpoint(served.url, "").json() == 1
        script.write_text("def handler(:")
        wait_until(lambda: "Not reloaded" in log.read_text())
        assert "SyntaxError" in log.read_text() and invoke_endpoint(served.url, "").json() == 1
        script.write_text(build_script("'2'"))
        wait_until(lambda: "Reloaded." in log.read_text())
        assert invoke_endpoint(served.url, "").json() == 2
        processes = list_descendants(served.pid)
    assert served.returncode == 0 and not any(map(is_running, processes))
    assert "WORKER TIMEOUT" not in log.read_text()


def test_a_multi_model_endpoint(models, tmp_path, runtime):
    store = tmp_path / "store"
    (store / "team").mkdir(parents=True)
    tarball.write_archive(list_files(models / "echo_float32"), store / "team/plain.tar.gz")
    shutil.copy(store / "team/plain.tar.gz", tmp_path / "outside.tar.gz")
    scripted = shutil.copytree(models / "tabular", tmp_path / "scripted")
    facts = "[context.model_name, type(context.grpc_port).__name__, context.channel]"
    create_model_directory(scripted, script="import json\n" + build_script(f"json.dumps({facts})"))

    with run_serve_command(store, "--multi-model", log=tmp_path / "log") as served:
        client, url = runtime(served.url), served.url
        rows = '{"instances": [[1, 2]]}'
        assert invoke_runtime(client, rows, TargetModel="team/plain.tar.gz") == {
            "predictions": [[1, 2]]
        }
        for fields in ({}, {"TargetModel": "absent.tar.gz"}, {"TargetModel": "../outside.tar.gz"}):
            with pytest.raises(client.exceptions.ValidationError, match="TargetModel"):
                invoke_runtime(client, rows, **fields)

        def load_model(name, directory):
            return invoke_endpoint(
                url, {"model_name": name, "url": str(directory)}, path="/models"
            ).status_code

        assert [load_model("m", scripted), load_model("m", scripted)] == [200, 409]
        assert [load_model("../m", scripted), load_model("n", tmp_path / "absent")] == [400, 404]
        assert invoke_endpoint(url, "", path="/models/m/invoke").json() == ["m", "int", None]
        assert invoke_endpoint(url, "").status_code == 400
        assert len(requests.get(f"{url}/models").json()) == 2
        status = requests.get(f"{url}/models/m").json()["model"]["model_version_status"]
        assert status[0]["state"] == "AVAILABLE"
        assert [requests.delete(f"{url}/models/m").status_code for _ in range(2)] == [200, 404]
        assert invoke_endpoint(url, "", path="/models/m/invoke").status_code == 404
    assert (scripted / "1/saved_model.pb").exists()


def test_gunicorn_restarts_and_uses_every_tfs_instance(models, tmp_path):
    root = create_model_directory(tmp_path, [models / "tabular"], build_script("context.grpc_port"))
    env = {"SAGEMAKER_TFS_INSTANCE_COUNT": "2", "SAGEMAKER_SAFE_PORT_RANGE": "9000-9999"}
    with run_endpoint(root, env=env) as endpoint:
        os.kill(killed := endpoint.host.pid, signal.SIGKILL)
        wait_until(lambda: endpoint.host.pid != killed)
        seen = {invoke_endpoint(endpoint.url, "").json() for _ in range(40)}
        assert seen == {server.grpc_port for server in endpoint.servers} and len(seen) == 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SAGEMAKER_TFS_ENABLE_BATCHING", "yes"),
        ("SAGEMAKER_TFS_INSTANCE_COUNT", "2"),
        ("SAGEMAKER_TFS_DEFAULT_MODEL_NAME", "absent"),
    ],
)
def test_settings_that_stop_the_container_are_named(models, tmp_path, name, value):
    root = create_model_directory(tmp_path, [models / "tabular"], KIT_SCRIPT)
    with pytest.raises(UsageError, match=name), run_endpoint(root, env={name: value}):
        pass


@pytest.mark.parametrize(
    ("flags", "hint"),
    [
        (["--reload"], "--code DIR"),
        (["--image", "2.19"], "Add --docker"),
        (["--docker", "--reload"], "only without --docker"),
    ],
)
def test_incompatible_flags_are_rejected(models, flags, hint):
    command = build_kit_command("serve", Path(models, "tabular"), *flags)
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 1 and hint in process.stderr
