import pytest

from inference_kit import Client
from inference_kit.tools.archive.staging import stage_model
from inference_kit.tools.codegen.settings import ScriptSettings
from inference_kit.tools.local.endpoint import run_endpoint
from tests.aws_account import set_dummy_environment


@pytest.fixture(scope="package")
def url(models):
    settings = ScriptSettings(options={"pixels": "0-1", "pad_value": 0})
    with stage_model(models, settings) as root, run_endpoint(root) as endpoint:
        yield endpoint.url


@pytest.fixture(params=["by URL", "by name"])
def client(request, url, monkeypatch):
    set_dummy_environment(monkeypatch, url)
    return Client(url if request.param == "by URL" else "shop")
