"""The `check` command: finds locally what would fail after deployment."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from inference_kit.tfs.saved_model.layout import ROOT_MODEL_NAME
from inference_kit.tools.archive import sources, tarball
from inference_kit.tools.check.code import check_code
from inference_kit.tools.check.finding import Finding
from inference_kit.tools.check.layout import check_layout, find_served_directories
from inference_kit.tools.check.model import check_model
from inference_kit.tools.targets import Target

__all__ = ["Finding", "run_static_checks", "unpack_temporarily"]


def run_static_checks(
    root: Path, target: Target, env: Mapping[str, str], allow_random: bool = False
) -> list[Finding]:
    """Return the faults, then the warnings, for the archive unpacked at `root`."""
    findings = list(check_layout(root, env))
    for directory, name in find_served_directories(root).items():
        findings += check_model(directory, name, target, allow_random)
    findings += check_code(root, target, env)
    return sorted(findings, key=lambda finding: not finding.is_fault)


@contextmanager
def unpack_temporarily(archive: Path, include_weights: bool = True) -> Iterator[Path]:
    """Yield the root of the unpacked `archive`, or `archive` itself if it is a directory.

    If `include_weights` is false, the variables/variables.data-* files are empty.
    """
    if archive.is_dir():
        yield archive.resolve()
        return
    sources.reject_other_formats(archive)

    def should_extract(name: str) -> bool:
        return include_weights or "variables/variables.data-" not in name

    with tempfile.TemporaryDirectory(prefix="inference-kit-") as temporary_directory:
        root = Path(temporary_directory, ROOT_MODEL_NAME).resolve()
        tarball.unpack_archive(archive, root, should_extract)
        yield root
