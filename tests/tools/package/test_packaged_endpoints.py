"""From an export, through `package`, to an endpoint's predictions."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

from inference_kit import Client
from inference_kit.tools import targets
from inference_kit.tools.archive.tarball import unpack_archive
from inference_kit.tools.dependencies import uv
from inference_kit.tools.dependencies.kit import PACKAGE_DIRECTORY
from inference_kit.tools.local.endpoint import run_endpoint
from inference_kit.tools.local.hosting import run_host
from inference_kit.tools.local.image_python import resolve_image_python
from inference_kit.tools.local.tfs import run_tfs
from tests.packaging_support import (
    create_files,
    get_exported_models,
    get_package_models,
    load_recorded_arrays,
    read_members,
    run_cli,
)
from tests.serving import invoke_endpoint

MODELS = ("keras", "bert", "tf1")
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {
        "type": "WordLevel",
        "unk_token": "[UNK]",
        "vocab": {"[PAD]": 0, "[UNK]": 1, "good": 2, "film": 3, "here": 4},
    },
}
PEAK_MEMORY_PROGRAM = """
import runpy, sys
runpy.run_path(sys.argv[1])
print(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1])
"""

pytestmark = pytest.mark.skipif(
    (sys.platform, os.uname().machine) != ("linux", "x86_64"), reason="the wheels are for Linux x86"
)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return create_files(
        tmp_path_factory.mktemp("source"), {name: get_exported_models() / name for name in MODELS}
    )


@pytest.fixture(scope="module")
def server(source):
    directories = {name: source / name for name in MODELS}
    with run_tfs(directories | {"model": get_package_models() / "weighted_sum"}) as tfs:
        yield tfs


def package_and_unpack(source, directory, *flags):
    assert run_cli("package", source, "-o", directory / "m.tar.gz", *flags) == 0
    unpack_archive(directory / "m.tar.gz", directory / "model")
    return directory / "model"


def run_on_image_python(root, server, model, **options):
    python = resolve_image_python(targets.read_archive_target(root), print).path
    return run_host(root, [server], model, python=python, strict=True, **options)


@contextmanager
def serve_generated_script(source, server, directory, model, *flags):
    assert run_cli("generate", source, "-o", directory / "code", "--model-name", model, *flags) == 0
    root = package_and_unpack(source, directory, "--code", directory / "code")
    with run_on_image_python(root, server, model, env={"SAGEMAKER_GUNICORN_WORKERS": "2"}) as host:
        yield Client(host.url)


def assert_outputs_close(actual, expected):
    actual = actual if isinstance(actual, dict) else dict.fromkeys(expected, actual)
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-4)


def save_input_image(directory):
    pixels = (load_recorded_arrays("keras")[0]["image"][0] * 255).round().astype("uint8")
    Image.fromarray(pixels).save(directory / "photo.png")
    return directory / "photo.png"


def run_uv(*arguments):
    process = uv.run_command(arguments)
    assert process.returncode == 0, process.stderr


@pytest.mark.slow
def test_predictions_on_the_current_python_equal_tensorflows(source, tmp_path):
    with run_endpoint(package_and_unpack(source, tmp_path), strict=True) as endpoint:
        for name in MODELS:
            inputs, expected = load_recorded_arrays(name)
            assert_outputs_close(Client(endpoint.url, model=name).predict(inputs), expected)


def test_the_header_of_a_sample_matches_requests_by_name(server, tmp_path):
    sample = create_files(tmp_path, {"rows.csv": "a,b\n1,2\n"}) / "rows.csv"
    root = package_and_unpack(get_package_models() / "weighted_sum", tmp_path, "--sample", sample)
    with run_on_image_python(root, server, "model") as host:
        for body in ("b,a\n2,1\n", "a,b\n1,2\n", "1,2\n"):
            assert invoke_endpoint(host.url, body, Content_Type="text/csv").json() == {
                "predictions": [201]
            }
        assert invoke_endpoint(host.url, "a,c\n1,2\n", Content_Type="text/csv").status_code == 400


def test_the_image_classifier_template(source, server, tmp_path):
    labels = ["cat", "tree frog", "café", "dog"]
    create_files(tmp_path, {"names.txt": "\ufeff" + "\r\n".join(labels) + "\r\n\r\n"})
    flags = ["--labels", tmp_path / "names.txt", "--top-k", 4, "--pixels", "0-1"]
    with serve_generated_script(source, server, tmp_path, "keras", *flags) as client:
        actual = client.predict(save_input_image(tmp_path))
    scores = load_recorded_arrays("keras")[1]["output_0"][0]
    assert actual["labels"].tolist() == [[labels[index] for index in np.argsort(-scores)]]
    np.testing.assert_allclose(actual["scores"][0], np.sort(scores)[::-1], rtol=1e-4)


def test_the_text_template(source, server, tmp_path):
    create_files(tmp_path, {"tokenizer.json": json.dumps(TOKENIZER)})
    root = package_and_unpack(source, tmp_path, "--model-name", "bert", "--tokenizer", tmp_path)
    with run_on_image_python(root, server, "bert") as host:
        actual = Client(host.url).predict({"text": ["good film here", "film"]})
    assert_outputs_close(actual, load_recorded_arrays("bert")[1])
    packages = {path.name for path in (root / "code/lib").iterdir()}
    assert "tokenizers" in packages
    assert packages.isdisjoint({*targets.get_target().modules, "huggingface_hub"})


def test_the_custom_template(source, server, tmp_path):
    inputs, expected = load_recorded_arrays("tf1")
    with serve_generated_script(source, server, tmp_path, "tf1", "--template", "custom") as client:
        assert_outputs_close(client.predict(inputs), expected)


@pytest.mark.parametrize("image", ["2.21", pytest.param("2.19", marks=pytest.mark.slow)])
def test_with_only_the_images_packages(source, server, tmp_path, image):
    target = targets.get_target(image)
    python = resolve_image_python(target, print)
    if (python.version, python.has_image_packages) != (target.python, True):
        pytest.skip(python.differences[-1])
    root = package_and_unpack(source, tmp_path, "--image", image, "--pixels", "0-1")
    with run_on_image_python(root, server, "tf1") as host:
        assert not any("replace" in line for line in host.description_lines)
        for name in MODELS:
            inputs, expected = load_recorded_arrays(name)
            assert_outputs_close(Client(host.url, model=name).predict(inputs), expected)
        scores = Client(host.url, model="keras").predict(save_input_image(tmp_path))
        assert_outputs_close(scores, {"output_0": load_recorded_arrays("keras")[1]["output_0"][:1]})
        response = invoke_endpoint(
            host.url, {"instances": inputs["x"].tolist()}, "tfs-model-name=tf1"
        )
        assert_outputs_close(response.json()["predictions"], expected)
    peak_kibibytes = subprocess.check_output(
        [python.path, "-c", PEAK_MEMORY_PROGRAM, root / "code/inference.py"],
        env={"PYTHONPATH": str(root / "code/lib"), "OMP_NUM_THREADS": "1"},
        cwd=tmp_path,
    )
    assert int(peak_kibibytes) <= 80 << 10


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_kit_packages_and_serves_an_image_request(source, tmp_path, origin):
    directories = {name: PACKAGE_DIRECTORY.parent / name for name in ("inference_kit", "templates")}
    checkout = create_files(tmp_path / "checkout", directories)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(PACKAGE_DIRECTORY.parent / name, checkout)
    if origin == "wheel":
        run_uv("build", "--wheel", "--python", sys.executable, checkout)
        url = next(checkout.glob("dist/*.whl")).as_uri()
    else:
        git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy", "--no-gpg-sign"]):
            subprocess.run([*git, *arguments], check=True)
        url = f"git+{checkout.as_uri()}"
    run_uv("venv", "--python", sys.executable, tmp_path / "venv")
    run_uv("pip", "install", "--python", tmp_path / "venv", f"inference-kit[local] @ {url}")
    shutil.rmtree(checkout)
    command, model = tmp_path / "venv/bin/inference-kit", source / "keras"
    flags = ["--top-k", "2", "--pixels", "0-1"]
    for arguments in (["inspect"], ["generate", *flags], ["package", "--code", "code"]):
        subprocess.run([command, *arguments, model], cwd=tmp_path, check=True)
    serve_command = [command, "serve", "model.tar.gz", "--port", "0"]
    with subprocess.Popen(
        serve_command, cwd=tmp_path, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            actual = Client(process.stdout.readline().split()[-1]).predict(
                save_input_image(tmp_path)
            )
        finally:
            process.terminate()
    expected = np.sort(load_recorded_arrays("keras")[1]["output_0"][0])[:-3:-1]
    np.testing.assert_allclose(actual["scores"][0], expected, rtol=1e-4)
    assert run_cli("check", tmp_path / "model.tar.gz") == 0
    assert run_cli("package", model, *flags, "-o", tmp_path / "local.tar.gz") == 0
    installed, local = (read_members(tmp_path / name) for name in ("model.tar.gz", "local.tar.gz"))
    assert installed["code/inference.py"] == local["code/inference.py"]
    assert installed.keys() == local.keys()
