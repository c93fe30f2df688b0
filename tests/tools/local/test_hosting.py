"""The emulated container's contract with a script."""

import json
import shutil
import zipfile
from contextlib import ExitStack

import pytest
import requests

from inference_kit.errors import UsageError
from inference_kit.tools.local.hosting import run_host
from inference_kit.tools.local.processes import is_http_ready
from inference_kit.tools.local.tfs import run_tfs
from inference_kit.tools.targets import MANIFEST
from tests.serving import create_model_directory, invoke_endpoint

EVALUATING = """
import falcon, gevent.monkey, importlib.util, json, os, sys

at_import = {
    "patched": gevent.monkey.is_module_patched("socket"),
    "app": type(sys.modules["__main__"].app).__name__,
    "kit": "inference_kit" in sys.modules,
    "registered": "inference" in sys.modules,
}
importer = os.getpid()

def found(name):
    return importlib.util.find_spec(name) is not None

def throw(error):
    raise error

def handler(data, context):
    return json.dumps(eval(data.read()), default=repr), "application/json"

input_handler = output_handler = None  # handler has priority
"""
PAIR = """
def input_handler(data, context):
    return '{"instances": [%s]}' % data.read().decode()

def output_handler(response, context):
    return response.content, "text/x-%d" % response.status_code
"""


@pytest.fixture(scope="module")
def server(models):
    with run_tfs({name: models / name for name in ("echo_float32", "echo_string")}) as server:
        yield server


@pytest.fixture
def start(server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def start_host(script=None, files=(), **options):
        root = create_model_directory(tmp_path / "model", script=script)
        for name, text in dict(files).items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        return stack.enter_context(run_host(root, [server], "echo_float32", **options))

    with ExitStack() as stack:
        yield start_host


def test_the_script_is_imported_as_in_the_container(start):
    host = start(EVALUATING)
    assert invoke_endpoint(host.url, "at_import, importer == os.getppid()").json() == [
        {"patched": True, "app": "App", "kit": False, "registered": False},
        True,
    ]
    assert (
        invoke_endpoint(start(import_after_fork=True).url, "importer == os.getpid()").json() is True
    )


def test_the_context(start, server):
    host, attributes = start(EVALUATING), "a=b,tfs-model-name=other,tfs-model-version=3"
    context = invoke_endpoint(host.url, "context._asdict()", attributes, accept=None).json()
    assert "Channel" in context.pop("channel")
    assert context == {
        "model_name": "other",
        "model_version": "3",
        "method": None,
        "rest_uri": f"http://localhost:{server.rest_port}/v1/models/other/versions/3:predict",
        "grpc_port": str(server.grpc_port),
        "custom_attributes": attributes,
        "request_content_type": "application/json",
        "accept_header": "application/json",
        "content_length": 17,
        "timeout": 60,
    }
    assert invoke_endpoint(host.url, "context.model_name").json() is None
    assert invoke_endpoint(host.url, "1", "tfs-model-name=a/b").json() == {
        "error": "invalid tfs-model-name"
    }
    assert requests.get(f"{host.url}/execution-parameters").status_code == 404


@pytest.mark.parametrize(("image", "status"), [("2.21", 415), ("2.20", 415), ("2.19", 500)])
def test_errors_follow_the_image(start, image, status):
    host = start(EVALUATING, {MANIFEST: json.dumps({"image": image, "arch": "x86"})})
    assert invoke_endpoint(host.url, "throw(falcon.HTTPError(415))").status_code == status
    assert invoke_endpoint(host.url, "hasattr(context, 'timeout')").json() is (image != "2.19")
    response = invoke_endpoint(host.url, "throw(ValueError('why'))")
    assert (response.status_code, response.json()) == (500, {"error": "why"})


def test_a_pair_is_joined_over_rest(start):
    host = start(PAIR)
    response = invoke_endpoint(host.url, "[1, 2]")
    assert response.json() == {"predictions": [[1, 2]]}
    assert response.headers["Content-Type"] == "text/x-200"
    rejection = invoke_endpoint(host.url, "true")
    assert (
        rejection.status_code == 400 and "expected type: float" in rejection.json()["description"]
    )


@pytest.mark.parametrize(
    ("script", "cause"),
    [("input_handler = 1", "must define handler"), ("import tensorflow", "named 'tensorflow'")],
)
def test_a_script_that_cannot_serve_stops_the_start(start, script, cause):
    with pytest.raises(UsageError, match=cause):
        start(script)


@pytest.mark.parametrize("strict", [False, True])
def test_what_the_script_can_import(start, strict):
    host = start(EVALUATING, {"code/beside.py": "", "code/lib/isal.py": ""}, strict=strict)
    names = "beside", "numpy", "tensorflow", "routes", "PIL", "inference_kit"
    importable = invoke_endpoint(host.url, f"list(map(found, {names}))").json()
    assert importable == [True, True, False, False, not strict, not strict]
    assert (
        invoke_endpoint(host.url, "__import__('isal').__file__").json().endswith("code/lib/isal.py")
    )


def test_no_script_at_all(start):
    host = start()
    for content_type, body in [
        ("application/json", '{"instances": [[1, 2], [3, 4]]}'),
        ("Application/JSON; charset=utf-8", "[[1, 2], [3, 4]]"),
        ("application/jsonlines", "[1, 2]\r\n[3, 4]\n"),
        ("text/csv", "1,2\n3, 4\n"),
    ]:
        assert invoke_endpoint(host.url, body, content_type=content_type).json() == {
            "predictions": [[1, 2], [3, 4]]
        }
    response = invoke_endpoint(
        host.url, '007,"a,b"', "tfs-model-name=echo_string", content_type="text/csv"
    )
    assert response.json() == {"predictions": [["007", "a,b"]]}
    assert invoke_endpoint(host.url, "1", content_type="application/x-npy").status_code == 415


def test_lib_hides_requirements_and_turns_conversion_off(start):
    host = start(files={"code/lib/empty.py": "", "code/requirements.txt": "./absent.whl"})
    assert any("requirements.txt is ignored" in note for note in host.description_lines)
    assert invoke_endpoint(host.url, {"instances": [[1, 2]]}).json() == {"predictions": [[1, 2]]}
    assert invoke_endpoint(host.url, "1,2", content_type="text/csv").status_code == 400


def build_wheel_files(tag, text):
    return {
        "greeting.py": f"TEXT = {text!r}",
        "greeting-1.2.dist-info/METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1.2\n",
        "greeting-1.2.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        "greeting-1.2.dist-info/RECORD": "",
    }


@pytest.mark.parametrize("delivery", ["as a foreign wheel", "in requirements.txt"])
def test_packages_are_installed_for_this_machine_once(start, tmp_path, monkeypatch, delivery):
    index = tmp_path / "index"
    (index / "greeting").mkdir(parents=True)
    name = "greeting-1.2-py3-none-any.whl"
    (index / "greeting/index.html").write_text(f'<a href="{name}">{name}</a>')
    with zipfile.ZipFile(index / "greeting" / name, "w") as wheel:
        for member, text in build_wheel_files("py3-none-any", "local").items():
            wheel.writestr(member, text)
    monkeypatch.setenv("UV_INDEX_URL", index.as_uri())
    monkeypatch.setenv("UV_EXTRA_INDEX_URL", index.as_uri())
    foreign = build_wheel_files("cp39-cp39-manylinux2014_s390x", "foreign")
    files = {f"code/lib/{member}": text for member, text in foreign.items()}
    if delivery == "in requirements.txt":
        files = {"code/requirements.txt": "greeting==1.2"}
    assert (
        invoke_endpoint(start(EVALUATING, files).url, "__import__('greeting').TEXT").json()
        == "local"
    )
    shutil.rmtree(index)
    assert invoke_endpoint(start().url, "__import__('greeting').TEXT").json() == "local"


def test_a_requirement_that_cannot_be_installed_stops_the_start(start):
    with pytest.raises(UsageError, match=r"(?s)Cannot install.*absent"):
        start(PAIR, {"code/requirements.txt": "./absent-1-py3-none-any.whl"})


def test_a_unix_socket(start, tmp_path):
    start(PAIR, bind=tmp_path / "s")
    assert is_http_ready(str(tmp_path / "s"), "/ping")


def test_a_port_in_use_is_named(start):
    used_port = start(PAIR).port
    with pytest.raises(UsageError, match=f"Cannot listen on port {used_port}"):
        start(bind=used_port)
