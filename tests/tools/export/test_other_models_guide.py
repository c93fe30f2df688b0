"""Runs docs/other-models.md. It downloads a model from huggingface.co."""

import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from inference_kit.tools.export import environments
from inference_kit.tools.export.transformers_export import ENCODER_REQUIREMENTS
from tests.packaging_support import create_files, run_cli

PAGE = Path(__file__).parents[3] / "docs/other-models.md"
# KerasHub 0.32 fails to import with Keras 3.16.
KERAS_HUB = (*ENCODER_REQUIREMENTS, "keras-hub", "keras<3.16")


@pytest.mark.slow
def test_timm_model_matches_its_original(tmp_path, monkeypatch, capsys):
    page = PAGE.read_text()
    create_files(tmp_path, dict(re.findall(r"```python\n# (\S+)\n(.*?)```", page, re.S)))
    blocks = np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)
    Image.fromarray(blocks).resize((640, 480)).save(tmp_path / "photo.png")
    monkeypatch.chdir(tmp_path)
    interpreters = {
        "convert.py": environments.ensure_environment(KERAS_HUB, print),
        "record.py": environments.ensure_environment(("timm",), print),
    }
    for line in re.search(r"```sh\n(.*?)```", page, re.S)[1].splitlines():
        program, *argv = shlex.split(line)
        if program == "inference-kit":
            assert run_cli(*argv) == 0
        elif program == "python":
            subprocess.run([interpreters[argv[0]], *argv], check=True)
        else:
            subprocess.run([interpreters["record.py"].with_name(program), *argv], check=True)
    assert "expected.npy" in capsys.readouterr().out

    script = tmp_path / "code/inference.py"
    script.write_text(script.read_text().replace('resize="crop-torchvision",', ""))
    assert run_cli("package", "export", "--code", "code", "--skip-check", "-o", "other.tar.gz") == 0
    assert (
        run_cli("check", "other.tar.gz", "--sample", "photo.png", "--expect", "expected.npy") == 1
    )
    assert "wrong-answer" in capsys.readouterr().out
