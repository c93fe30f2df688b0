"""Helpers for tests that call a running endpoint."""

import subprocess
import sys
import time
from contextlib import contextmanager

import requests

KIT_SCRIPT = "from inference_kit import handler\n"


def create_model_directory(root, models=(), script=None):
    """Create an unpacked archive at `root` from the directories `models` and the text `script`."""
    root.mkdir(parents=True, exist_ok=True)
    for model in models:
        if not (root / model.name).exists():
            (root / model.name).symlink_to(model)
    if script is not None:
        (root / "code").mkdir(exist_ok=True)
        (root / "code/inference.py").write_text(script)
    return root


def invoke_endpoint(url, body, attributes=None, path="/invocations", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    if attributes:
        headers["X-Amzn-SageMaker-Custom-Attributes"] = attributes
    payload = {"data" if isinstance(body, str | bytes) else "json": body}
    return requests.post(url + path, headers=headers, timeout=120, **payload)


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.05)
    return result


def build_kit_command(*arguments):
    return [sys.executable, "-m", "inference_kit.tools", *map(str, arguments)]


@contextmanager
def run_serve_command(*arguments, log):
    """Run `inference-kit serve`, and yield the process with a `url`. It writes to `log`."""
    with (
        log.open("w") as file,
        subprocess.Popen(
            build_kit_command("serve", *arguments, "--port", 0),
            stdout=subprocess.PIPE,
            stderr=file,
            text=True,
        ) as process,
    ):
        try:
            line = process.stdout.readline()
            assert line.startswith("Serving on "), log.read_text()
            process.url = line.split()[-1]
            yield process
        finally:
            process.terminate()


def list_children(pid):
    listing = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid="], text=True)
    pairs = [tuple(map(int, line.split())) for line in listing.splitlines()]
    return [child for child, parent in pairs if parent == pid]


def list_descendants(pid):
    return [
        process_id
        for child in list_children(pid)
        for process_id in (child, *list_descendants(child))
    ]


def get_process_field(pid, field):
    command = ["ps", "-o", f"{field}=", "-p", str(pid)]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def is_running(pid):
    return get_process_field(pid, "stat")[:1] not in ("", "Z")
