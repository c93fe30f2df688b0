import io
import json
import os
import tarfile
from functools import cache
from types import SimpleNamespace

import boto3
import pytest
from botocore.loaders import create_loader

from inference_kit.client import runtime
from inference_kit.tools.aws import client
from inference_kit.tools.cli import main
from inference_kit.tools.targets import MANIFEST
from tests.aws_account import create_fake_account, run_moto_server
from tests.tools.aws.calls import check_against_api, is_call_allowed, record_calls

SCRIPT = "def handler(data, context):\n    return data.read(), context.accept_header\n"
_shared_loader = cache(create_loader)


class CachingSession(boto3.Session):
    """Reuses its clients. Creating sessions and clients takes a third of a command's CPU time."""

    def client(self, service, config=None):
        clients = vars(self).setdefault("clients", {})
        key = (service, config and repr((config.retries, config.read_timeout)))
        if key not in clients:
            clients[key] = super().client(service, config=config)
        return clients[key]


@cache
def get_cached_session(environment, **options):
    return CachingSession(**options)


def get_session(**options):
    environment = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
    return get_cached_session(environment, **options)


@pytest.fixture(scope="session")
def moto_url():
    with run_moto_server() as url:
        yield url


@pytest.fixture
def aws(monkeypatch, moto_url):
    monkeypatch.setattr(client, "POLL_SECONDS", 0)
    monkeypatch.setattr(runtime, "RETRY_DELAYS_SECONDS", ())
    # Each new session would parse the service models again.
    monkeypatch.setattr("botocore.session.create_loader", _shared_loader)
    monkeypatch.setattr(client, "boto3", SimpleNamespace(Session=get_session))
    return create_fake_account(monkeypatch, moto_url)


@pytest.fixture
def run_cli(aws, capsys):
    """Run a command, and return its exit code and its output.

    Every call must conform to the service model and be allowed by docs/iam/deployer.json.
    """

    def run_command(*argv):
        capsys.readouterr()
        with record_calls() as calls:
            exit_code = main([str(argument) for argument in argv])
        for call in calls:
            check_against_api(call)
            assert is_call_allowed("deployer", call), f"deployer.json does not allow {call}"
        return exit_code, "".join(capsys.readouterr())

    return run_command


@pytest.fixture
def interrupt(monkeypatch):
    """A function that makes the next `times` polling sleeps raise KeyboardInterrupt."""

    def schedule_interrupts(times=1, before=lambda: None):
        remaining = list(range(times))

        def sleep_intervals(self, interval_count=1):
            if remaining:
                remaining.pop()
                before()
                raise KeyboardInterrupt

        monkeypatch.setattr(client.AwsClient, "sleep_intervals", sleep_intervals)

    return schedule_interrupts


@pytest.fixture
def make_archive(models, tmp_path):
    """A function that builds a small archive, with a manifest if `image` is passed."""

    def build_archive(
        name="model.tar.gz",
        image=None,
        arch="x86",
        script=SCRIPT,
        model_path="1",
        files=None,
        model="tabular",
    ):
        texts = {"code/inference.py": script, **(files or {})}
        if image:
            texts[MANIFEST] = json.dumps({"image": image, "arch": arch})
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        with tarfile.open(path, "w:gz", compresslevel=1) as tar:
            tar.add(models / model / "1", model_path)
            for member, text in texts.items():
                info = tarfile.TarInfo(member)
                info.size = len(text)
                tar.addfile(info, io.BytesIO(text.encode()))
        return path

    return build_archive
