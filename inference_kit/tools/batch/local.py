"""Runs a batch job against the local endpoint, by SageMaker's rules."""

import errno
import gzip
import os
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from inference_kit.client import Client
from inference_kit.errors import KitError, Unavailable, UsageError
from inference_kit.tools.batch.chunks import Chunk, split_into_chunks
from inference_kit.tools.batch.rules import JobRules
from inference_kit.tools.environment import MAX_INVOCATION_SECONDS, build_local_environment
from inference_kit.tools.files import list_files, replace_atomically

# Other errors, such as a full disk, would affect every file.
_PER_FILE_ERRNOS = (errno.ENAMETOOLONG, errno.EACCES, errno.ENOENT, errno.EEXIST)


@dataclass
class JobResult:
    record_count: int = 0
    file_count: int = 0
    failures: list[str] = field(default_factory=list)


def map_output_paths(input_path: Path, output_directory: Path) -> dict[Path, Path]:
    """Return the output path of each input file. Hidden and empty files are skipped."""
    if output_directory.exists() and not output_directory.is_dir():
        raise UsageError(f"OUTPUT {output_directory} is a file; expected a directory.")
    if input_path.is_file():
        return {input_path: output_directory / f"{input_path.name}.out"}
    if not input_path.is_dir():
        raise UsageError(f"INPUT {input_path} is not a file or directory.")
    if output_directory.resolve().is_relative_to(input_path.resolve()):
        raise UsageError(f"OUTPUT {output_directory} is inside the input. Use another directory.")
    paths = {
        path: output_directory / f"{name}.out"
        for name, path in sorted(list_files(input_path).items())
        if path.is_file() and path.stat().st_size
    }
    if not paths:
        raise UsageError(f"INPUT {input_path} has no input files.")
    return paths


def select_pending_files(paths: Mapping[Path, Path], resume: bool) -> dict[Path, Path]:
    existing = [output for output in paths.values() if os.path.lexists(output)]
    if existing and not resume:
        raise UsageError(
            f"{existing[0]} exists, and nothing is overwritten. Use another directory, or pass "
            "--resume to process only the inputs that have no output."
        )
    return {source: output for source, output in paths.items() if not os.path.lexists(output)}


@contextmanager
def start_batch_endpoint(root: Path, rules: JobRules, env: Mapping[str, str]) -> Iterator[Client]:
    from inference_kit.tools.local.endpoint import run_endpoint  # the [local] extra

    env = build_local_environment(env, long_calls=True, root=root) | rules.make_platform_variables()
    with run_endpoint(root, env=env) as endpoint:
        yield Client(endpoint.url, timeout=MAX_INVOCATION_SECONDS)


def run_job(client: Client, paths: Mapping[Path, Path], rules: JobRules) -> JobResult:
    """As on SageMaker, a file that fails leaves no output, and the other files are processed."""
    total_bytes, result = sum(source.stat().st_size for source in paths), JobResult()
    pool = ThreadPoolExecutor(rules.concurrency)
    map_parallel = partial(_map_in_order, pool, rules.concurrency)
    map_files, map_chunks = (map_parallel, map) if rules.split == "None" else (map, map_parallel)

    def process_file(source: Path) -> int | str:
        """Return the record count, or an error message."""
        try:
            return _transform_file(client, source, paths[source], rules, map_chunks, bar.update)
        except Unavailable:
            raise
        except (KitError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            return f"{source}: {error}"
        except OSError as error:
            if error.errno not in _PER_FILE_ERRNOS:
                raise
            return f"{source}: {error.strerror}: {error.filename2 or error.filename}"

    try:
        with tqdm(total=total_bytes, unit="B", unit_scale=True, disable=None, leave=False) as bar:
            for file_result in map_files(process_file, paths):
                if isinstance(file_result, str):
                    result.failures.append(file_result)
                else:
                    result.record_count += file_result
                    result.file_count += 1
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return result


def _transform_file(
    client: Client,
    source: Path,
    output: Path,
    rules: JobRules,
    map_chunks: Callable[..., Iterator[tuple[bytes, int]]],
    report_progress: Callable[[int], object],
) -> int:
    total_count = offset = 0
    file: Any
    with source.open("rb") as raw_file, replace_atomically(output) as output_file:
        with gzip.open(raw_file) if rules.gzip else nullcontext(raw_file) as file:
            chunks = split_into_chunks(file, rules)
            for body, record_count in map_chunks(partial(_invoke_chunk, client, rules), chunks):
                output_file.write(body)
                output_file.write(b"\n" if rules.assemble_lines else b"")
                total_count += record_count
                report_progress(raw_file.tell() - offset)
                offset = raw_file.tell()
        output.touch(exist_ok=False)  # fails if a concurrent job has created it
    return total_count


def _invoke_chunk(client: Client, rules: JobRules, chunk: Chunk) -> tuple[bytes, int]:
    """Return the response body and the record count."""
    unit = "line" if rules.split == "Line" else "record"
    location = f"in the chunk that starts at {unit} {chunk.first_record:,}"
    try:
        body = client.invoke(chunk.body, rules.content_type, rules.accept).body
    except KitError as error:
        if chunk.first_record == 1:
            raise
        raise type(error)(f"{location}, counted from there: {error}") from error
    record_count = chunk.record_count
    if rules.split == "Line" and b"\n" not in chunk.body:  # lines that end in a carriage return
        record_count = len(chunk.body.splitlines())
    if rules.split != "None" and (line_count := body.count(b"\n") + 1) != record_count:
        raise UsageError(
            f"{location}, {record_count:,} {unit}s produced {line_count:,} output lines, so the "
            "files would be misaligned. A record must not contain a line break, and the script "
            "must return one line per record, with no trailing newline. For text with line breaks "
            "use JSON lines; for a script that returns one document, --single-record."
        )
    return body, record_count


def _map_in_order[Item, Result](
    pool: Executor, max_pending: int, function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Like `Executor.map`, but consume `items` lazily."""
    pending: deque[Future[Result]] = deque()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) >= max_pending:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
