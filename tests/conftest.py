"""Fixtures that all tests share."""

import os
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from inference_kit.tfs.saved_model.layout import find_models
from inference_kit.tools.local.tfs import run_tfs
from tests.model_cache import export_models

pytest.register_assert_rewrite("tests.calling", "tests.conformance.cases")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("UV_PYTHON_DOWNLOADS", "never")
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

TESTS = Path(__file__).parent


@pytest.fixture(scope="session")
def models():
    """A directory of the conformance models, each as NAME/VERSION/saved_model.pb. Read only."""
    return export_models(TESTS / "conformance/make_models.py")


@pytest.fixture(scope="session")
def all_models(models, tmp_path_factory):
    """An unpacked archive of the conformance models and those of more_models.py. Read only."""
    root = tmp_path_factory.mktemp("all") / "model"
    shutil.copytree(export_models(TESTS / "conformance/more_models.py", models), root)
    (root / "code").mkdir()
    (root / "code/inference.py").write_text("from inference_kit import handler\n")
    return root


@pytest.fixture(scope="session")
def tfs(all_models):
    with run_tfs({name: all_models / name for name in find_models(all_models)}) as server:
        yield server


@pytest.fixture
def call(request):
    """`call(model, body, content_type, accept, attributes, **options)`, in this process.

    A model that has a fake implementation needs no server. Any other starts one.
    """
    from tests import fake_models

    def send_request(model, *args, **options):
        has_fake = not isinstance(model, str) or fake_models.make_fake_model(model)
        call_function = (
            fake_models.call_fake_model if has_fake else request.getfixturevalue("call_tfs")
        )
        return call_function(model, *args, **options)

    return send_request


@pytest.fixture
def call_tfs(tfs, all_models, monkeypatch):
    """`call`, always through a real server."""
    from tests.calling import call_handler

    monkeypatch.setattr(sys, "path", [*sys.path, str(all_models / "code")])
    return partial(call_handler, tfs)
