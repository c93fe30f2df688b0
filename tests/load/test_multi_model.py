"""Several archives in one worker."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import requests
from packaging.requirements import Requirement

from inference_kit import __version__
from inference_kit.container.multi_model.onednn import patch_tfs_command
from inference_kit.container.multi_model.packages import KIT_PACKAGES
from inference_kit.tfs.saved_model.records import TokenLayout, write_independence_record
from inference_kit.tools.dependencies import kit
from inference_kit.tools.files import stage_files as copy_files
from inference_kit.tools.local.endpoint import run_endpoint
from tests.serving import create_model_directory, invoke_endpoint


@pytest.fixture
def multi_model(tmp_path):
    (tmp_path / "store").mkdir()
    with run_endpoint(tmp_path / "store", env={"SAGEMAKER_MULTI_MODEL": "true"}) as endpoint:
        yield endpoint


def create_archive(directory, model, version=__version__, script=""):
    """Create an unpacked archive whose bundled inference_kit has `version`."""
    shutil.copytree(model, directory)
    create_model_directory(directory, script=REPORTING_SCRIPT + script)
    copy_files(kit.list_bundled_files(), directory / "code/lib")
    init = directory / "code/lib/inference_kit/__init__.py"
    text = init.read_text().replace(f'"{__version__}"', f'"{version}"')
    init.unlink()  # it may be a hard link to the real one
    init.write_text(text)
    return directory


REPORTING_SCRIPT = """
import inference_kit as ik

def handler(data, context):
    body, content_type = ik.handler(data, context)
    return body, f"{content_type}; port={context.grpc_port}; kit={ik.__version__}"
"""


def load_model(endpoint, name, directory):
    return invoke_endpoint(
        endpoint.url, {"model_name": name, "url": str(directory)}, path="/models"
    )


def invoke_model(endpoint, name, body):
    return invoke_endpoint(endpoint.url, body, path=f"/models/{name}/invoke")


@pytest.mark.slow
def test_a_reused_port_gets_no_stale_signature(multi_model, load_models, tmp_path):
    double = create_archive(tmp_path / "double", load_models / "double")
    halve = create_archive(tmp_path / "halve", load_models / "halve")
    ports = set()
    for name, directory, row, expected in [
        ("a", double, {"x": 3}, 6),
        ("b", halve, {"value": 3}, 1.5),
        ("b", double, {"x": 5}, 10),  # the same name, with another signature
    ]:
        assert load_model(multi_model, name, directory).ok
        response = invoke_model(multi_model, name, {"instances": [row]})
        assert response.json() == {"predictions": [expected]}
        ports.add(response.headers["Content-Type"])
        assert requests.delete(f"{multi_model.url}/models/{name}").ok
    assert len(ports) == 1


@pytest.mark.slow
def test_archive_with_a_newer_kit_is_rejected_with_both_versions(
    multi_model, load_models, tmp_path
):
    assert load_model(
        multi_model, "old", create_archive(tmp_path / "old", load_models / "double", "0.0.1")
    ).ok
    assert load_model(
        multi_model, "new", create_archive(tmp_path / "new", load_models / "halve", "9.0.0")
    ).ok
    rejection = invoke_model(multi_model, "new", {"instances": [3]})
    assert rejection.status_code == 500
    assert all(word in rejection.json()["error"] for word in ("0.0.1", "9.0.0", "one version"))
    old = invoke_model(multi_model, "old", {"instances": [3]})
    assert old.json() == {"predictions": [6]}
    assert old.headers["Content-Type"].endswith("kit=0.0.1")

    script = "ik.make_handler(option_of_a_later_kit=1)"
    later = create_archive(tmp_path / "later", load_models / "halve", "9.0.0", script)
    rejection = load_model(multi_model, "later", later)
    assert rejection.status_code == 500 and "one version" in rejection.text
    assert invoke_model(multi_model, "later", {"instances": [4]}).status_code == 404


HELPERS_SCRIPT = """
import os
import pickle
import time

import helpers
import inference_kit as ik

def postprocess(outputs):
    time.sleep(0.01)  # another archive's request runs meanwhile
    from late import numbers
    saved = pickle.loads(b"chelpers\\nNUMBER\\n.")
    return {"y": [[helpers.NUMBER, numbers.NUMBER, saved]]}

handler = ik.make_handler(postprocess=postprocess)
"""
SCRIPT_WITHOUT_KIT = """
import helpers

def handler(data, context):
    from late import numbers
    return '{"predictions": [%s]}' % [helpers.NUMBER, numbers.NUMBER, helpers.NUMBER], "text/plain"
"""


def add_code_files(directory, files):
    for name, text in files.items():
        (directory / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / "code" / name).write_text(text)
    return directory


def create_helpers_archive(directory, model, number, script=HELPERS_SCRIPT):
    modules = dict.fromkeys(["lib/helpers.py", "lib/late/numbers.py"], f"NUMBER = {number}")
    return add_code_files(create_archive(directory, model), modules | {"inference.py": script})


@pytest.mark.parametrize(
    "first_script", [HELPERS_SCRIPT, SCRIPT_WITHOUT_KIT], ids=["kit", "no kit"]
)
def test_each_archive_runs_its_own_modules(multi_model, load_models, tmp_path, first_script):
    for number, script in enumerate([first_script, HELPERS_SCRIPT]):
        directory = create_helpers_archive(
            tmp_path / str(number), load_models / "double", number, script
        )
        assert load_model(multi_model, f"m{number}", directory).ok

    def fetch_numbers(name):
        return invoke_model(multi_model, name, {"instances": [1]}).json()["predictions"][0]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(fetch_numbers, ["m0", "m1"] * 20)) == [[0] * 3, [1] * 3] * 20

    assert requests.delete(f"{multi_model.url}/models/m1").ok
    assert load_model(
        multi_model, "m1", create_helpers_archive(tmp_path / "new", load_models / "double", 7)
    ).ok
    assert [fetch_numbers("m1"), fetch_numbers("m0")] == [[7] * 3, [0] * 3]


def create_package_archive(directory, model, version):
    record = f"words/__init__.py,sha256=a,0\nwords/late.py,sha256={version},0\n"
    info = f"lib/words-{version}.dist-info"
    script = """
import words
import inference_kit as ik

def postprocess(outputs):
    from words import late
    return ik.top_k(outputs["y"][None], k=1, labels=[late.VERSION] * 2)

handler = ik.make_handler(postprocess=postprocess)
"""
    files = {
        "inference.py": script,
        "lib/words/__init__.py": "",
        "lib/words/late.py": f"VERSION = 'v{version}'",
        f"{info}/METADATA": f"Name: words\nVersion: {version}\n",
        f"{info}/RECORD": record,
    }
    return add_code_files(create_archive(directory, model), files)


@pytest.mark.slow
def test_packages_outlive_their_archive_and_other_versions_are_isolated(
    multi_model, load_models, tmp_path
):
    for name, version in [("first", 1), ("same", 1), ("other", 2)]:
        assert load_model(
            multi_model,
            name,
            create_package_archive(tmp_path / name, load_models / "halve", version),
        ).ok
    assert requests.delete(f"{multi_model.url}/models/first").ok
    shutil.rmtree(tmp_path / "first")
    for name, label in [("same", "v1"), ("other", "v2")] * 2:
        assert f'"{label}"' in invoke_model(multi_model, name, {"instances": [1, 2]}).text

    directory = create_package_archive(tmp_path / "clash", load_models / "halve", 3)
    add_code_files(directory, {"lib/words/__init__.py": "raise ImportError('loaded twice')"})
    assert load_model(multi_model, "clash", directory).ok
    rejection = invoke_model(multi_model, "clash", {"instances": [1, 2]})
    assert rejection.status_code == 500 and "same versions" in rejection.text


@pytest.mark.parametrize("version", ["0.1.0", pytest.param("0.2.0", marks=pytest.mark.slow)])
def test_archive_of_an_earlier_release_runs_on_the_loaded_kit(
    multi_model, load_models, tmp_path, version
):
    assert load_model(
        multi_model, "new", create_archive(tmp_path / "new", load_models / "halve")
    ).ok
    directory = create_archive(tmp_path / "old", load_models / "double", version)
    add_code_files(directory, {"lib/inference_kit/handlers.py": "raise SystemExit"})  # old layout
    assert load_model(multi_model, "old", directory).ok
    for name, expected in [("old", 6), ("new", 1.5)]:
        response = invoke_model(multi_model, name, {"instances": [3]})
        assert response.json() == {"predictions": [expected]}
        assert response.headers["Content-Type"].endswith(f"kit={__version__}")


@pytest.mark.parametrize("has_record", [True, False])
def test_recorded_model_starts_with_onednn(load_models, tmp_path, monkeypatch, has_record):
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS", raising=False)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    directory = create_archive(tmp_path / "model", load_models / "double")
    if has_record:
        write_independence_record(directory / "1", {"serving_default": TokenLayout()})
    (tmp_path / "config").write_text(f"config: {{\n  base_path: '{directory}'\n}}")
    tfs_utils = SimpleNamespace(tfs_command=lambda *_: "server")
    patch_tfs_command(tfs_utils)
    expected = "env TF_ENABLE_ONEDNN_OPTS=1 server" if has_record else "server"
    assert tfs_utils.tfs_command(1, 2, tmp_path / "config") == expected


def test_only_the_kits_requirements_may_differ_between_archives():
    required = {Requirement(line).name.replace("-", "_") for line in kit.REQUIREMENTS}
    assert required | {kit.NAME} == KIT_PACKAGES
