"""Each client gets its own response under load. Set LOAD_REQUESTS=100000 for a longer run."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import pytest
import requests

from tests.load.clients import BATCH_SIZE, find_incorrect_responses, make_gated_request
from tests.serving import get_process_field, invoke_endpoint, list_children, wait_until

REQUEST_COUNT = int(os.environ.get("LOAD_REQUESTS", 1500))
BATCHING_MODES = {
    "unbatched": {"INFERENCE_KIT_MAX_BATCH_SIZE": 1},
    "dynamic": {"INFERENCE_KIT_MAX_BATCH_SIZE": BATCH_SIZE, "INFERENCE_KIT_CONCURRENT_CALLS": 2},
    "tfs": {"tfs_batching": True},
}
COUNTING_SCRIPT = """
import os
import time

from inference_kit import handler
from inference_kit.tfs import channels

DELAY_SECONDS = 0
original_call = channels.ChannelPool.call

def log_call(pool, method, *arguments):
    if method != channels.PREDICT:
        return original_call(pool, method, *arguments)
    os.write(1, b"<call>")
    try:
        time.sleep(DELAY_SECONDS)
        return original_call(pool, method, *arguments)
    finally:
        os.write(1, b"</call>")

channels.ChannelPool.call = log_call
"""
LOOPING_SCRIPT = """
import inference_kit as ik

handler = ik.make_handler(signature="loop_forever_below_2")
"""


def measure_resident_mib(host):
    return {pid: int(get_process_field(pid, "rss")) / 1024 for pid in list_children(host.pid)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "worker_count"), [("unbatched", 1), ("dynamic", 1), ("dynamic", 4), ("tfs", 4)]
)
def test_128_clients_get_correct_responses_in_constant_memory(start_host, mode, worker_count):
    host = start_host("double", **BATCHING_MODES[mode], SAGEMAKER_GUNICORN_WORKERS=worker_count)
    wait_until(lambda: len(list_children(host.pid)) == worker_count)
    warm_up_indices = range(REQUEST_COUNT, REQUEST_COUNT + max(600, REQUEST_COUNT // 20))
    assert find_incorrect_responses(host.port, warm_up_indices) == []
    before, logs = measure_resident_mib(host), host.read_logs()
    # A worker that has served few requests has not allocated its buffers yet.
    warm_pids = [pid for pid in before if logs.count(f"arrived at {pid}\n") >= 50]
    assert find_incorrect_responses(host.port, range(REQUEST_COUNT)) == []
    after = measure_resident_mib(host)
    assert after.keys() == before.keys(), "a worker exited"
    assert max(after[pid] - before[pid] for pid in warm_pids) < 16


@pytest.mark.slow
@pytest.mark.parametrize("import_after_fork", [False, True])
@pytest.mark.parametrize(
    ("worker_class", "thread_count"), [("gevent", 1), ("sync", 1), ("gthread", 8)]
)
def test_every_worker_class_responds_correctly(
    start_host, worker_class, thread_count, import_after_fork
):
    host = start_host(
        "double",
        tfs_batching=True,
        import_after_fork=import_after_fork,
        SAGEMAKER_GUNICORN_WORKER_CLASS=worker_class,
        SAGEMAKER_GUNICORN_THREADS=thread_count,
        SAGEMAKER_GUNICORN_WORKERS=2,
    )
    assert find_incorrect_responses(host.port, range(200), client_count=32) == []


@pytest.mark.parametrize("import_after_fork", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_stateful_requests_wait_unbatched_while_ping_responds(start_host, gate, import_after_fork):
    host = start_host("gated", import_after_fork=import_after_fork, **BATCHING_MODES["dynamic"])
    futures = gate.block_requests(host, range(20))
    assert requests.get(f"{host.url}/ping", timeout=60).status_code == 200
    assert not any(future.done() for future in futures)
    gate.open()
    rows = [future.result().json()["predictions"][0] for future in futures]
    assert [row["y"] for row in rows] == [2 * x for x in range(20)]
    assert len({row["call"] for row in rows}) == 20


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["dynamic", "tfs"])
def test_invalid_request_in_a_batch_fails_no_other(start_host, mode):
    script = COUNTING_SCRIPT.replace("DELAY_SECONDS = 0", "DELAY_SECONDS = 0.02")
    host = start_host("edge_cases", script=script, **BATCHING_MODES[mode])
    values = [-x if x % 5 == 4 else x for x in range(100, 148)]

    def send_value(x):
        return invoke_endpoint(host.url, {"instances": [x]}, "tfs-signature=reject_below_2")

    with ThreadPoolExecutor(24) as pool:
        for x, response in zip(values, pool.map(send_value, values), strict=True):
            if x < 0:
                assert response.status_code == 400
                assert set(re.findall(r"(?<=[\[ ])-?1\d\d\b", response.text)) == {str(x)}
            else:
                assert response.json() == {"predictions": [2 * x]}


@pytest.mark.slow
def test_request_above_the_tfs_batch_size_is_split(start_host):
    rows = list(range(5 * BATCH_SIZE + 3))
    response = invoke_endpoint(start_host("double", tfs_batching=True).url, {"instances": rows})
    assert response.json() == {"predictions": [2 * x for x in rows]}


@pytest.mark.slow
def test_exhausted_tfs_thread_pool_is_retried(start_host, gate):
    # Each host assumes that it is the only one, so together they exceed TF Serving's threads.
    first_host, second_host = start_host("gated"), start_host("gated")
    assert invoke_endpoint(second_host.url, make_gated_request(0)).ok
    values = range(4 * os.cpu_count())
    futures = gate.block_requests(first_host, values)
    for x in values:
        futures.append(
            gate.submit(invoke_endpoint, second_host.url, make_gated_request(x, gate.path))
        )
    wait_until(lambda: second_host.read_logs().count("arrived") == len(values) + 1)
    gate.open()
    actual = [future.result().json()["predictions"][0]["y"] for future in futures]
    assert actual == 2 * [2 * x for x in values]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="shared slots need abstract sockets")
def test_workers_share_the_limit_on_concurrent_calls(start_host):
    host = start_host(
        "double",
        script=COUNTING_SCRIPT,
        SAGEMAKER_GUNICORN_WORKERS=5,
        INFERENCE_KIT_CONCURRENT_CALLS=2,
        INFERENCE_KIT_MAX_BATCH_SIZE=1,
    )
    assert find_incorrect_responses(host.port, range(300), client_count=32) == []
    deltas = [-1 if slash else 1 for slash in re.findall("<(/?)call>", host.read_logs())]
    assert len(deltas) >= 600 and max(accumulate(deltas)) <= 2


def test_proven_graph_is_batched_by_default(start_host):
    script = COUNTING_SCRIPT.replace("DELAY_SECONDS = 0", "DELAY_SECONDS = 0.05")
    host = start_host("double", script=script, INFERENCE_KIT_WARM_UP="false")
    assert find_incorrect_responses(host.port, range(128), client_count=32) == []
    assert host.read_logs().count("<call>") < 128


@pytest.mark.slow
def test_slow_inline_call_does_not_block_the_worker(start_host, gate):
    host = start_host(
        "edge_cases", script=LOOPING_SCRIPT, INFERENCE_KIT_WARM_UP="false", INFERENCE_KIT_TIMEOUT=4
    )
    for _ in range(30):
        assert invoke_endpoint(host.url, {"instances": [2]}).json() == {"predictions": [2]}
    future, response_count = gate.submit(invoke_endpoint, host.url, {"instances": [1]}), 0
    while not future.done():
        response_count += invoke_endpoint(host.url, {"instances": [4]}).json() == {
            "predictions": [4]
        }
    assert future.result().status_code == 504 and response_count > 10


@pytest.mark.slow
def test_endless_calls_release_their_threads_at_the_deadline(start_host, gate):
    host = start_host(
        "edge_cases", script=LOOPING_SCRIPT, INFERENCE_KIT_WARM_UP="false", INFERENCE_KIT_TIMEOUT=1
    )
    for _ in range(2):  # in total, more calls than TF Serving has threads
        indices = range(3 * os.cpu_count())
        futures = [gate.submit(invoke_endpoint, host.url, {"instances": [1]}) for _ in indices]
        assert {future.result().status_code for future in futures} == {504}
    wait_until(lambda: invoke_endpoint(host.url, {"instances": [2]}).ok)
