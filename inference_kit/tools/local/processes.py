"""Child processes and temporary directories that are cleaned up even after a SIGKILL."""

import os
import random
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from inference_kit.errors import UsageError

LOOPBACK = "127.0.0.1"


@contextmanager
def run_at_exit(script: str, *arguments: str) -> Iterator[None]:
    """Run the shell `script` when the context exits, or when this process is killed."""
    with subprocess.Popen(
        ["sh", "-c", f"read _; {script}", "sh", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as shell:
        try:
            yield
        finally:
            shell.communicate(b"\n")  # a forked child may hold the pipe open


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    directory = tempfile.mkdtemp(prefix="inference-kit-")
    with run_at_exit('rm -rf -- "$1"', directory):
        yield Path(directory)


class Service:
    """A server process, with its children, that can be restarted.

    Its output goes to the file `log`, or to standard error if `log` is None.
    """

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        env: Mapping[str, str],
        is_ready: Callable[[], bool],
        log: Path | None,
        *,
        startup_timeout_seconds: float = 600,
        pass_fds: Sequence[int] = (),
        cwd: Path | None = None,
    ) -> None:
        self.name, self.command, self.env, self.log = name, command, env, log
        self._is_ready, self._startup_timeout_seconds, self._pass_fds = (
            is_ready,
            startup_timeout_seconds,
            pass_fds,
        )
        self._process: subprocess.Popen[bytes] | None = None
        self._guard = ExitStack()
        self._cwd = cwd
        self.closed = False
        self._lock = threading.RLock()

    @property
    def pid(self) -> int:
        assert self._process is not None
        return self._process.pid

    @property
    def is_alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def read_logs(self) -> str:
        return self.log.read_text(errors="replace") if self.log else ""

    def restart(self) -> None:
        """Kill the process if it is running, start it, and wait until `is_ready` is true."""
        with self._lock, ExitStack() as stack:
            if self.closed:
                return
            self.kill()
            process = self._process = subprocess.Popen(
                self.command,
                env=self.env,
                cwd=self._cwd,
                stdin=subprocess.DEVNULL,
                stdout=stack.enter_context(self.log.open("ab")) if self.log else 2,
                stderr=subprocess.STDOUT,
                pass_fds=self._pass_fds,
                start_new_session=True,
            )
            self._guard.enter_context(run_at_exit('kill -s KILL -- "-$1"', str(process.pid)))
        deadline = time.monotonic() + self._startup_timeout_seconds
        while not self._is_ready():
            if process.poll() is not None:
                raise self._make_startup_error(
                    f"stopped while starting (exit status {process.returncode})"
                )
            if time.monotonic() > deadline:
                self.kill()
                raise self._make_startup_error(
                    f"did not start within {self._startup_timeout_seconds:g} s"
                )
            time.sleep(0.02)

    def kill(self) -> None:
        with self._lock:
            if self.is_alive:
                with suppress(ProcessLookupError):
                    os.kill(self.pid, signal.SIGKILL)
            self._guard.close()
            if self._process is not None:
                self._process.wait()

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self.kill()

    def _make_startup_error(self, description: str) -> UsageError:
        log_tail = (
            f"Its log ends:\n{self.read_logs()[-1400:].rstrip()}"
            if self.log
            else "See its log above."
        )
        return UsageError(f"{self.name} {description}. {log_tail}")


@contextmanager
def run_periodically(function: Callable[[], None], interval_seconds: float) -> Iterator[None]:
    """Call `function` on a thread every `interval_seconds`, until the context exits."""
    stopped = threading.Event()

    def run_loop() -> None:
        while not stopped.wait(interval_seconds):
            function()

    threading.Thread(target=run_loop, daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


def find_free_port() -> int:
    """Return an unused port below the ephemeral range, which no client socket can occupy."""
    while True:
        port = random.SystemRandom().randrange(10_000, 32_768)
        with socket.socket() as probe, suppress(OSError):
            probe.bind((LOOPBACK, port))
            return port


def is_http_ready(address: tuple[str, int] | str, path: str) -> bool:
    """Return whether GET `path` returns 200. `address` is (host, port) or a unix socket path."""
    with socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET) as client:
        client.settimeout(0.5)
        try:
            client.connect(address)
            client.sendall(f"GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n".encode())
            with client.makefile("rb") as response:
                return response.readline().split(b" ", 2)[1:2] == [b"200"]
        except OSError:
            return False
