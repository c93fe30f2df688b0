import json
import subprocess
import sys
from dataclasses import replace

import pytest

from inference_kit.tools.local.image_python import resolve_image_python
from inference_kit.tools.targets import get_target

PRINT_VERSIONS = """
import importlib.metadata, json, sys
versions = {name: "==" + importlib.metadata.version(name) for name in sys.argv[1:]}
print(json.dumps([sys.version_info[:2], versions]))
"""


def test_environment_has_the_image_versions_and_is_built_once():
    interpreter, messages = resolve_image_python(get_target(), print), []
    output = subprocess.check_output(
        [interpreter.path, "-c", PRINT_VERSIONS, *get_target().packages]
    )
    assert json.loads(output) == [[3, 12], get_target().packages]
    assert resolve_image_python(get_target(), messages.append) == interpreter and not messages


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"python": "3.99"}, "No Python 3.99"), ({"packages": {"six": "==0.0.0.1"}}, "six")],
)
def test_current_interpreter_is_used_if_the_build_fails(tmp_path, monkeypatch, changes, cause):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    interpreter = resolve_image_python(replace(get_target(), **changes), print)
    assert (interpreter.path, interpreter.has_image_packages) == (sys.executable, False)
    assert (
        "this machine's packages" in interpreter.differences[0]
        and cause in interpreter.differences[0]
    )
    assert not list(tmp_path.glob("inference-kit/images/*"))
