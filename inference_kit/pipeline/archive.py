"""Finds the unpacked model.tar.gz, for the metadata that TF Serving does not report."""

import re
import sys
from functools import cache
from pathlib import Path

from inference_kit import __version__
from inference_kit.errors import UsageError
from inference_kit.runtime import threads
from inference_kit.tensors.signature import Signature
from inference_kit.tfs.saved_model.layout import find_models
from inference_kit.tfs.saved_model.reader import add_graph_analysis

_MULTI_MODEL_ROOT = Path("/opt/ml/models")


def list_model_names() -> list[str]:
    """Return the models in a single-model endpoint's archive; empty if it is not found."""
    return list(find_script_models())


def find_script_models() -> dict[str, dict[int, Path]]:
    """Return the version directories of each model in the archive that holds the script."""
    return _find_script_models(tuple(sys.path))


def analyze_signatures(
    name: str, is_multi_model: bool, signatures: dict[str, Signature], version: int
) -> dict[str, Signature]:
    """Add the details that only the graph contains, such as the features of a tf.Example."""
    if is_multi_model:
        root = _find_archive_root(name)
        _check_bundled_version(root)
        versions = next(iter(find_models(root).values()), {}) if root.is_dir() else {}
    else:
        versions = find_script_models().get(name, {})
    if version not in versions:
        return signatures
    return threads.run_blocking(add_graph_analysis, signatures, versions[version])


@cache
def _find_script_models(search_path: tuple[str, ...]) -> dict[str, dict[int, Path]]:
    # The container adds the archive's code/ directory to sys.path.
    for directory in map(Path, search_path):
        if directory.name == "code" and (directory / "inference.py").is_file():
            return find_models(directory.parent)
    return {}


def _find_archive_root(name: str) -> Path:
    # sys.path has each archive's NAME/model/code/lib, which `serve` keeps outside /opt/ml.
    for directory in map(Path, reversed(sys.path)):
        if directory.parts[-4:] == (name, "model", "code", "lib"):
            return directory.parents[1]
    return _MULTI_MODEL_ROOT / name / "model"


def _check_bundled_version(root: Path) -> None:
    """All models share the first imported inference_kit, which cannot run newer scripts."""
    init_path = root / "code/lib/inference_kit/__init__.py"
    match = init_path.is_file() and re.search(r'__version__ = "(.*)"', init_path.read_text("utf-8"))
    if match and _parse_version(match[1]) > _parse_version(__version__):
        raise UsageError(
            f"This model's archive bundles inference-kit {match[1]}, but another model loaded "
            f"{__version__} first, and a multi-model endpoint shares one copy. Package all its "
            "models with one version."
        )


def _parse_version(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)]
