"""The largest request of each format is served or rejected within a memory limit."""

import gzip
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import pytest
import requests

from benchmarks.limits.cases import CASES, generate_zeros_npz, repeat_lines
from inference_kit.codecs import media
from inference_kit.tools.local.hosting import run_host
from inference_kit.tools.local.tfs import run_tfs
from tests.model_cache import export_models
from tests.serving import create_model_directory

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]
ROOT = Path(__file__).parents[2]
LIMITS_DIRECTORY = ROOT / "benchmarks/limits"
# The fake model's copies of the inputs and outputs substitute for gRPC's and TF Serving's.
MEMORY_LIMITED_PROGRAM = """
import resource, sys
import numpy as np
from benchmarks.limits.cases import CASES
from inference_kit.testing import Endpoint, Model

def predict(x):
    if case.model in ("label", "classes", "examples", "classifier"):
        ((name, spec),) = model.signatures["serving_default"].outputs.items()
        value = b"versicolor" if spec.dtype.is_string else 0.5
        return {name: np.full((len(x), *spec.shape[1:]), value, spec.dtype.numpy)}
    return {"y": x}

case = CASES[int(sys.argv[1])]
model = Model(predict, saved_model=f"{sys.argv[2]}/{case.model}")
endpoint, body = Endpoint("benchmarks/limits/code", model), case.body()
used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + (int(sys.argv[3]) << 20),) * 2)
response = endpoint.invoke(body, case.content_type, case.accept, case.attributes)
print(response.status, response.error)
"""
EARLY_REJECTION_KEYWORDS = (
    "PNG",
    "WebP",
    "1,780",
    "1 GB",
    "25 million",
    "tokens",
    "11,000",
    "context",
)


@pytest.fixture(scope="module")
def heavy_models():
    return export_models(LIMITS_DIRECTORY / "models.py")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_request_stays_within_the_memory_limit(heavy_models, case, monkeypatch):
    monkeypatch.setenv("INFERENCE_KIT_MAX_MEMORY", str(1792 << 20))  # as on any 4 GiB machine
    monkeypatch.setenv("INFERENCE_KIT_TIMEOUT", "2" if case.status == 504 else "600")
    limit_mib = 150 if any(keyword in case.name for keyword in EARLY_REJECTION_KEYWORDS) else 2048
    arguments = map(str, (CASES.index(case), heavy_models, limit_mib))
    command = [sys.executable, "-c", MEMORY_LIMITED_PROGRAM, *arguments]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.stdout.startswith(f"{case.status} "), process.stdout + process.stderr
    assert {413: "raise max_", 504: "decode_ms"}.get(case.status, "") in process.stdout


@pytest.fixture
def endpoint(heavy_models, tmp_path):
    """`post(body, content_type)` and TF Serving, with `max_queue_bytes` at 100 MB."""
    script = "from inference_kit import handler"
    root = create_model_directory(tmp_path / "model", [heavy_models / "pairs"], script)
    env = {"INFERENCE_KIT_MAX_QUEUE_BYTES": "100000000", "INFERENCE_KIT_ERROR_LINES": "true"}
    with (
        run_tfs({"pairs": heavy_models / "pairs"}) as tfs,
        run_host(root, [tfs], "pairs", env=env) as host,
    ):

        def post(body, content_type):
            headers = {"Content-Type": content_type, "Accept": media.CSV}
            return requests.post(f"http://127.0.0.1:{host.port}/invocations", body, headers=headers)

        assert post("1,2", media.CSV).text == "1.0,2.0"
        yield post, tfs


@pytest.mark.parametrize("encode", [bytes, gzip.compress], ids=["identity", "gzip"])
def test_small_requests_are_served_during_a_large_one(endpoint, encode):
    post, _ = endpoint
    with ThreadPoolExecutor(1) as pool:
        heavy_future, response_count = (
            pool.submit(post, encode(repeat_lines(b"1,?", size=6_000_000)()), media.CSV),
            0,
        )
        while not heavy_future.done():
            response_count += post("1,2", media.CSV).text == "1.0,2.0"
    assert heavy_future.result().text.count("error: ") == 1_500_000
    assert response_count > 10


def test_unpacked_requests_count_against_the_queue_while_tf_serving_is_down(endpoint):
    post, tfs = endpoint
    body = generate_zeros_npz("x", "f4", 15_000_000)
    tfs.kill()
    with ThreadPoolExecutor(30) as pool:
        futures = as_completed([pool.submit(post, body, media.NPZ) for _ in range(30)])
        rejections = [next(futures).result() for _ in range(29)]
        tfs.restart()
    assert {(r.status_code, "max_queue_bytes" in r.text) for r in rejections} == {(503, True)}
