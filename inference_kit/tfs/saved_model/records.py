"""The hash of a model's files, and the records in assets.extra that depend on it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from inference_kit.errors import UsageError
from inference_kit.runtime.log_lines import log
from inference_kit.tfs.saved_model.layout import GRAPH_FILE

INDEPENDENCE_FILE = "assets.extra/inference-kit-independence.json"


@dataclass(frozen=True)
class TokenLayout:
    """The tensors whose axis 1 is the token axis, in a graph that is independent of padding.

    Removing or appending trailing positions whose mask is 0 changes no other output value, and
    `outputs` are 0 at those positions. Both tuples are empty for a model without a token axis.
    """

    inputs: tuple[str, ...] = ()  # the attention mask first
    outputs: tuple[str, ...] = ()


def hash_model_files(version_directory: Path) -> str:
    """Return the SHA-256 hex digest of saved_model.pb, variables/ and assets/.

    The variables' data shards are not read: variables.index has a checksum of each tensor, which
    TensorFlow verifies when it loads them.
    """
    paths = [version_directory / GRAPH_FILE]
    for name in ("variables", "assets"):
        for directory, _, file_names in (version_directory / name).walk(follow_symlinks=True):
            paths += [directory / file_name for file_name in file_names]
    paths = [path for path in paths if not path.match("variables/variables.data-*")]
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(version_directory).as_posix() for path in paths):
        with (version_directory / name).open("rb") as file:
            digest.update(name.encode(errors="surrogateescape") + b"\0")
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def write_independence_record(version_directory: Path, layouts: Mapping[str, TokenLayout]) -> None:
    """Record that the signatures in `layouts` are independent of other rows and of padding.

    Call this after the model's files are final. `TokenLayout` defines the guarantee.
    """
    record = {
        "model_hash": hash_model_files(version_directory),
        "signatures": {name: asdict(layout) for name, layout in layouts.items()},
    }
    path = version_directory / INDEPENDENCE_FILE
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)  # it may be a link to the source model's record
    path.write_text(json.dumps(record, indent=2) + "\n", "utf-8")


def read_independence_record(version_directory: Path) -> Mapping[str, TokenLayout]:
    """Return the recorded layouts by signature name; none if the record is missing or stale."""
    layouts = read_record(version_directory, INDEPENDENCE_FILE, "signatures")
    return {
        name: TokenLayout(tuple(layout["inputs"]), tuple(layout["outputs"]))
        for name, layout in layouts.items()
    }


def read_record(version_directory: Path, name: str, key: str, check_hash: bool = True) -> Any:
    """Return `key` of the JSON file `name`, or {} with a warning if its model_hash is stale."""
    if not (path := version_directory / name).is_file():
        return {}
    try:
        record = json.loads(path.read_bytes())
        value, recorded_hash = record[key], record.get("model_hash")
    except (ValueError, LookupError, TypeError) as error:
        raise UsageError(f"{path} is malformed ({error!r}). Package the model again.") from None
    if not check_hash:
        return value
    stats = [file.stat() for file in sorted(version_directory.rglob("*")) if file.is_file()]
    file_versions = tuple((stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats)
    if recorded_hash == _hash_once(version_directory, file_versions):
        return value
    log.warning("Ignoring %s: the model's files have changed since it was written.", path)
    return {}


@lru_cache(maxsize=256)
def _hash_once(version_directory: Path, file_versions: object) -> str:
    """`file_versions` is part of the cache key. Forked workers inherit the cache."""
    return hash_model_files(version_directory)
