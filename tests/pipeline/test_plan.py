"""Model selection, and the caching of plans."""

import re
from pathlib import Path

import pytest

import inference_kit as ik
from inference_kit import testing
from inference_kit.pipeline import plan
from inference_kit.tfs import channels
from tests.fake_models import make_echo_model
from tests.handler_factories import HANDLER_FACTORIES

ROWS = [[1, 2]]


def test_several_models_without_default_is_a_400_that_lists_them(call_tfs):
    assert call_tfs(None, ROWS).has_error("tfs-model-name", "'classifier'")


def test_default_model_comes_from_the_environment(call_tfs, monkeypatch):
    monkeypatch.setenv("SAGEMAKER_TFS_DEFAULT_MODEL_NAME", "echo_float32")
    assert call_tfs(None, ROWS).predictions == ROWS


def test_request_overrides_the_options_of_make_handler(call_tfs):
    options = {"model": "estimator", "version": 1, "signature": "plain"}
    assert call_tfs(None, [[3]], **options).predictions == [[4]]
    assert call_tfs(None, [[3]], attributes="tfs-model-version=2", **options).predictions == [[7]]
    assert call_tfs("echo_int32", ROWS, **options).predictions == ROWS


def test_outputs_are_filtered(call_tfs):
    attributes = "tfs-signature=other,tfs-outputs=sum"
    assert call_tfs("many_signatures", {"inputs": [1]}, attributes=attributes).json == {
        "outputs": 1
    }
    assert call_tfs("many_signatures", [1], attributes=attributes + "+no").has_error(
        "'no'", "'each'"
    )
    assert call_tfs("mixed", {"name": "a", "age": 1}, outputs=["months"]).predictions == [12]


def test_unknown_version_is_a_404(call_tfs):
    response = call_tfs("estimator", ROWS, attributes="tfs-model-version=9")
    assert response.has_error("version 9", status=404)


def test_metadata_is_fetched_once(call_tfs, monkeypatch):
    call_tfs("echo_int16", ROWS)
    methods, original = [], channels.ChannelPool.call
    monkeypatch.setattr(
        channels.ChannelPool, "call", lambda *args: methods.append(args[1]) or original(*args)
    )
    statuses = [call_tfs("echo_int16", body).status for body in (ROWS, [[1, 2, 3]], ROWS)]
    assert (statuses, methods) == ([200, 400, 200], ["Predict", "Predict"])


@pytest.mark.parametrize("create_handler", HANDLER_FACTORIES)
def test_plan_is_built_once_for_equal_headers(create_handler):
    endpoint = testing.Endpoint(
        create_handler(pad_value={"x": 0}), make_echo_model("int32", (-1, 2))
    )
    endpoint.invoke(ROWS)
    initial_misses = plan._build_plan.cache_info().misses
    assert endpoint.invoke([[3, 4]], attributes="trace=7").json == {"predictions": [[3, 4]]}
    assert plan._build_plan.cache_info().misses == initial_misses
    assert endpoint.invoke(ROWS, accept="text/csv").text == "1,2"


def test_bundled_code_has_one_context_variable_and_no_stack_inspection():
    root = Path(ik.__file__).parent
    paths = [path for path in root.rglob("*.py") if "tools" not in path.relative_to(root).parts]

    def find_files(pattern):
        return [path.name for path in paths for _ in re.findall(pattern, path.read_text())]

    assert find_files(r"ContextVar\(") == ["scope.py"]
    assert find_files(r"_getframe|currentframe|inspect\.stack") == []
