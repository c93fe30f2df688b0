"""The container's rules for the locations of models and code in an archive."""

from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from inference_kit.errors import format_names, format_value
from inference_kit.tfs.saved_model.layout import (
    GRAPH_FILE,
    find_models,
    find_saved_models,
    is_version,
)
from inference_kit.tools.archive import sources
from inference_kit.tools.archive.sample import DEFAULT_MODEL_VARIABLE
from inference_kit.tools.archive.script import read_script
from inference_kit.tools.check.finding import Finding

REPACKAGE_COMMAND = "`inference-kit package ARCHIVE -o fixed.tar.gz`"


def is_multi_model(env: Mapping[str, str]) -> bool:
    return env.get("SAGEMAKER_MULTI_MODEL", "").lower() == "true"


def find_served_directories(root: Path) -> dict[Path, str]:
    """Map each SavedModel in a version directory to its path in the archive."""
    return {
        directory: directory.relative_to(root).as_posix()
        for directory in find_saved_models(root)
        if directory != root and is_version(directory.name)
    }


def check_layout(root: Path, env: Mapping[str, str]) -> Iterator[Finding]:
    directories, served = list(find_saved_models(root)), find_served_directories(root)
    if not directories:
        yield Finding(
            "no-model", f"There is no {GRAPH_FILE}.", sources.get_missing_model_hint(root)
        )
    for directory in (directory for directory in directories if directory not in served):
        yield Finding(
            "no-version-folder",
            f"{format_value((directory / GRAPH_FILE).relative_to(root).as_posix())} is not in a "
            "numbered version directory, so the container does not find it.",
            f"Move the SavedModel into a directory named 1, or run {REPACKAGE_COMMAND}.",
            is_fault=not served,
        )
    for message in sources.find_name_conflicts([PurePosixPath(name) for name in served.values()]):
        problem, _, fix = message.rpartition(". ")
        yield Finding("model-names", f"In the archive, {problem}.", fix)
    for base_directory in sorted({directory.parent for directory in served}):
        for path in sorted(base_directory.iterdir()):
            if is_version(path.name) and path not in served:
                yield Finding(
                    "empty-version",
                    f"{format_value(path.relative_to(root).as_posix())} is named like a version "
                    f"and has no {GRAPH_FILE}, so the model fails to load.",
                    "Remove or rename it.",
                )
    yield from _check_script_location(root)
    if is_multi_model(env) and any(directory.parent != root for directory in served):
        yield Finding(
            "multi-model-layout",
            "A multi-model endpoint loads only version directories at the archive's root.",
            "Package each model's directory as a separate archive.",
        )
    elif served and not is_multi_model(env):
        yield from _check_default_model(root, env)


def _check_script_location(root: Path) -> Iterator[Finding]:
    if (root / "code/inference.py").is_file():
        return
    names = (path.relative_to(root).as_posix() for path in sorted(root.rglob("*.[pP][yY]")))
    scripts = [name for name in names if not name.startswith(("code/lib/", "."))]
    entry_points = [name for name in scripts if PurePosixPath(name).name.lower() == "inference.py"]
    if ignored_names := entry_points or [name for name in scripts if name.startswith("code/")]:
        yield Finding(
            "misplaced-code",
            "The container imports only code/inference.py, and ignores "
            f"{format_value(ignored_names[0])}.",
            "Move the script to code/inference.py, with code/ at the archive's root.",
        )
    elif (root / "code/lib").exists() or (root / "code/requirements.txt").exists():
        yield Finding(
            "no-script",
            "code/ has packages and no inference.py, which disables CSV and JSON Lines requests.",
            "Add a script (`inference-kit generate`), or remove code/.",
            is_fault=False,
        )


def _check_default_model(root: Path, env: Mapping[str, str]) -> Iterator[Finding]:
    models, script = find_models(root), read_script(root)
    script_model = script.options.get("model")
    for origin, name in (
        (DEFAULT_MODEL_VARIABLE, env.get(DEFAULT_MODEL_VARIABLE)),
        ("The script", script_model),
    ):
        if name is not None and name not in models:
            yield Finding(
                "default-model",
                f"{origin} selects the model {format_value(name)}, which is not in the archive.",
                f"Select one of {format_names(models)}. Versions at the root form the model "
                "'model'.",
            )
    if (
        len(models) > 1
        and DEFAULT_MODEL_VARIABLE not in env
        and not (script_model and script.has_kit_handler)
    ):
        result = "is rejected" if script.has_kit_handler else "is routed to an arbitrary one"
        yield Finding(
            "default-model",
            f"There are {len(models)} models and no default: a request that names none {result}.",
            f"Set {DEFAULT_MODEL_VARIABLE} on the endpoint (here: --env), or package with "
            "--model-name.",
            is_fault=not script.has_kit_handler,
        )
