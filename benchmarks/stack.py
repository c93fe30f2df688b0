"""Serves one arm: in AWS's own container code where a launcher is given, else as `serve` does."""

import os
import shlex
import shutil
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from inference_kit.tfs.saved_model.layout import find_models
from inference_kit.tools.bench.timing import RawRequest
from inference_kit.tools.dependencies import uv
from inference_kit.tools.files import list_files, stage_files
from inference_kit.tools.local.hosting import run_host
from inference_kit.tools.local.processes import (
    Service,
    create_temporary_directory,
    find_free_port,
    is_http_ready,
)
from inference_kit.tools.local.tfs import BINARY, serve_models

ARMS = Path(__file__).with_name("arms")
NGINX = shutil.which("nginx")
# What the other scripts import beyond the 2.21 image's own packages.
PEER_PACKAGES = ["tensorflow-cpu==2.21.0", "numpy==1.26.4", "pillow", "google-crc32c"]


@dataclass
class Server:
    port: int
    services: list[Service]  # the last one writes the script's log
    is_rest: bool = False  # TF Serving's REST API, with nothing in front that converts

    def build_request(
        self, model: str, body: bytes, content_type: str, accept: str, named: bool
    ) -> RawRequest:
        path = f"/v1/models/{model}:predict" if self.is_rest else "/invocations"
        return RawRequest(
            self.port, body, content_type, accept, f"tfs-model-name={model}" * named, path
        )

    def list_workers(self) -> list[int]:
        """gunicorn's workers: the forks of a Python process."""
        return [
            child
            for pid in self._list_processes()
            for child in _list_children(pid)
            if _read_command_line(child) == _read_command_line(pid)
            and "python" in _read_command_line(pid).split("\0")[0]
        ]

    def restart_worker(self) -> None:
        """Replace the worker, so that its peak memory excludes earlier workloads."""
        (old,) = self.list_workers()
        os.kill(old, signal.SIGKILL)
        while self.list_workers() in ([old], []):
            time.sleep(0.01)

    def read_memory_mib(self, field: str) -> float:
        """VmRSS or VmHWM of the worker, in MiB."""
        status = Path(f"/proc/{self.list_workers()[0]}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) / 1024

    def reset_peak_memory(self) -> None:
        Path(f"/proc/{self.list_workers()[0]}/clear_refs").write_text("5")

    def read_cpu_ms(self) -> tuple[float, float]:
        """Return the CPU time of the workers, and of all processes."""
        return _sum_cpu_ms(self.list_workers()), _sum_cpu_ms(self._list_processes())

    def _list_processes(self) -> list[int]:
        pids = [service.pid for service in self.services]
        for pid in pids:
            pids += _list_children(pid)
        return pids


@dataclass(frozen=True)
class Stack:
    cache: Path
    launcher: str | None  # LAUNCHER DIRECTORY PORT [NAME=VALUE ...] runs AWS's code
    env: Mapping[str, str]  # for every arm

    @property
    def description(self) -> str:
        if self.launcher:
            return "AWS's container code"
        server = BINARY if shutil.which(BINARY) else "the embedded server"
        return f"The container emulator and {server}, {'behind' if NGINX else 'without'} nginx"

    @contextmanager
    def serve_peer(
        self, models: Mapping[str, Path], script: str | None, env: Mapping[str, str]
    ) -> Iterator[Server]:
        """Serve `script` from arms/ without the kit. If it is None, serve without a script."""
        with create_temporary_directory() as temporary_directory:
            for name, directory in models.items():
                stage_files(list_files(directory), temporary_directory / "model" / name)
            if script:
                files = {"inference.py": ARMS / script, "usual.py": ARMS / "usual.py"}
                stage_files(files, temporary_directory / "model/code")
            if script and self.launcher:
                env = {
                    **env,
                    "PEER_PACKAGES": self._install_peer_packages(),
                    "PYTHONDONTWRITEBYTECODE": "",
                }
            with self.serve_directory(temporary_directory / "model", env) as server:
                yield server

    @contextmanager
    def serve_directory(self, root: Path, env: Mapping[str, str]) -> Iterator[Server]:
        env = {"SAGEMAKER_GUNICORN_TIMEOUT_SECONDS": "600", **env, **self.env}
        env.setdefault("SAGEMAKER_TFS_WAIT_TIME_SECONDS", "600")
        with ExitStack() as stack:
            temporary_directory = stack.enter_context(create_temporary_directory())
            if self.launcher:
                port, pairs = find_free_port(), [f"{name}={value}" for name, value in env.items()]
                command = [*shlex.split(self.launcher), str(root), str(port), *pairs]
                yield Server(
                    port,
                    [_start_service(stack, command, port, "/ping", temporary_directory / "log")],
                )
                return
            tfs, model = stack.enter_context(serve_models(root, env)), min(find_models(root))
            server, upstream = Server(tfs.rest_port, [tfs], True), f"127.0.0.1:{tfs.rest_port}"
            if (root / "code").is_dir():
                bind = temporary_directory / "socket" if NGINX else 0
                host = stack.enter_context(run_host(root, [tfs], model, bind, env))
                server, upstream = Server(host.port, [tfs, host]), f"unix:{bind}"
            if NGINX:
                server.port, ping = (
                    find_free_port(),
                    f"/v1/models/{model}" if server.is_rest else "/ping",
                )
                command = [
                    NGINX,
                    "-c",
                    str(_write_nginx_config(server.port, upstream, temporary_directory)),
                ]
                nginx = _start_service(
                    stack, command, server.port, ping, temporary_directory / "log"
                )
                server.services.insert(0, nginx)
            yield server

    def _install_peer_packages(self) -> str:
        directory = self.cache.resolve() / "peer-packages"
        if not (directory / "tensorflow").is_dir():
            install = ["pip", "install", "--python-version", "3.12", "--target", directory]
            process = uv.run_command([*install, *PEER_PACKAGES])
            assert not process.returncode, process.stderr
        return str(directory)


def _start_service(
    stack: ExitStack, command: list[str], port: int, ping: str, log: Path
) -> Service:
    def is_ready() -> bool:
        return is_http_ready(("127.0.0.1", port), ping)

    service = stack.enter_context(closing(Service(command[0], command, os.environ, is_ready, log)))
    service.restart()
    return service


def _write_nginx_config(port: int, upstream: str, temporary_directory: Path) -> Path:
    """With the container's buffer size, and a new connection upstream for each request."""
    temp_paths = "".join(
        f"{purpose}_temp_path {temporary_directory / purpose};"
        for purpose in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (path := temporary_directory / "nginx.conf").write_text(
        f"{'user root;' * (os.geteuid() == 0)} worker_processes auto; daemon off; "
        f"pid {temporary_directory / 'pid'}; error_log stderr; "
        f"events {{ worker_connections 2048; }}\n"
        f"http {{ access_log off; client_max_body_size 0; client_body_buffer_size 100m; "
        f"proxy_read_timeout 600; {temp_paths}\nserver {{ listen 127.0.0.1:{port} deferred; "
        f"location / {{ proxy_pass http://{upstream}; }} }} }}"
    )
    return path


def _list_children(pid: int) -> list[int]:
    return [int(child) for child in _read_proc_file(f"{pid}/task/{pid}/children").split()]


def _read_command_line(pid: int) -> str:
    return _read_proc_file(f"{pid}/cmdline")


def _sum_cpu_ms(pids: list[int]) -> float:
    ticks = (_read_proc_file(f"{pid}/stat").rpartition(")")[2].split()[11:13] for pid in pids)
    return (
        sum(int(tick_count) for pair in ticks for tick_count in pair)
        * 1000
        / os.sysconf("SC_CLK_TCK")
    )


def _read_proc_file(name: str) -> str:
    with suppress(OSError):  # the process has ended
        return Path("/proc", name).read_text()
    return ""
