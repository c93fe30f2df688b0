import sys
from pathlib import Path

import pytest

from inference_kit.errors import UsageError
from inference_kit.tools.dependencies.interpreters import (
    CURRENT_VERSION,
    create_virtual_environment,
)


def test_an_installed_interpreter_has_priority_over_a_download(tmp_path):
    create_virtual_environment(tmp_path / "venv", ["3.99", CURRENT_VERSION])
    assert (tmp_path / "venv/bin/python").resolve() == Path(sys.executable).resolve()


def test_an_unavailable_version_is_reported(tmp_path):
    with pytest.raises(UsageError, match=r"No Python 3\.99 is installed"):
        create_virtual_environment(tmp_path / "venv", ["3.99"])
