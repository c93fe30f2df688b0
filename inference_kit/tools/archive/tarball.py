"""Writes model.tar.gz reproducibly and atomically, and unpacks it safely."""

import gzip
import os
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, cast

from inference_kit.errors import UsageError, format_value
from inference_kit.tools.files import link_or_copy, replace_atomically

MAX_MEMBERS = 1_000_000
_CHUNK_BYTES = 1 << 20
_MTIME = 946_684_800  # 2000-01-01: some tools reject dates before 1980


def write_archive(
    files: Mapping[str, Path],
    archive: Path,
    on_progress: Callable[[int], object] = lambda byte_count: None,
) -> None:
    """Pack `files` by member name. Only names, contents and the execute bit are preserved."""
    from isal import igzip_threaded  # not a base dependency

    parents = {str(parent) for name in files for parent in PurePosixPath(name).parents} - {"."}
    thread_count = min(8, os.cpu_count() or 1)
    with (
        replace_atomically(archive) as file,
        igzip_threaded.open(file, "wb", compresslevel=1, threads=thread_count) as stream,  # type: ignore[no-untyped-call]
    ):
        for name in sorted({*parents, *files}, key=lambda name: name.split("/")):
            _write_member(stream, name, files.get(name), on_progress)
        stream.write(bytes(tarfile.RECORDSIZE))


def _write_member(
    stream: IO[bytes], name: str, path: Path | None, on_progress: Callable[[int], object]
) -> None:
    member = tarfile.TarInfo(name)
    member.mtime, member.mode = _MTIME, 0o755
    if path is None or path.is_dir():
        member.type = tarfile.DIRTYPE
        stream.write(member.tobuf())
        return
    with path.open("rb") as file:
        stat = os.fstat(file.fileno())
        member.size, member.mode = stat.st_size, 0o755 if stat.st_mode & 0o100 else 0o644
        stream.write(member.tobuf())
        while chunk := file.read(_CHUNK_BYTES):
            stream.write(chunk)
            on_progress(len(chunk))
        if file.tell() != member.size:
            raise UsageError(f"{path} changed while it was being packed. Try again.")
    stream.write(bytes(-member.size % tarfile.BLOCKSIZE))


def unpack_archive(
    archive: Path, directory: Path, is_needed: Callable[[str], bool] = lambda name: True
) -> None:
    """Unpack into `directory`. A file whose name fails `is_needed` is created empty.

    Links become copies of their targets, so no later member can be written through one.
    """
    directory.mkdir(parents=True, exist_ok=True)
    directory = directory.resolve()
    free_bytes = shutil.disk_usage(directory).free
    links: dict[Path, Path] = {}
    with _open_archive(archive) as tar:
        for index, unfiltered in enumerate(tar):
            member = tarfile.data_filter(unfiltered, str(directory))
            path = (directory / member.name).resolve()
            free_bytes -= member.size if is_needed(member.name) else 0
            if free_bytes < 0 or index >= MAX_MEMBERS:
                space = f"the free space of {tempfile.gettempdir()}. Free some space, or set TMPDIR"
                limit = space if free_bytes < 0 else f"{MAX_MEMBERS:,} files"
                raise UsageError(f"{archive} unpacks to more than {limit}.")
            (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
            if member.isfile():
                with path.open("wb") as file:
                    if is_needed(member.name):
                        content = cast(IO[bytes], tar.extractfile(member))
                        shutil.copyfileobj(content, file, _CHUNK_BYTES)
                path.chmod(0o755 if member.mode & 0o100 else 0o644)
            elif not member.isdir():
                base = (directory / member.name).parent if member.issym() else directory
                links[path] = (base / member.linkname).resolve()
    _copy_link_targets(links, directory)


@contextmanager
def _open_archive(archive: Path) -> Iterator[tarfile.TarFile]:
    with archive.open("rb") as file:
        if file.read(2) != b"\x1f\x8b":
            raise UsageError(
                f"{archive} is not a gzip-compressed tar archive, the only format that SageMaker "
                "unpacks. Build one with `inference-kit package MODEL -o model.tar.gz`."
            )
    try:
        with gzip.open(archive) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
            yield tar
            while stream.read(_CHUNK_BYTES):  # the checksum is verified at the end of the stream
                pass
    except tarfile.FilterError as error:
        raise UsageError(
            f"{format_value(error.tarinfo.name)} in the archive is a special file or points "
            "outside the archive. Build it from inside the model's directory, with `tar -h` to "
            "follow links."
        ) from None
    except (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UsageError(
            f"{archive} is corrupt or contains no tar archive ({error}). Copy or build it again."
        ) from None


def _copy_link_targets(links: dict[Path, Path], directory: Path) -> None:
    copy_count = 0

    def copy_file(source: str | Path, destination: str | Path) -> None:
        nonlocal copy_count
        copy_count += 1
        if copy_count > MAX_MEMBERS:
            raise UsageError(f"The archive's links unpack to more than {MAX_MEMBERS:,} files.")
        Path(destination).unlink(missing_ok=True)
        link_or_copy(Path(source), Path(destination))

    while links:
        pending = {*links, *(parent for path in links for parent in path.parents)}
        ready = [
            path for path, target in links.items() if target not in pending and target.exists()
        ]
        if not ready:
            name = os.path.relpath(next(iter(links)), directory)
            raise UsageError(
                f"The link {format_value(name)} in the archive is dangling or circular. Remove "
                "it, or build the archive with `tar -h`."
            )
        for path in ready:
            target = links.pop(path)
            if target.is_dir():
                shutil.copytree(target, path, copy_function=copy_file, dirs_exist_ok=True)
            else:
                copy_file(target, path)
