"""What a worker does before its first request."""

import pytest

from tests.serving import invoke_endpoint

LOGGING_PREAMBLE = """
import os
import sys

import inference_kit as ik
from inference_kit.tfs import channels

original_call = channels.ChannelPool.call

def log_call(pool, method, *arguments):
    os.write(1, f"<{method}>".encode())
    return original_call(pool, method, *arguments)

channels.ChannelPool.call = log_call
"""
HOOK_SCRIPT = (
    LOGGING_PREAMBLE
    + """
def preprocess(inputs):
    os.write(1, b"<hook>")
    return inputs

inner_handler = ik.make_handler(preprocess, signature=%r)

def handler(data, context):
    module_names = set(sys.modules)
    response = inner_handler(data, context)
    os.write(1, f"imported {sorted(set(sys.modules) - module_names)}".encode())
    return response
"""
)
CHAINED_HANDLER = """
def handler(data, context):
    return ik.output_handler(ik.predict(ik.input_handler(data, context), context), context)
"""


def test_first_request_needs_no_import_and_no_metadata_call(start_host):
    host = start_host("halve", script=HOOK_SCRIPT % "serving_default")
    before = host.read_logs()
    assert "<Predict>" in before and "<hook>" not in before and "status=" not in before
    assert "ended early" not in before
    assert invoke_endpoint(host.url, "3", content_type="text/csv").json() == {"predictions": [1.5]}
    after = host.read_logs()[len(before) :]
    assert "imported []" in after and after.count("<Predict>") == 1 and "Metadata" not in after


@pytest.mark.slow
def test_script_without_make_handler_is_warmed_up(start_host):
    assert "<Predict>" in start_host("halve", script=LOGGING_PREAMBLE + CHAINED_HANDLER).read_logs()


@pytest.mark.slow
def test_environment_variable_disables_warm_up(start_host):
    script = HOOK_SCRIPT % "serving_default"
    assert (
        "<Predict>"
        not in start_host("halve", script=script, INFERENCE_KIT_WARM_UP="false").read_logs()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signature_name", "expected"), [("reject_below_2", 4), ("loop_forever_below_2", 2)]
)
def test_rejected_or_endless_warm_up_does_not_fail_startup(start_host, signature_name, expected):
    script = HOOK_SCRIPT % signature_name
    host = start_host("edge_cases", script=script, SAGEMAKER_GUNICORN_TIMEOUT_SECONDS=15)
    assert "<Predict>" in host.read_logs()
    assert invoke_endpoint(host.url, {"instances": [2]}).json() == {"predictions": [expected]}


@pytest.mark.parametrize(("signature_name", "expected"), [("count_calls", 1), ("print_input", 2)])
def test_signature_with_effects_is_not_called(start_host, signature_name, expected):
    host = start_host("edge_cases", script=HOOK_SCRIPT % signature_name)
    assert "<Predict>" not in host.read_logs()
    assert invoke_endpoint(host.url, {"instances": [2]}).json() == {"predictions": [expected]}
