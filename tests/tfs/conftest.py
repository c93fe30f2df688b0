from functools import cache
from pathlib import Path

import pytest

from inference_kit.tfs.saved_model.reader import read_signatures
from tests.model_cache import export_models


@pytest.fixture(scope="session")
def graph_directory():
    return export_models(Path(__file__).with_name("make_graphs.py"))


@pytest.fixture(scope="session")
def signatures_by_model(graph_directory):
    """A function from the name of a model in make_graphs.py to its signatures."""
    return cache(lambda name: read_signatures(graph_directory / name))
