"""A request stops at its deadline."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import Context

import pytest
import requests

from inference_kit.errors import DeadlineExceeded
from inference_kit.runtime.scope import RequestScope, check_deadline, current_scope
from inference_kit.tools.local.endpoint import run_endpoint
from tests.serving import KIT_SCRIPT, create_model_directory


def test_check_deadline_raises_only_in_an_expired_request():
    def send_request():
        check_deadline()
        current_scope.set(RequestScope(timeout=3600))
        check_deadline()
        current_scope.set(RequestScope(timeout=0))
        with pytest.raises(DeadlineExceeded, match="decode_ms"):
            check_deadline()

    Context().run(send_request)


@pytest.mark.slow
def test_concurrent_large_tables_get_the_kits_timeout_error(models, tmp_path):
    root = create_model_directory(tmp_path / "model", [models / "estimator"], KIT_SCRIPT)
    body, headers = b"x\n" + b"1.25\n" * 5_000_000, {"Content-Type": "text/csv"}
    with run_endpoint(root, env={"INFERENCE_KIT_TIMEOUT": "1"}) as endpoint:

        def send_request(_):
            return requests.post(f"{endpoint.url}/invocations", body, headers=headers, timeout=120)

        with ThreadPoolExecutor(8) as pool:
            responses = list(pool.map(send_request, range(8)))
    assert {response.status_code for response in responses} <= {503, 504}
    for response in responses:
        assert "timeout" in response.json()["error"] and " 0 MiB" not in response.text
