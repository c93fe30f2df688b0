import re
from pathlib import Path

import pytest

import inference_kit
from inference_kit.errors import UsageError
from inference_kit.runtime import settings


@pytest.mark.parametrize(
    ("variables", "expected_seconds"),
    [
        ({}, 57),
        ({"NGINX_PROXY_READ_TIMEOUT_SECONDS": "4", "GUNICORN_TIMEOUT_SECONDS": "0"}, 2),
        ({"GUNICORN_TIMEOUT_SECONDS": "120"}, 117),
        ({"GUNICORN_WORKER_CLASS": "sync"}, 27),
    ],
)
def test_default_timeout_precedes_the_proxy_timeout(monkeypatch, variables, expected_seconds):
    for name, value in variables.items():
        monkeypatch.setenv(f"SAGEMAKER_{name}", value)
    assert settings.get_default_timeout() == expected_seconds


def test_invalid_integer_names_the_variable_and_value(monkeypatch):
    monkeypatch.setenv("SAGEMAKER_GUNICORN_WORKERS", "two")
    with pytest.raises(
        UsageError, match="SAGEMAKER_GUNICORN_WORKERS must be an integer, got 'two'"
    ):
        settings.get_worker_count()


def test_no_other_bundled_module_reads_the_environment():
    root = Path(inference_kit.__file__).parent
    readers = {
        path.relative_to(root).as_posix()
        for path in root.rglob("*.py")
        if path.relative_to(root).parts[0] not in ("tools", "client", "sdk.py", "testing.py")
        and re.search(r"os\.(environ|getenv)", path.read_text())
    }
    assert readers == {"runtime/settings.py"}
