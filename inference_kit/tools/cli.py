"""The `inference-kit` command: dispatches to a subcommand, and prints its errors."""

import argparse
import signal
import sys
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from inference_kit import __version__

COMMANDS = {
    "inspect": "show a model's signatures and an example request for each",
    "export": "convert a Keras file or a Hugging Face directory to a SavedModel",
    "generate": "write an inference.py for a model",
    "package": "build a model.tar.gz that starts without network access",
    "check": "find the errors that an archive would have after deployment",
    "serve": "run the endpoint on 127.0.0.1",
    "invoke": "send a file to an endpoint",
    "bench": "measure a model's latency and throughput for each content type",
    "tune": "measure an archive's serving settings, and record the fastest",
    "deploy": "create or update a SageMaker endpoint",
    "list": "list the endpoints that the kit manages",
    "status": "show an endpoint's status, traffic, latency and errors",
    "logs": "show the log of an endpoint or a batch transform job",
    "releases": "list the retained releases of an endpoint",
    "rollback": "return an endpoint to an earlier release",
    "delete": "delete an endpoint that `deploy` created",
    "transform": "run a batch transform job, on SageMaker or locally",
}
# The top-level modules that each extra of pyproject.toml installs.
_MODULES_BY_EXTRA = {
    "aws": "boto3 botocore",
    "package": "cykooz_resizer google_crc32c grpc isal orjson PIL pybase64 simdjson simplejpeg uv",
    "local": "falcon gevent gunicorn requests tensorflow tensorflow_serving",
    "parquet": "pyarrow",
}
_LOCAL_COMMANDS = ("serve", "check", "bench", "tune")


def build_parser(command_names: Collection[str]) -> argparse.ArgumentParser:
    """Return a parser with the arguments of `command_names`. No other command is imported."""
    parser = argparse.ArgumentParser(
        prog="inference-kit",
        description="Serve TensorFlow SavedModels on SageMaker's TensorFlow Serving container.",
    )
    parser.add_argument("--version", action="version", version=f"inference-kit {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if name in command_names:
            command = import_module(f"inference_kit.tools.commands.{name}")
            command.configure(subparser)
            subparser.add_argument("--debug", action="store_true", help="show tracebacks")
            subparser.set_defaults(run_command=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    try:
        return _run_command(build_parser(argv[:1]).parse_args(argv))
    except ModuleNotFoundError as error:
        module = str(error.name).partition(".")[0]
        extras = [name for name, modules in _MODULES_BY_EXTRA.items() if module in modules.split()]
        if not extras:
            raise
        # `local` includes `package`, so one install command is enough for these commands.
        extra = "local" if extras == ["package"] and argv[0] in _LOCAL_COMMANDS else extras[0]
        hint = "\nTensorFlow has builds for Python 3.12 to 3.14." if extra == "local" else ""
        return _print_error(
            f"`{argv[0]}` needs the module {module}, which is not installed. In a clone of "
            f'inference-kit, run: pip install ".[{extra}]"{hint}'
        )


def _run_command(args: argparse.Namespace) -> int:
    from inference_kit.errors import KitError

    try:
        with _convert_signals_to_interrupts():
            return int(args.run_command(args))
    except KeyboardInterrupt as interrupt:
        return 128 + int(interrupt.args[0] if interrupt.args else signal.SIGINT)
    except (KitError, OSError) as error:
        if args.debug:
            raise
        return _print_error(_format_error(error))


def _print_error(message: str) -> int:
    """Print `message` to standard error, and return the exit code."""
    print(f"inference-kit: {message}", file=sys.stderr)
    return 1


@contextmanager
def _convert_signals_to_interrupts() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGTERM and SIGHUP, so that the command's cleanup runs."""

    def raise_interrupt(signal_number: int, frame: object) -> None:
        for number in handled_signals:
            signal.signal(number, lambda *_: None)  # a second signal must not abort the cleanup
        raise KeyboardInterrupt(signal_number)

    supported = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    is_main_thread = threading.current_thread() is threading.main_thread()
    handled_signals = [
        number
        for number in supported
        if is_main_thread and signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in handled_signals:
        signal.signal(number, raise_interrupt)
    try:
        yield
    finally:
        for number in handled_signals:
            signal.signal(number, signal.SIG_DFL)


def _format_error(error: Exception) -> str:
    """Name the temporary directory in a disk-full OSError. Output files report their own path."""
    import tempfile

    from inference_kit.tools.files import DISK_FULL_ERRNOS

    if isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS:
        return (
            f"{error}. Temporary files go to {tempfile.gettempdir()}: free some space there, or "
            "set TMPDIR to a directory on another disk."
        )
    return str(error)
