"""Parses requirements.txt."""

import re
from collections.abc import Mapping, Sequence

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

FILE = "requirements.txt"


def split_lines(text: str) -> list[str]:
    """Return the non-empty logical lines, without comments."""
    joined = re.sub(r"\\\r?\n", " ", text)
    stripped = (re.sub(r"(^|\s)#.*", "", line).strip() for line in joined.splitlines())
    return [line for line in stripped if line]


def get_names(requirement_lines: Sequence[str]) -> list[str]:
    """Return the distribution names. Paths and options have none."""
    return [requirement.name for requirement in map(parse_line, requirement_lines) if requirement]


def parse_line(line: str) -> Requirement | None:
    """Return the requirement with a normalized name, or None for a path or an option."""
    try:
        requirement = Requirement(line.partition(" --")[0])  # without --hash
    except InvalidRequirement:
        return None
    requirement.name = canonicalize_name(requirement.name)
    return requirement


def is_satisfied(line: str, versions: Mapping[str, str]) -> bool:
    if (requirement := parse_line(line)) is None:
        return False
    marker = requirement.marker
    if requirement.name == "inference-kit" or (marker and not marker.evaluate()):
        return True
    if requirement.url or requirement.extras or requirement.name not in versions:
        return False
    return requirement.specifier.contains(versions[requirement.name], prereleases=True)
