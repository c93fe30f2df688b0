import ast
import hashlib
import json
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from inference_kit.tools.cli import main
from inference_kit.tools.dependencies.kit import PACKAGE_DIRECTORY, REQUIREMENTS
from tests.tools.codegen.generation import (
    create_endpoint,
    get_graph_directory,
    run_generate,
    write_files,
)


def test_generated_directory_is_a_standalone_source_dir(tmp_path, capsys):
    assert run_generate(tmp_path, "image_encoder") == 0
    code = tmp_path / "code"
    assert not (code / "lib").exists()
    assert set(REQUIREMENTS) < set((code / "requirements.txt").read_text().splitlines())
    program = "import inference; print(inference.__doc__, inference.ik.__file__)"
    output = subprocess.check_output([sys.executable, "-c", program], cwd=code, text=True)
    assert "[-1, 8, 8, 3]" in output
    assert str(code / "inference_kit") in output
    assert "container_definition" in capsys.readouterr().err


def test_container_requirements_are_declared_by_the_project():
    project = tomllib.loads((PACKAGE_DIRECTORY.parent / "pyproject.toml").read_text())["project"]
    declared = project["dependencies"] + project["optional-dependencies"]["package"]
    assert {Requirement(line).name for line in REQUIREMENTS} <= {
        Requirement(line).name for line in declared
    }


@pytest.mark.parametrize("template", ["tensors", "custom"])
def test_generic_templates_return_the_model_outputs(tmp_path, template):
    endpoint = create_endpoint(tmp_path, "two_classes", lambda x: {"y": x}, "--template", template)
    assert endpoint.invoke({"instances": [[1, 2]]}).json == {"predictions": [[1, 2]]}


def test_edited_script_is_replaced_only_with_force(tmp_path, capsys):
    script = tmp_path / "code/inference.py"
    assert run_generate(tmp_path, "image_encoder") == 0
    assert run_generate(tmp_path, "image_encoder", "--pixels", "0-1") == 0
    edited = script.read_text() + "# edited\n"
    assert "0-1" in edited
    script.write_text(edited)
    assert run_generate(tmp_path, "image_encoder") == 1
    assert "--force" in capsys.readouterr().err
    assert script.read_text() == edited
    assert run_generate(tmp_path, "image_encoder", "--force") == 0
    assert "# edited" not in script.read_text()


def test_user_files_are_preserved(tmp_path):
    user_requirements = "scipy\r\nNumPy==1.26.4"
    code = write_files(
        tmp_path / "code", {"requirements.txt": user_requirements, "labels.txt": "x"}
    )
    assert run_generate(tmp_path, "two_classes", labels="a\nb") == 1
    assert not (code / "inference.py").exists()
    assert run_generate(tmp_path, "two_classes", "--force") == 0
    requirements = (code / "requirements.txt").read_bytes().decode()
    assert requirements.startswith(user_requirements + "\r\n")
    assert "orjson" in requirements and "numpy" not in requirements
    assert (code / "labels.txt").read_text() == "x"


def test_regeneration_removes_stale_modules_and_replaces_the_tokenizers_pin(tmp_path):
    old_files = {"inference.py": "old", "inference_kit/formats/raw.py": "old", "labels.txt": "old"}
    manifest = dict.fromkeys(old_files, hashlib.sha256(b"old").hexdigest())
    old_files |= {".inference-kit.json": manifest, "requirements.txt": "tokenizers>=0.20,<1\n"}
    code = write_files(tmp_path / "code", old_files)
    write_files(tmp_path, {"tokenizer.json": {"model": {"vocab": {}}}})
    assert run_generate(tmp_path, "encoder", "--tokenizer", tmp_path) == 0
    assert not (code / "inference_kit/formats").exists() and not (code / "labels.txt").exists()
    lines = (code / "requirements.txt").read_text().splitlines()
    assert [line for line in lines if "tokenizers" in line] == ["tokenizers>=1.0.1,<2"]
    for name, digest in json.loads((code / ".inference-kit.json").read_text()).items():
        assert hashlib.sha256((code / name).read_bytes()).hexdigest() == digest


@pytest.mark.parametrize("flag", ["--signature", "--model-name", "--outputs"])
def test_unknown_name_is_rejected(tmp_path, capsys, flag):
    assert run_generate(tmp_path, "linear", flag, "unknown") == 1
    assert "Choose from" in capsys.readouterr().err


def test_flag_of_another_template_is_rejected(tmp_path, capsys):
    assert run_generate(tmp_path, "linear", "--max-length", 5) == 1
    assert "--max-length has no effect on the template tensors" in capsys.readouterr().err


def test_model_name_cannot_inject_code(tmp_path):
    name = 'a""" $x; b = """'
    shutil.copytree(get_graph_directory() / "tf1", tmp_path / "models" / name)
    argv = ["generate", f"{tmp_path}/models", "-o", f"{tmp_path}/code", "--model-name", name]
    assert main(argv) == 0
    module = ast.parse((tmp_path / "code/inference.py").read_text())
    assert name in ast.get_docstring(module)
    assert len(module.body) == 3
