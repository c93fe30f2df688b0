"""The distributions installed in a directory such as code/lib, and their wheel tags."""

import re
import sys
from collections.abc import Collection, Iterator, Sequence
from email import message_from_string
from importlib import metadata
from pathlib import Path

from packaging import tags
from packaging.utils import canonicalize_name

from inference_kit.tools.dependencies import requirements
from inference_kit.tools.targets import Target

_LEGACY_PLATFORMS = ("manylinux2014", "manylinux2010", "manylinux1")


def read_versions(directory: Path | None = None) -> dict[str, str]:
    """Return name -> version for `directory`, or for the current interpreter."""
    distributions = metadata.distributions(path=[str(directory)] if directory else sys.path)
    # The first entry on the path has priority.
    return dict(filter(None, map(_read_name_and_version, reversed([*distributions]))))


def list_distribution_files(directory: Path, names: Collection[str] | None = None) -> set[Path]:
    """Return the files of the distributions in `directory`, or only of those in `names`."""
    return {
        directory / file
        for distribution in metadata.distributions(path=[str(directory)])
        if names is None or (_read_name_and_version(distribution) or [""])[0] in names
        for file in distribution.files or ()
    }


def find_outdated(directory: Path, requirement_lines: Sequence[str]) -> set[str]:
    """Return the distributions in `directory` whose version a requirement excludes."""
    installed = read_versions(directory)
    return {
        requirement.name
        for requirement in filter(None, map(requirements.parse_line, requirement_lines))
        if requirement.name in installed
        and not requirement.specifier.contains(installed[requirement.name], prereleases=True)
    }


def find_incompatible_wheels(
    directory: Path, supported_tags: Collection[tags.Tag]
) -> Iterator[tuple[str, str, str]]:
    """Yield (name, version, tag) for each wheel in `directory` with none of `supported_tags`."""
    for path in sorted(directory.glob("*.dist-info/WHEEL")):
        lines = re.findall(r"^Tag: *(\S+-\S+-\S+)", path.read_text(errors="replace"), re.M)
        wheel_tags = {tag for line in lines for tag in tags.parse_tag(line)}
        if wheel_tags and wheel_tags.isdisjoint(supported_tags):
            name, _, version = path.parent.name.removesuffix(".dist-info").partition("-")
            yield name, version, lines[0]


def get_image_tags(target: Target) -> set[tags.Tag]:
    """Return the wheel tags that the Python of `target` supports."""
    prefixes = [f"manylinux_2_{minor}" for minor in range(target.glibc_minor + 1)]
    platforms = [f"{prefix}_{target.machine}" for prefix in (*prefixes, *_LEGACY_PLATFORMS)]
    python_version = tuple(map(int, target.python.split(".")))
    abi = "cp" + target.python.replace(".", "")
    return {
        *tags.cpython_tags(python_version, [abi], platforms),
        *tags.compatible_tags(python_version, abi, platforms),
    }


def _read_name_and_version(distribution: metadata.Distribution) -> tuple[str, str] | None:
    text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
    headers = message_from_string(text.partition("\n\n")[0])  # the description is slow to parse
    return (canonicalize_name(headers["Name"]), headers["Version"]) if "Name" in headers else None
