"""Loads and unloads the models of a multi-model endpoint, one TF Serving process each."""

import json
import shutil
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

from inference_kit.errors import KitError, format_value
from inference_kit.tools.archive import tarball
from inference_kit.tools.local.packages import resolve_library_paths
from inference_kit.tools.local.processes import (
    LOOPBACK,
    create_temporary_directory,
    run_periodically,
)
from inference_kit.tools.local.tfs import Tfs

StartTfs = Callable[[dict[str, Path], int | None], AbstractContextManager[Tfs]]
ManagerResponse = tuple[int, dict[str, str]]


class ModelManager:
    """Stores each model as DIRECTORY/NAME/model, beside a loaded.json that the workers read."""

    url: str

    def __init__(
        self, store: Path, directory: Path, start: StartTfs, count: int, python: str
    ) -> None:
        self.directory = directory
        self.servers: dict[str, list[Tfs]] = {}
        self._store, self._start, self._count, self._python = store, start, count, python
        self._stacks: dict[str, ExitStack] = {}
        self._freed_ports: list[int] = []  # the container reuses them immediately
        self._lock = threading.RLock()

    def load_model(self, name: str, url: str) -> ManagerResponse:
        if not Path(url).is_dir():
            return 404, {"error": f"Could not find valid base path {url} for servable {name}"}
        return self._start_model(name, lambda root: root.symlink_to(Path(url).absolute()))

    def fetch_model(self, name: str, target: str) -> ManagerResponse:
        """Load an archive from the store, as SageMaker does from its S3 prefix."""
        relative = Path(target.lstrip("/"))
        if ".." in relative.parts or not (self._store / relative).is_file():
            return 404, {
                "error": f"TargetModel {format_value(target)} is not in the served directory."
            }
        return self._start_model(
            name, lambda root: tarball.unpack_archive(self._store / relative, root)
        )

    def unload_model(self, name: str) -> ManagerResponse:
        with self._lock:
            if name not in self._stacks:
                return 404, {"error": f"Model {name} is not loaded yet"}
            self._freed_ports += [server.grpc_port for server in self.servers.pop(name)]
            self._stacks.pop(name).close()
        return 200, {"success": f"Successfully unloaded model {name}."}

    def evict_models(self, include_running: bool = False) -> None:
        """Unload each model whose server has exited, so that the next request reloads it."""
        with self._lock:
            for name, servers in list(self.servers.items()):
                if include_running or not all(server.is_alive for server in servers):
                    self.unload_model(name)

    def _start_model(self, name: str, create_root: Callable[[Path], None]) -> ManagerResponse:
        with self._lock, ExitStack() as stack:
            if name in self._stacks:
                return 409, {"error": f"Model {name} is already loaded."}
            model_directory = self.directory / name
            model_directory.mkdir()
            stack.callback(shutil.rmtree, model_directory)
            create_root(model_directory / "model")
            path, _ = resolve_library_paths(
                model_directory / "model/code", self._python, use_requirements=False
            )
            servers = []
            for _instance in range(self._count):
                port = self._freed_ports.pop() if self._freed_ports else None
                servers.append(
                    stack.enter_context(self._start({name: model_directory / "model"}, port))
                )
            ports = [(server.rest_port, server.grpc_port) for server in servers]
            record = {"load": uuid.uuid4().hex, "ports": ports, "path": path}
            (model_directory / "loading.json").write_text(json.dumps(record))
            stack.callback(
                (model_directory / "loading.json").rename(model_directory / "loaded.json").unlink
            )
            self.servers[name], self._stacks[name] = servers, stack.pop_all()
        return 200, {"success": f"Successfully loaded model {name}."}


@contextmanager
def run_manager(store: Path, start: StartTfs, count: int, python: str) -> Iterator[ModelManager]:
    secret = uuid.uuid4().hex  # restricts calls to the workers, which validate model names

    class RequestHandler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            if self.path not in actions:
                return self.send_error(404)
            arguments = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            try:
                status, result = actions[self.path](**arguments)
            except (KitError, OSError) as error:
                status, result = 500, {"error": str(error)}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(result).encode())
            return None

        def log_message(self, format: str, *args: Any) -> None:
            """Disable the access log: the workers log errors."""

    with (
        create_temporary_directory() as directory,
        HTTPServer((LOOPBACK, 0), RequestHandler, False) as server,
    ):
        manager = ModelManager(store, directory, start, count, python)
        actions: dict[str, Callable[..., ManagerResponse]] = {
            f"/{secret}/load": manager.load_model,
            f"/{secret}/fetch": manager.fetch_model,
            f"/{secret}/unload": manager.unload_model,
        }
        server.request_queue_size = 1024
        server.server_bind()
        server.server_activate()
        manager.url = f"http://{LOOPBACK}:{server.server_port}/{secret}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            with run_periodically(manager.evict_models, 0.1):
                yield manager
        finally:
            server.shutdown()
            manager.evict_models(include_running=True)
