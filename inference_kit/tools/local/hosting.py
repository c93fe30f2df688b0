"""Runs host/ under gunicorn, in front of running TF Serving processes."""

import json
import os
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from packaging.version import Version

from inference_kit.errors import UsageError
from inference_kit.tools import targets
from inference_kit.tools.local import settings
from inference_kit.tools.local.packages import resolve_library_paths
from inference_kit.tools.local.processes import (
    LOOPBACK,
    Service,
    create_temporary_directory,
    is_http_ready,
)
from inference_kit.tools.local.tfs import Tfs, require_modules

SERVER_MODULES = ("falcon", "gevent", "gunicorn", "requests")


class Host(Service):
    port: int  # 0 on a unix socket
    url: str
    description_lines: list[str]


def open_tcp_listener(port: int, address: str = LOOPBACK) -> socket.socket:
    try:
        listener = socket.create_server((address, port), backlog=2048)
    except (OSError, OverflowError) as error:
        raise UsageError(f"Cannot listen on port {port}: {error}. Choose another --port.") from None
    listener.setblocking(False)  # otherwise dup() resets a running worker's socket to blocking
    return listener


@contextmanager
def run_host(
    root: Path,
    servers: Sequence[Tfs],
    default_model: str,
    bind: int | Path | socket.socket = 0,
    env: Mapping[str, str] | None = None,
    *,
    python: str = sys.executable,
    strict: bool = False,
    read_only: bool = False,
    import_after_fork: bool = False,
    stream_logs: bool = False,
    manager: tuple[str, Path] | None = None,
) -> Iterator[Host]:
    """Serve root/code on `bind`: a port, the path of a unix socket, or a listening socket.

    With `strict`, the script can import only the image's and the archive's packages; otherwise
    every local package except TensorFlow. `read_only` makes the script's writes under `root` fail,
    at a small cost per call. `manager` is the URL and directory of a ModelManager.
    """
    if python == sys.executable:
        require_modules(*SERVER_MODULES)
    env, code = settings.merge_environment(env), root.absolute() / "code"
    target = targets.read_archive_target(root) or targets.get_target()
    libraries, notes = resolve_library_paths(code, python)
    env |= {
        "PYTHONPATH": os.pathsep.join([str(code), *libraries]),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONUNBUFFERED": "1",
        "TFS_GRPC_PORTS": ",".join(str(server.grpc_port) for server in servers),
        "TFS_REST_PORTS": ",".join(str(server.rest_port) for server in servers),
        "TFS_DEFAULT_MODEL_NAME": default_model,
        "SAGEMAKER_MULTI_MODEL": str(manager is not None),
        "SAGEMAKER_TFS_INSTANCE_COUNT": env.get("SAGEMAKER_TFS_INSTANCE_COUNT", "1"),
        "SAGEMAKER_GUNICORN_WORKERS": env.get("SAGEMAKER_GUNICORN_WORKERS", "1"),
        "no_proxy": f"localhost,{LOOPBACK},{env.get('no_proxy', env.get('NO_PROXY', ''))}",
    }
    env.pop("PYTHONSAFEPATH", None)  # main.py finds its directory on sys.path
    settings.parse_integer(env, "SAGEMAKER_TFS_WAIT_TIME_SECONDS", 60)
    timeout = settings.parse_integer(env, "SAGEMAKER_GUNICORN_TIMEOUT_SECONDS", 30)
    with (
        create_temporary_directory() as temporary_directory,
        _open_listener(bind) as listener,
        _open_listener(
            temporary_directory / "ping"
        ) as probe,  # reaches this host where another shares `bind`
    ):
        descriptors = [listener.fileno(), probe.fileno()]
        gunicorn = {
            "bind": [f"fd://{descriptor}" for descriptor in descriptors],
            "worker_class": env.get("SAGEMAKER_GUNICORN_WORKER_CLASS", "gevent"),
            "workers": settings.parse_integer(env, "SAGEMAKER_GUNICORN_WORKERS", 1, minimum=1),
            "threads": settings.parse_integer(env, "SAGEMAKER_GUNICORN_THREADS", 1, minimum=1),
            "loglevel": env.get("SAGEMAKER_GUNICORN_LOGLEVEL", "warning"),
            "timeout": timeout,
            "keepalive": 3,  # nginx's
            "control_socket_disable": True,
        }
        options = {
            "gunicorn": gunicorn,
            "code": str(code),
            "is_before_2_20": Version(target.version) < Version("2.20"),
            "image_modules": sorted({module.partition(".")[0] for module in target.modules}),
            "strict": strict,
            "read_only": read_only and str(code.parent),
            "import_after_fork": import_after_fork,
            "manager": manager and manager[0],
            "models": manager and str(manager[1]),
        }
        host = Host(
            "The script's server",
            [python, str(Path(__file__).with_name("host") / "main.py"), json.dumps(options)],
            env,
            lambda: is_http_ready(str(temporary_directory / "ping"), "/ping"),
            None if stream_logs else temporary_directory / "log",
            startup_timeout_seconds=timeout,
            pass_fds=descriptors,
            cwd=temporary_directory,
        )
        host.port = 0 if isinstance(bind, Path) else listener.getsockname()[1]
        host.url = f"http://{LOOPBACK}:{host.port}"
        workers = f"{gunicorn['workers']} {gunicorn['worker_class']} worker(s)"
        host.description_lines = [
            f"gunicorn: {workers}, emulating the {target.version} image",
            *notes,
        ]
        with closing(host):
            host.restart()
            yield host


def _open_listener(bind: int | Path | socket.socket) -> socket.socket:
    if isinstance(bind, Path):
        return socket.create_server(str(bind), family=socket.AF_UNIX)
    return open_tcp_listener(bind) if isinstance(bind, int) else bind.dup()
