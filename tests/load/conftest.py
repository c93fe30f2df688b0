from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

from inference_kit.tools.local.hosting import run_host
from inference_kit.tools.local.tfs import run_tfs
from tests.load.clients import TFS_BATCHING_ENV, Gate
from tests.model_cache import export_models
from tests.serving import create_model_directory

SCRIPT = """
import os

import inference_kit

def handler(data, context):
    os.write(1, b"arrived at %d\\n" % os.getpid())
    return inference_kit.handler(data, context)
"""


@pytest.fixture(scope="session")
def load_models():
    return export_models(Path(__file__).with_name("make_models.py"))


@pytest.fixture(scope="package")
def tfs_by_batching(load_models):
    """A function that returns the shared TF Serving, with or without its own batching."""
    models = {directory.name: directory for directory in load_models.iterdir()}
    with ExitStack() as stack:
        yield cache(
            lambda is_enabled: stack.enter_context(
                run_tfs(models, TFS_BATCHING_ENV if is_enabled else {})
            )
        )


@pytest.fixture
def start_host(tfs_by_batching, load_models, tmp_path):
    """A function that starts gunicorn. Uppercase keywords are environment variables."""

    def start_host(model, tfs_batching=False, import_after_fork=False, script=SCRIPT, **variables):
        root = create_model_directory(tmp_path / "model", [load_models / model], script)
        env = {name: str(value) for name, value in variables.items()}
        env |= TFS_BATCHING_ENV if tfs_batching else {}
        env.setdefault("SAGEMAKER_GUNICORN_TIMEOUT_SECONDS", "120")
        servers = [tfs_by_batching(tfs_batching)]
        return stack.enter_context(
            run_host(root, servers, model, env=env, import_after_fork=import_after_fork)
        )

    with ExitStack() as stack:
        yield start_host


@pytest.fixture
def gate(tmp_path):
    with Gate(tmp_path / "gate") as gate:
        yield gate
