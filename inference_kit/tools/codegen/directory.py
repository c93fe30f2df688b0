"""Writes a generated script and the kit into a directory, without overwriting the user's edits."""

import hashlib
import json
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

from inference_kit.errors import UsageError
from inference_kit.tools.codegen.render import SCRIPT_NAME, RenderedScript
from inference_kit.tools.dependencies import kit, requirements
from inference_kit.tools.files import guard_write, read_text

# The SHA-256 of each generated file, by path. A file that still matches was not edited.
_MANIFEST = ".inference-kit.json"
_GENERATED_TOKENIZERS_PIN = re.compile(rb"(?m)^tokenizers>=(0\.2[03],<1|1\.0\.1,<2)\r?\n")


def write_script(script: RenderedScript, directory: Path, force: bool) -> None:
    """Write the kit beside the script: in lib/, it would disable requirements.txt."""
    if directory.exists() and not directory.is_dir():
        raise UsageError(f"-o {directory} is a file; expected a directory, such as code/.")
    if (directory / kit.NAME).resolve() == kit.PACKAGE_DIRECTORY.resolve():
        raise UsageError(f"-o {directory} is where inference-kit is installed. Choose another.")
    files = script.files | {
        name: path.read_bytes() for name, path in kit.list_bundled_files().items()
    }
    recorded = _read_manifest(directory / _MANIFEST)
    new_digests = {name: _hash_bytes(content) for name, content in files.items()}
    old_digests = {
        name: _hash_bytes(path.read_bytes())
        for name in {*files, *recorded}
        if (path := directory / name).exists()
    }
    unedited = {
        name: digest
        for name, digest in old_digests.items()
        if digest in recorded.get(name, "").split()
    }
    changed = [name for name in files if old_digests.get(name) != new_digests[name]]
    edited = [name for name in changed if name in old_digests and name not in unedited]
    if edited and not force:
        raise UsageError(
            f"{', '.join(str(directory / name) for name in edited[:5])}: edited, or not written by "
            "generate. Nothing was changed. Pass another directory to -o, or --force to overwrite."
        )
    # Modules of another kit version, and labels that the new script does not read.
    stale = [
        name
        for name in unedited.keys() - files.keys()
        if name.startswith((f"{kit.NAME}/", "labels.")) and ".." not in name
    ]
    manifest = {name: digest for name, digest in unedited.items() if name not in stale}
    manifest |= {name: new_digests[name] for name in changed}
    # While files are being replaced, the manifest lists both the old and the new digest of each.
    interim = recorded | {name: f"{unedited.get(name, '')} {new_digests[name]}" for name in changed}
    writes = [(_MANIFEST, _serialize_manifest(interim)), *((name, files[name]) for name in changed)]
    if content := _extend_requirements(directory / requirements.FILE, script):
        writes.append((requirements.FILE, content))
    _replace_files(directory, [*writes, (_MANIFEST, _serialize_manifest(manifest))], stale)


def _replace_files(directory: Path, writes: list[tuple[str, bytes]], stale: list[str]) -> None:
    """Stage every file first, so that a full disk or an interrupt changes nothing."""
    with (
        guard_write(directory / SCRIPT_NAME),
        tempfile.TemporaryDirectory(prefix=".inference-kit-", dir=directory) as staging_directory,
    ):
        for index, (_, content) in enumerate(writes):
            Path(staging_directory, str(index)).write_bytes(content)
        for name in stale:
            (directory / name).unlink(missing_ok=True)
            with suppress(OSError):
                os.removedirs((directory / name).parent)  # only the empty ones
        for index, (name, _) in enumerate(writes):
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            Path(staging_directory, str(index)).replace(directory / name)


def _extend_requirements(path: Path, script: RenderedScript) -> bytes | None:
    """Return the user's requirements.txt plus the missing lines, or None if none is missing."""
    original = path.read_bytes() if path.exists() else b""
    lines = requirements.split_lines(read_text(path)) if original else []
    names = requirements.get_names(lines)
    missing = [line for line in kit.REQUIREMENTS if requirements.get_names([line])[0] not in names]
    missing += [line for line in script.requirements if line not in lines]  # their bounds matter
    if not missing:
        return None
    content = original
    if "tokenizers" in requirements.get_names(missing):  # an earlier script's pin would conflict
        content = _GENERATED_TOKENIZERS_PIN.sub(b"", original)
    newline = "\r\n" if b"\r\n" in original else "\n"
    heading = (
        ["", "# For inference-kit"] if original else ["# For inference-kit; add your own below"]
    )
    return content + newline.join([*heading, *missing, ""]).encode()


def _serialize_manifest(digests: dict[str, str]) -> bytes:
    return json.dumps(digests, indent=1, sort_keys=True).encode()


def _read_manifest(path: Path) -> dict[str, str]:
    try:
        return {name: str(digest) for name, digest in dict(json.loads(path.read_bytes())).items()}
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
