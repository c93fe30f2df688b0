"""Measures what heavy requests cost an endpoint, and prints a table in Markdown. Needs Linux."""

import argparse
import shlex
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path

import requests

from benchmarks.limits.cases import CASES, Case
from inference_kit.codecs.media import JSON

HERE = Path(__file__).parent
SMALL = Case("One row", "pairs", JSON, lambda: b"[[1,2]]", 200)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    flag = parser.add_argument
    flag("--only", nargs="+", default=[""], help="the cases with any of these in their name")
    flag("--clients", type=int, default=1, help="how many send the request at once")
    flag("--serve", default="inference-kit serve {archive} --port {port}", help="starts it")
    flag("--port", type=int, default=8080)
    flag("--models", type=Path, help="keep the exported models here")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        models, archive = (
            args.models or Path(temporary_directory, "models"),
            Path(temporary_directory, "model.tar.gz"),
        )
        if not models.exists():
            subprocess.run([sys.executable, HERE / "models.py", models], check=True)
        package = ["inference-kit", "package", models, "--code", HERE / "code", "--parquet"]
        subprocess.run([*package, "-o", archive], check=True, stdout=sys.stderr)
        command = shlex.split(args.serve.format(archive=archive, port=args.port))
        url = f"http://127.0.0.1:{args.port}"
        print("| Request | Body, MB | Status | Seconds | Peak MiB | /ping, s | One row, s |")
        print("|---" * 7 + "|")
        for case in CASES:
            if any(word in case.name for word in args.only):
                with run_server(command, url) as pid:  # anew, so that no memory is left to reuse
                    print(measure_case(case, args.clients, url, pid), flush=True)


def measure_case(case: Case, clients: int, url: str, pid: int) -> str:
    body, processes = case.body(), list_descendants(pid)
    send_request(SMALL, SMALL.body(), url)
    for process_id in processes:
        Path(f"/proc/{process_id}/clear_refs").write_text("5")  # resets its peak
    idle = read_peak_mib(processes)
    start = time.monotonic()

    def measure_max_latency(request) -> float:
        longest = 0.0
        while not longest or wait(sent, 0.05).not_done:
            before = time.monotonic()
            assert request() == 200
            longest = max(longest, time.monotonic() - before)
        return longest

    with ThreadPoolExecutor(clients + 2) as pool:
        sent = [pool.submit(send_request, case, body, url) for _ in range(clients)]
        ping = pool.submit(measure_max_latency, lambda: requests.get(f"{url}/ping").status_code)
        row = pool.submit(measure_max_latency, lambda: send_request(SMALL, SMALL.body(), url))
        wait(sent)
        seconds, growth = time.monotonic() - start, read_peak_mib(processes) - idle
    counts = Counter(future.result() for future in sent)
    statuses = ", ".join(f"{n} x " * (clients > 1) + str(s) for s, n in sorted(counts.items()))
    return (
        f"| {case.name} | {len(body) / 1e6:.2g} | {statuses} | {seconds:.1f} | {growth:.0f} "
        f"| {ping.result():.1f} | {row.result():.1f} |"
    )


def send_request(case: Case, body: bytes, url: str) -> int:
    headers = {"Content-Type": case.content_type, "Accept": case.accept}
    headers["X-Amzn-SageMaker-Custom-Attributes"] = case.attributes
    with requests.post(f"{url}/invocations", body, headers=headers, stream=True) as response:
        if response.status_code != case.status:
            print(f"{case.name}: {response.raw.read(400)!r}", file=sys.stderr)
        while response.raw.read(1 << 20):
            pass
        return response.status_code


@contextmanager
def run_server(command: list[str], url: str) -> Iterator[int]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not is_healthy(url):
                if server.poll() is not None:
                    sys.exit(f"`{shlex.join(command)}` ended. Run it to see why.")
                time.sleep(0.2)
            yield server.pid
        finally:
            server.terminate()


def is_healthy(url: str) -> bool:
    with suppress(requests.ConnectionError):
        return requests.get(f"{url}/ping").ok
    return False


def list_descendants(pid: int) -> list[int]:
    """The process and all below it, but for nginx, whose buffers are not the kit's."""
    files = Path(f"/proc/{pid}/task").glob("*/children")
    below = [
        process_id
        for f in files
        for child in f.read_text().split()
        for process_id in list_descendants(int(child))
    ]
    return below if Path(f"/proc/{pid}/comm").read_text() == "nginx\n" else [pid, *below]


def read_peak_mib(processes: list[int]) -> float:
    """The sum of each one's peak, as the kernel recorded it. Sampling would miss short peaks."""
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in processes)
    return sum(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses) / 1024


if __name__ == "__main__":
    main()
