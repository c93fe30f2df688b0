import platform

import pytest

from inference_kit.tools.archive.staging import stage_model
from inference_kit.tools.codegen.settings import ScriptSettings
from inference_kit.tools.local.hosting import run_host
from tests.load.clients import find_incorrect_responses

SCRIPT = """
import ctypes

import inference_kit

def handler(data, context):
    response = inference_kit.handler(data, context)
    ctypes.CDLL(None).malloc_stats()
    return response
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="requires glibc")
@pytest.mark.parametrize(("env", "shared"), [({}, True), ({"MALLOC_ARENA_MAX": "8"}, False)])
@pytest.mark.slow
def test_grpc_threads_use_one_malloc_arena(
    tfs_by_batching, load_models, tmp_path, monkeypatch, env, shared
):
    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)
    (tmp_path / "inference.py").write_text(SCRIPT)
    with (
        stage_model(load_models / "double", ScriptSettings(tmp_path)) as root,
        run_host(root, [tfs_by_batching(False)], "double", env=env) as host,
    ):
        assert find_incorrect_responses(host.port, range(8), client_count=4) == []
        assert "Arena 0:" in host.read_logs()
        assert ("Arena 1:" not in host.read_logs()) == shared
