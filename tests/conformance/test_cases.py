"""Every conformance case under gunicorn and gevent: through `handler`, and through the pair."""

import json

import pytest
import requests

from inference_kit.tools.archive.staging import stage_model
from inference_kit.tools.codegen.settings import ScriptSettings
from inference_kit.tools.local.endpoint import run_endpoint
from tests.conformance.cases import assert_response_matches, get_case_body, parametrize_cases

UNSUPPORTED_OVER_REST = {"npy/reply-float16", "json/float16", "json/signature-without-inputs"}


@pytest.fixture(scope="module")
def endpoint(all_models):
    with stage_model(all_models) as root, run_endpoint(root) as local_endpoint:
        yield local_endpoint


@pytest.fixture(scope="module")
def pair_endpoint(all_models, tmp_path_factory):
    code = tmp_path_factory.mktemp("pair")
    (code / "inference.py").write_text("from inference_kit import input_handler, output_handler\n")
    with (
        stage_model(all_models, ScriptSettings(code)) as root,
        run_endpoint(root) as local_endpoint,
    ):
        yield local_endpoint


def send_case(endpoint, case):
    attributes = f"tfs-model-name={case['model']},{case.get('attributes', '')}"
    headers = {
        "Content-Type": case["content_type"],
        "Accept": case.get("accept"),
        "X-Amzn-SageMaker-Custom-Attributes": attributes,
    }
    return requests.post(
        f"{endpoint.url}/invocations", get_case_body(case), headers=headers, timeout=60
    )


@parametrize_cases
def test_handler(endpoint, case):
    response = send_case(endpoint, case)
    assert_response_matches(case["want"], response.status_code, response.content)


@pytest.mark.slow
@parametrize_cases
def test_rest_pair_responds_or_recommends_grpc(pair_endpoint, case):
    response = send_case(pair_endpoint, case)
    if case["id"] in UNSUPPORTED_OVER_REST:
        assert "from inference_kit import handler" in response.json()["error"]
    else:
        assert_response_matches(case["want"], response.status_code, response.content)


@pytest.mark.parametrize("chunked", [False, True])
def test_large_bodies_on_one_connection_are_read_completely(endpoint, chunked):
    headers = {"X-Amzn-SageMaker-Custom-Attributes": "tfs-model-name=echo_ids"}
    with requests.Session() as session:
        for length in (300, 200_000, 3):
            rows = [list(range(length))]
            body = json.dumps({"instances": rows}).encode()
            data = iter([body[:7], body[7:]]) if chunked else body
            response = session.post(
                f"{endpoint.url}/invocations", data, headers=headers, timeout=60
            )
            assert response.json() == {"predictions": rows}
