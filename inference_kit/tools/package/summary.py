"""Summarizes the contents of an archive by size."""

from collections import Counter
from collections.abc import Collection

from inference_kit.tools.archive.sample import STORED_SAMPLE_PREFIX
from inference_kit.tools.dependencies import kit
from inference_kit.tools.files import Files, format_size
from inference_kit.tools.signatures.describe import format_name
from inference_kit.tools.targets import MANIFEST

_MAX_LINES = 8
_MODEL_PREFIXES = ("saved_model.pb", "fingerprint.pb", "variables/", "assets/", "assets.extra/")


def format_size_summary(files: Files, version_names: Collection[str]) -> list[str]:
    """Return a line for each of the largest models, package directories and user files."""
    byte_counts: Counter[str] = Counter()
    for name, path in files.items():
        if path.is_file():
            byte_counts[_get_group_label(name, version_names)] += path.stat().st_size
    groups = byte_counts.most_common()
    if len(smallest := groups[_MAX_LINES - 1 :]) > 1:
        total_bytes = sum(byte_count for _, byte_count in smallest)
        groups[_MAX_LINES - 1 :] = [(f"{len(smallest)} smaller parts", total_bytes)]
    return [f"{format_size(byte_count):>10}  {label}" for label, byte_count in groups]


def _get_group_label(name: str, version_names: Collection[str]) -> str:
    if name.startswith(STORED_SAMPLE_PREFIX):
        return f"{format_name(name)} (--sample)"
    if name.startswith("code/lib/"):
        is_kit = name.startswith((f"code/lib/{kit.NAME}/", MANIFEST))
        return f"code/lib/{kit.NAME}/" if is_kit else "code/lib/ (packages)"
    prefixes = (f"{directory}/" for directory in ("code", *version_names))
    prefix = next(filter(name.startswith, prefixes), "")
    relative_name = name.removeprefix(prefix)
    if prefix not in ("", "code/") and relative_name.startswith(_MODEL_PREFIXES):
        return f"{format_name(prefix)} (SavedModel)"
    return format_name(prefix + "".join(relative_name.partition("/")[:2]))
