"""Runs TF Serving as the container does: the real binary if on PATH, else the embedded server."""

import re
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from importlib.util import find_spec
from os import fsencode
from pathlib import Path
from urllib.parse import quote

from inference_kit.errors import UsageError, format_value
from inference_kit.tfs.saved_model.layout import find_models
from inference_kit.tools.local import settings
from inference_kit.tools.local.processes import (
    LOOPBACK,
    Service,
    create_temporary_directory,
    find_free_port,
    is_http_ready,
)

BINARY = "tensorflow_model_server"


class Tfs(Service):
    grpc_port: int
    rest_port: int
    implementation: str  # "tensorflow_model_server" or "embedded"
    load_seconds: float


@contextmanager
def run_tfs(
    models: Mapping[str, Path],
    env: Mapping[str, str] | None = None,
    grpc_port: int | None = None,
    *,
    embedded: bool = False,
    stream_logs: bool = False,
) -> Iterator[Tfs]:
    """Serve every version of `models` (name -> base directory) until the context exits."""
    env = {"TF_CPP_MIN_LOG_LEVEL": "2", **settings.merge_environment(env)}
    kind, program = select_server_command(env, embedded)
    grpc_port, rest_port = grpc_port or find_free_port(), find_free_port()
    ports = [f"--port={grpc_port}", f"--rest_api_port={rest_port}"]
    status = f"/v1/models/{quote(next(iter(models)), safe='')}"  # opens after all have loaded
    with create_temporary_directory() as temporary_directory:
        tfs = Tfs(
            "TensorFlow Serving",
            [*program, *ports, *_build_flags(models, env, temporary_directory)],
            env,
            lambda: is_http_ready((LOOPBACK, rest_port), status),
            None if stream_logs else temporary_directory / "log",
        )
        tfs.grpc_port, tfs.rest_port, tfs.implementation = grpc_port, rest_port, kind
        with closing(tfs):
            start_time = time.monotonic()
            tfs.restart()
            # The embedded server reports its load time, which excludes the TensorFlow import.
            reported = re.search(r"^The models loaded in (\S+) s", tfs.read_logs(), re.M)
            tfs.load_seconds = float(reported[1]) if reported else time.monotonic() - start_time
            yield tfs


def serve_models(root: Path, env: Mapping[str, str] | None = None) -> AbstractContextManager[Tfs]:
    """Serve the models of the archive unpacked at `root`."""
    models = find_models(root)
    return run_tfs({name: versions[max(versions)].parent for name, versions in models.items()}, env)


def select_server_command(env: Mapping[str, str], embedded: bool) -> tuple[str, list[str]]:
    """Return the server implementation's name and its command."""
    if not embedded and (binary := shutil.which(BINARY, path=env.get("PATH"))):
        return BINARY, [binary]
    require_modules("tensorflow", "tensorflow_serving")
    return "embedded", [sys.executable, "-m", "inference_kit.tools.local.embedded"]


def require_modules(*modules: str) -> None:
    """Raise here, where the CLI names the extra, for a module that a child process imports."""
    for module in modules:
        if find_spec(module) is None:
            raise ModuleNotFoundError(f"No module named {module!r}", name=module)


def _build_flags(
    models: Mapping[str, Path], env: Mapping[str, str], temporary_directory: Path
) -> list[str]:
    configs = "".join(
        _format_model_config(name, Path(directory)) for name, directory in models.items()
    )
    (temporary_directory / "models").write_text(f"model_config_list {{\n{configs}}}\n")
    flags = [f"--model_config_file={temporary_directory / 'models'}", "--max_num_load_retries=0"]
    for pool in ("intra", "inter"):
        if threads := settings.parse_integer(
            env, f"SAGEMAKER_TFS_{pool.upper()}_OP_PARALLELISM", 0
        ):
            flags.append(f"--tensorflow_{pool}_op_parallelism={threads}")
    if batching := settings.get_batching_parameters(env):
        lines = [f"{name} {{ value: {value} }}\n" for name, value in batching.items()]
        (temporary_directory / "batching").write_text("".join(lines))
        flags += [
            "--enable_batching=true",
            f"--batching_parameters_file={temporary_directory / 'batching'}",
        ]
    return flags


def _format_model_config(name: str, directory: Path) -> str:
    versions = sorted(int(path.name) for path in directory.iterdir() if path.name.isdecimal())
    if not versions:
        raise UsageError(
            f"Model {format_value(name)} has no version: its SavedModel belongs in "
            f"{directory / '1'}."
        )
    return (
        f"config {{ name: {_quote_text(name)} base_path: {_quote_text(str(directory.absolute()))} "
        "model_platform: 'tensorflow' "
        f"model_version_policy {{ specific {{ versions: {versions} }} }} }}\n"
    )


def _quote_text(text: str) -> str:
    """Return `text` as a string literal of protobuf's text format."""
    return "'" + "".join(f"\\{byte:03o}" for byte in fsencode(text)) + "'"
