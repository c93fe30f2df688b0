"""Crashes, disconnects, deadlines, overload and shutdown."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from inference_kit.tools.local.endpoint import run_endpoint
from inference_kit.tools.local.hosting import run_host
from inference_kit.tools.local.processes import find_free_port
from tests.load.clients import (
    TFS_BATCHING_ENV,
    find_incorrect_responses,
    make_gated_request,
    send_request,
)
from tests.load.conftest import SCRIPT
from tests.serving import (
    KIT_SCRIPT,
    create_model_directory,
    invoke_endpoint,
    list_children,
    wait_until,
)

SLOW_HOOK_SCRIPT = """
import os
import time

import inference_kit as ik

def preprocess(inputs):
    os.write(1, b"arrived\\n")
    end_time = time.monotonic() + (3 if inputs["x"][0] == 99 else 0)
    while time.monotonic() < end_time:
        pass
    return inputs

handler = ik.make_handler(preprocess)
"""
SUBPROCESS_SCRIPT = """
import os
import subprocess

import inference_kit as ik

def handler(data, context):
    ik.handler(data, context)
    inherited, _ = os.pipe()
    os.set_inheritable(private := os.dup(inherited), True)
    command = ["sh", "-c", f"test -e /dev/fd/{inherited} && ! test -e /dev/fd/{private}"]
    return str({subprocess.call(command, pass_fds=[inherited]) for _ in range(25)}), "text/plain"
"""


@pytest.mark.slow
@pytest.mark.parametrize("env", [{}, TFS_BATCHING_ENV], ids=["default", "tfs batching"])
def test_no_request_fails_when_tfs_is_killed_under_load(load_models, tmp_path, env):
    root = create_model_directory(tmp_path, [load_models / "double"], KIT_SCRIPT)
    env = {**env, "INFERENCE_KIT_TIMEOUT": "110"}
    with run_endpoint(root, env=env) as endpoint, ThreadPoolExecutor() as pool:
        [server] = endpoint.servers
        future = pool.submit(find_incorrect_responses, endpoint.port, range(2000), 32)
        wait_until(lambda: endpoint.read_logs().count("status=200") > 50)
        os.kill(killed_pid := server.pid, signal.SIGKILL)
        assert not future.done()
        assert future.result() == []
        assert server.pid != killed_pid


def test_queued_requests_of_disconnected_clients_never_run(start_host, gate):
    host = start_host("gated", INFERENCE_KIT_CONCURRENT_CALLS=2)
    futures = gate.block_requests(host, range(2))
    connections = [send_request(host.port, make_gated_request(1)) for _ in range(40)]
    wait_until(lambda: host.read_logs().count("arrived") == 43)
    for connection in connections:
        connection.close()
    wait_until(lambda: host.read_logs().count("status=503") == 40)
    gate.open()
    call_indices = [future.result().json()["predictions"][0]["call"] for future in futures]
    response = invoke_endpoint(host.url, make_gated_request(0))
    assert response.json()["predictions"][0]["call"] == max(call_indices) + 1


def test_timeout_is_a_504_that_names_the_setting(start_host, gate):
    host = start_host("gated", INFERENCE_KIT_TIMEOUT=1)
    wait_until(lambda: invoke_endpoint(host.url, make_gated_request(0)).ok)
    response = invoke_endpoint(
        host.url, make_gated_request(1, gate.path), accept="application/x-npz"
    )
    assert response.status_code == 504 and "INFERENCE_KIT_TIMEOUT" in response.json()["error"]
    gate.open()
    response = wait_until(lambda: invoke_endpoint(host.url, make_gated_request(2)))
    assert response.json()["predictions"][0]["y"] == 4


def test_overload_is_an_immediate_503(start_host, gate):
    host = start_host(
        "gated", INFERENCE_KIT_CONCURRENT_CALLS=2, INFERENCE_KIT_MAX_QUEUE_BYTES=50_000
    )
    futures = gate.block_requests(host, range(24))
    rejected, *_ = wait_until(lambda: [future.result() for future in futures if future.done()])
    assert rejected.status_code == 503 and "max_queue_bytes" in rejected.json()["error"]
    gate.open()
    assert {future.result().status_code for future in futures} == {200, 503}
    assert invoke_endpoint(host.url, make_gated_request(1)).ok


@pytest.mark.slow
def test_504_names_the_slowest_stage(start_host, gate):
    host = start_host(
        "gated", script=SLOW_HOOK_SCRIPT, INFERENCE_KIT_TIMEOUT=2, INFERENCE_KIT_CONCURRENT_CALLS=1
    )
    [in_model] = gate.block_requests(host, [1])
    assert "waiting for TF Serving" in in_model.result().json()["error"]

    gate.block_requests(host, [1])
    in_queue = gate.submit(invoke_endpoint, host.url, make_gated_request(2))
    wait_until(lambda: host.read_logs().count("arrived") == 5)
    in_hook = invoke_endpoint(host.url, make_gated_request(99))
    assert in_hook.status_code == in_queue.result().status_code == 504
    assert "the script's own code" in in_hook.text and "stalled worker" in in_queue.result().text
    assert "TF Serving" not in in_hook.text + in_queue.result().text


@pytest.mark.parametrize("import_after_fork", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_sigterm_rejects_queued_requests_and_finishes_calls(start_host, gate, import_after_fork):
    host = start_host(
        "gated", import_after_fork=import_after_fork, INFERENCE_KIT_CONCURRENT_CALLS=2
    )
    futures = gate.block_requests(host, range(12))
    os.kill(list_children(host.pid)[0], signal.SIGTERM)
    wait_until(lambda: sum(future.done() for future in futures) == 10)
    assert all("shutting down" in future.result().text for future in futures if future.done())
    gate.open()
    assert sorted(future.result().status_code for future in futures) == [200] * 2 + [503] * 10


@pytest.mark.slow
def test_sigterm_ends_the_wait_for_a_stopped_tfs(load_models, tmp_path, gate):
    root = create_model_directory(tmp_path / "model", [load_models / "double"], SCRIPT)
    stopped_tfs = SimpleNamespace(grpc_port=find_free_port(), rest_port=0)
    with run_host(root, [stopped_tfs], "double", env={"INFERENCE_KIT_WARM_UP": "false"}) as host:
        futures = [gate.submit(invoke_endpoint, host.url, {"instances": [1]}) for _ in range(8)]
        wait_until(lambda: host.read_logs().count("arrived") == 8)
        os.kill(list_children(host.pid)[0], signal.SIGTERM)
        assert {future.result(timeout=20).status_code for future in futures} == {503}


def test_emf_dimensions_contain_only_existing_models(start_host):
    host = start_host("double", INFERENCE_KIT_LOG="emf", INFERENCE_KIT_ENDPOINT="shop")
    assert invoke_endpoint(host.url, {"instances": [1]}).ok
    for name in ("unknown-1", "unknown-2"):
        assert (
            invoke_endpoint(host.url, {"instances": [1]}, f"tfs-model-name={name}").status_code
            == 404
        )
    records = [json.loads(line) for line in host.read_logs().splitlines() if line.startswith("{")]
    dimension_values = [
        [record[name] for name in record["_aws"]["CloudWatchMetrics"][0]["Dimensions"][0]]
        for record in records
    ]
    assert dimension_values == [["shop", "double"], ["shop"], ["shop"]]


def test_worker_can_start_subprocesses_after_using_grpc(start_host):
    host = start_host("double", script=SUBPROCESS_SCRIPT)
    assert [invoke_endpoint(host.url, {"instances": [1]}).text for _ in range(8)] == ["{0}"] * 8
