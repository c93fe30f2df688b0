"""Runs the examples of each page that has the line `<!-- tested -->`.

The sh and python blocks of a page run in order in one directory, with moto in place of AWS.
- An sh block that ends in `inference-kit serve` starts a background server. Later steps reach it
  on port 8080 and through the SageMaker runtime API.
- A python block that opens with `# PATH.py` is saved at that path and not run.
- `<!-- skip: WHY -->` before a block skips it.
- `<!-- serve: MODEL FILE -->` before an inference.py serves it with models/MODEL and sends FILE.
- `<!-- output -->` before a block marks it as the exact output of the previous step.
- `<!-- run: COMMAND -->` is an sh step that readers do not see: set-up, or an assertion.
"""

import os
import re
import shlex
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import requests
from PIL import Image

from tests import cli_reference
from tests.aws_account import REGION, create_fake_account, run_moto_server

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "<!-- tested -->" in page.read_text()
]
STEP = re.compile(
    r"^<!-- run: (?P<hidden>.*?) -->$"
    r"|^(?:<!-- (?P<verb>skip|serve|output)(?:: (?P<detail>[^\n]*))? -->\n+)?"
    r"```(?P<language>\w*)\n(?P<code>.*?)^```$",
    re.S | re.M,
)


class PageRunner:
    """Runs the examples of one page."""

    def __init__(self, directory):
        self.directory = directory
        self.server = ExitStack()
        self.port = None
        self.stdout = ""
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self.env = {**os.environ, "PATH": path}

    def run_step(self, step):
        code = step["hidden"] or step["code"]
        saved = re.match(r"# (\S+\.py)\n", code)
        if step["verb"] == "skip":
            return
        if step["verb"] == "output":
            assert self.stdout.strip() == code.strip()
        elif step["hidden"] or step["language"] == "sh":
            self.run_shell(code)
        elif step["language"] == "python" and (saved or step["verb"] == "serve"):
            script = self.directory / (saved[1] if saved else "example/inference.py")
            script.parent.mkdir(parents=True, exist_ok=True)
            script.write_text(code)
            if step["verb"] == "serve":
                model, file = step["detail"].split(maxsplit=1)
                self.start_server(f"inference-kit serve models/{model} --code {script.parent}")
                self.run_shell(f"inference-kit invoke http://127.0.0.1:8080 {file}")
        elif step["language"] == "python":
            self.run_code([sys.executable, "-c"], code)

    def run_shell(self, code):
        lines = code.replace("\\\n", "").strip().splitlines()
        lines = [line for line in lines if not line.startswith("pip install")]
        serves = lines and lines[-1].startswith("inference-kit serve ")
        self.run_code(["bash", "-eo", "pipefail", "-c"], "\n".join(lines[:-1] if serves else lines))
        if serves:
            self.start_server(lines[-1])

    def run_code(self, program, code):
        if ":8080" in code:
            assert self.port, f"Nothing is being served for:\n{code}"
            code = code.replace(":8080", f":{self.port}")
        process = subprocess.run(
            [*program, code], cwd=self.directory, env=self.env, capture_output=True, timeout=600
        )
        output = (process.stdout + process.stderr).decode(errors="replace")[-4000:]
        assert process.returncode == 0, f"{code}\n{output}"
        self.stdout = process.stdout.decode(errors="replace")

    def start_server(self, line):
        self.server.close()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.env["AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME"] = f"http://127.0.0.1:{self.port}"
        argv = [word for word in shlex.split(line, comments=True) if word != "&"]
        log = self.directory / ".serve.log"
        process = subprocess.Popen(
            [*argv, "--port", str(self.port)],
            cwd=self.directory,
            env=self.env,
            stdout=self.server.enter_context(log.open("w")),
            stderr=subprocess.STDOUT,
        )
        self.server.callback(process.wait, 60)
        self.server.callback(process.terminate)
        deadline = time.monotonic() + 300
        while not self.is_healthy():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)

    def is_healthy(self):
        try:
            return requests.get(f"http://127.0.0.1:{self.port}/ping", timeout=60).ok
        except requests.ConnectionError:
            return False


@pytest.fixture
def runner(tmp_path, models, monkeypatch):
    (tmp_path / "models").symlink_to(models)
    Image.radial_gradient("L").convert("RGB").resize((640, 480)).save(tmp_path / "photo.jpg")
    (tmp_path / "labels.txt").write_text("".join(f"class {n}\n" for n in range(1000)))
    rows = np.random.default_rng(0).random((20, 30), np.float32)
    np.save(tmp_path / "rows.npy", rows)
    np.savetxt(tmp_path / "rows.csv", rows, "%.4f", ",")
    with run_moto_server() as url:
        aws = create_fake_account(monkeypatch, url)
        bucket_configuration = {"LocationConstraint": REGION}
        aws.client("s3").create_bucket(
            Bucket="my-bucket", CreateBucketConfiguration=bucket_configuration
        )
        aws.client("s3").upload_file(str(tmp_path / "rows.csv"), "my-bucket", "in/rows.csv")
        aws.client("iam").create_role(RoleName="SageMaker", AssumeRolePolicyDocument="{}")
        runner = PageRunner(tmp_path)
        with runner.server:
            yield runner


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.slow] * (page.parent != ROOT)) for page in PAGES],
    ids=lambda page: page.stem,
)
def test_examples(page, runner):
    steps = list(STEP.finditer(page.read_text()))
    assert steps
    for step in steps:
        runner.run_step(step)


def test_cli_reference_matches_the_parser():
    assert cli_reference.PAGE.read_text() == cli_reference.render_page(), "run ./dev docs"


def test_links_resolve_to_a_file_and_a_heading():
    def list_anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}

    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
