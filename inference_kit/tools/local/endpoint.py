"""The local endpoint: starts TF Serving and gunicorn, and restarts either when it exits."""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path

from inference_kit.errors import UsageError, format_names, format_value
from inference_kit.tfs.saved_model.layout import find_models
from inference_kit.tools.local import settings
from inference_kit.tools.local.hosting import Host, open_tcp_listener, run_host
from inference_kit.tools.local.multi_model import run_manager
from inference_kit.tools.local.processes import LOOPBACK, run_periodically
from inference_kit.tools.local.relocation import relocate_model_paths
from inference_kit.tools.local.tfs import Tfs, run_tfs, select_server_command


class Endpoint:
    def __init__(
        self, start_host: Callable[[Path], AbstractContextManager[Host]], servers: list[Tfs]
    ) -> None:
        self.servers = servers
        self.description = ""
        self._start_host, self._stack = start_host, ExitStack()

    def load_script(self, root: Path) -> None:
        """Serve root/code. If its import fails, raise and keep serving the previous script."""
        with ExitStack() as stack:
            self.host = stack.enter_context(
                self._start_host(stack.enter_context(relocate_model_paths(root)))
            )
            self.port, self.url = self.host.port, self.host.url
            previous, self._stack = self._stack, stack.pop_all()
        previous.close()

    def read_logs(self) -> str:
        """Return the output of gunicorn and the script. It is empty with `stream_logs`."""
        return self.host.read_logs()

    def close(self) -> None:
        self._stack.close()

    def restart_exited_services(self) -> None:
        for service in (*self.servers, self.host):
            if not service.is_alive:
                try:
                    service.restart()
                except UsageError as error:
                    if not service.closed:
                        logging.getLogger(__name__).error("%s", error)


@contextmanager
def run_endpoint(
    root: Path,
    port: int = 0,
    env: Mapping[str, str] | None = None,
    *,
    python: str = sys.executable,
    strict: bool = False,
    read_only: bool = False,
    import_after_fork: bool = False,
    embedded: bool = False,
    stream_logs: bool = False,
    address: str = LOOPBACK,
) -> Iterator[Endpoint]:
    """Serve `root`, which has the layout of /opt/ml/model, until the context exits.

    With SAGEMAKER_MULTI_MODEL=true, `root` holds the archives that TargetModel names, and
    root/code the universal script. See `run_host` for the other options.
    """
    env = settings.merge_environment(env)
    count = settings.get_tfs_instance_count(env)
    settings.get_batching_parameters(env)
    implementation, program = select_server_command(env, embedded)

    def start_tfs(models: dict[str, Path], port: int | None) -> AbstractContextManager[Tfs]:
        return run_tfs(models, env, port, embedded=embedded, stream_logs=stream_logs)

    with ExitStack() as stack:
        listener = stack.enter_context(open_tcp_listener(port, address))
        servers, manager, default = [], None, "None"
        if settings.parse_boolean(env, "SAGEMAKER_MULTI_MODEL"):
            started = stack.enter_context(run_manager(root, start_tfs, count, python))
            manager, served = (started.url, started.directory), "loaded on demand"
        else:
            models = {
                name: versions[max(versions)].parent for name, versions in find_models(root).items()
            }
            default, served = _select_default_model(models, env), format_names(models, max_count=8)
            servers = [stack.enter_context(start_tfs(models, None)) for _ in range(count)]
        start_host = partial(
            run_host,
            servers=servers,
            default_model=default,
            bind=listener,
            env=env,
            python=python,
            strict=strict,
            read_only=read_only,
            import_after_fork=import_after_fork,
            stream_logs=stream_logs,
            manager=manager,
        )
        endpoint = Endpoint(start_host, servers)
        stack.callback(endpoint.close)
        endpoint.load_script(root)
        server = (
            "the embedded server (tensorflow_model_server is faster, and used when on PATH)"
            if implementation == "embedded"
            else f"{program[0]} (official builds listen on all interfaces; --embedded does not)"
        )
        lines = [f"models: {served}", f"TF Serving: {server}", *endpoint.host.description_lines]
        endpoint.description = "\n".join(lines)
        stack.enter_context(run_periodically(endpoint.restart_exited_services, 0.1))
        yield endpoint


def _select_default_model(models: Mapping[str, Path], env: Mapping[str, str]) -> str:
    if not models:
        raise UsageError(
            "The container would find no model: it looks for a version directory, as in "
            "1/saved_model.pb. `inference-kit package` creates that layout."
        )
    default = env.get("SAGEMAKER_TFS_DEFAULT_MODEL_NAME", next(iter(models)))
    if default not in models:
        raise UsageError(
            f"Invalid SAGEMAKER_TFS_DEFAULT_MODEL_NAME={format_value(default)}: expected one of "
            f"{format_names(models)}. The container would not start."
        )
    return default
