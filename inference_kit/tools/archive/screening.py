"""Detects files that need an explicit --include: secrets, external links and earlier archives."""

import codecs
import re
import shlex
import zipfile
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from inference_kit.errors import UsageError
from inference_kit.tfs.saved_model.layout import GRAPH_FILE
from inference_kit.tools.dependencies import installed
from inference_kit.tools.files import Files, is_ignored

_SCANNED_BYTES = 1 << 20
_MAX_LISTED_FILES = 20
_KEY, _CREDENTIALS = "looks like a private key", "looks like credentials"
_ARCHIVE = "looks like an earlier archive"
_NAME_PATTERNS = {
    _KEY: r"id_(rsa|dsa|ecdsa|ed25519)(?!.*\.pub$).*|.*\.(key|p8|p12|pfx|ppk|jks|keystore)",
    _CREDENTIALS: (
        r".*\.env|\.env\..*|.*\.tfstate|[._]?(netrc|pgpass|pypirc|htpasswd|kubeconfig)"
        r"|(token|kaggle|(.*[._-])?(credentials?|secrets?|passwords?|(api|access)[_-]?keys?"
        r"|(api|auth|access|hf)[_-]?token|service[_-]?account))"
        r"(\.(txt|json|ya?ml|toml|ini|cfg|conf|csv))?"
    ),
    _ARCHIVE: r".*\.(tar|tgz|tar\.(gz|bz2|xz|zst))(\.(bak|old|orig|\d+))?",
}
_CONTENT_PATTERNS = {
    _KEY: rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----(\s|\\[rn])|PuTTY-User-Key-File-\d",
    _CREDENTIALS: (
        rb"\b(A[KS]IA[A-Z0-9]{16}|hf_[A-Za-z0-9]{34}|gh[pousr]_[A-Za-z0-9]{36})\b"
        rb"|\b(github_pat_|glpat-|xox[abp]-|sk-(proj|ant)-)[\w-]{20}"
        rb"|(?i:secret_?access_?key)['\"]?\s*[=:]\s*['\"]?[A-Za-z0-9/+]{40}"
        rb"|\b(AIza[\w-]{35}|[rs]k_live_\w{20}|pypi-AgE[\w-]{20}|npm_[A-Za-z0-9]{36})"
        rb"|AccountKey=[A-Za-z0-9/+]{80}|client-key-data: *[A-Za-z0-9/+]{40}"
        rb"|\"(refresh_token|client_secret|auth)\" *: *\"[\w/+.~=-]{16,}\""
        # A URL with a password, unless that is a placeholder.
        rb"|://[\w.%-]{1,64}:(?!(?i:pass(word|wd)?|pwd|secret|x+)@)[\w.!+=~-][\w.%!+=~-]{3,}@\w"
    ),
}


def find_external_links(code: Path, included: Collection[Path]) -> dict[Path, str]:
    """Return path -> reason for the links that point outside `code`, without following any."""
    reasons = {}
    for directory, subdirectories, names in code.walk():
        in_lib = directory.is_relative_to(code / "lib")
        subdirectories[:] = [
            name for name in subdirectories if not is_ignored(directory / name, in_lib)
        ]
        for path in (directory / name for name in names):  # includes links to directories
            is_external = path.is_symlink() and not path.resolve().is_relative_to(code)
            if is_external and path not in included and not is_ignored(path, in_lib):
                reasons[path] = f"is a link that points outside, to {path.resolve()}"
    return reasons


def find_sensitive_files(
    files: Files, code: Path | None, included: Collection[Path]
) -> dict[Path, str]:
    """Return path -> reason for the files that look like a secret or an archive."""
    wheel_files = (
        installed.list_distribution_files(code / "lib") if code else set()
    )  # some contain test keys
    paths = [path for path in files.values() if path not in included and path not in wheel_files]
    return {path: reason for path in paths if path.is_file() and (reason := _classify_file(path))}


def reject_files(reasons: dict[Path, str], roots: Collection[Path]) -> None:
    """Raise one error that lists each path in the form that `--include` accepts."""
    if not reasons:
        return
    names = {
        str(next((path.relative_to(root) for root in roots if root in path.parents), path)): reason
        for path, reason in sorted(reasons.items())
    }
    lines = [f"  {name} {reason}." for name, reason in names.items()]
    if len(lines) > _MAX_LISTED_FILES:
        lines[_MAX_LISTED_FILES:] = [f"  and {len(lines) - _MAX_LISTED_FILES:,} more."]
    example = shlex.join(["--include", next(iter(names))])
    hint = f"Move each one out of the directory, or include it explicitly: {example}"
    raise UsageError("\n".join(["These files would go into the archive:", *lines, hint]))


def _classify_file(path: Path) -> str | None:
    for reason, pattern in _NAME_PATTERNS.items():
        if any(re.fullmatch(pattern, name, re.I) for name in (path.name, path.resolve().name)):
            return reason
    with path.open("rb") as file:
        prefix = file.read(_SCANNED_BYTES)
    if _is_archive(path, prefix):
        return _ARCHIVE
    if prefix.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # PowerShell's default
        prefix = prefix.decode("utf-16", "replace").encode()
    text = prefix.partition(b"\0")[0]  # text contains no NUL
    if path.suffix.lower() == ".pem" and not re.search(rb"CERTIFICATE|PUBLIC KEY", text):
        return _KEY
    matches = (reason for reason, pattern in _CONTENT_PATTERNS.items() if re.search(pattern, text))
    return next(matches, None)


def _is_archive(path: Path, prefix: bytes) -> bool:
    """Whether this is a gzipped tar file with any name, or a zip file of a SavedModel."""
    with suppress(zlib.error, zipfile.BadZipFile):
        if prefix.startswith(b"\x1f\x8b"):
            return zlib.decompressobj(wbits=31).decompress(prefix, 512)[257:262] == b"ustar"
        if prefix.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                return any(name.endswith(GRAPH_FILE) for name in archive.namelist())
    return False
