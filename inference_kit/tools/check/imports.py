"""Checks that a script parses, and that the container provides every module that it imports."""

import sys
from collections.abc import Iterator
from pathlib import Path

from packaging.utils import canonicalize_name

from inference_kit.errors import format_value
from inference_kit.tools.archive.script import (
    Import,
    find_imports,
    find_module_file,
    find_user_modules,
)
from inference_kit.tools.check.finding import Finding
from inference_kit.tools.check.image_language import is_in_standard_library, parse_for_image
from inference_kit.tools.dependencies import kit, requirements
from inference_kit.tools.targets import Target

_CONTAINER_MODULES = {"tfs_utils", "multi_model_utils"}
_NEVER_TRANSITIVE = {"tensorflow", kit.NAME, ""}  # no other requirement installs these
_DISTRIBUTIONS_BY_MODULE = {
    "PIL": ("pillow",),
    "cv2": ("opencv-python-headless", "opencv-python", "opencv-contrib-python"),
    "simdjson": ("pysimdjson",),
    "skimage": ("scikit-image",),
    "sklearn": ("scikit-learn",),
    "tensorflow": ("tensorflow", "tensorflow-cpu"),
}
# A script that imports one of these in a function is assumed to call that function.
_ESSENTIAL_MODULES = {*_DISTRIBUTIONS_BY_MODULE, "numpy", "pandas", "keras", kit.NAME}
PACKAGE_COMMAND = "`inference-kit package MODEL --code DIR`"


def check_imports(
    code_directory: Path, python_path: list[Path], target: Target, pip_requirements: list[str]
) -> Iterator[Finding]:
    """Follow inference.py's imports into the user's modules, but not into lib/."""
    pip_names = requirements.get_names(pip_requirements)
    script_path = code_directory / "inference.py"
    pending, visited, reported = [(script_path, True)], {script_path}, set()

    def is_available(module: str) -> bool:
        top_level = module.split(".")[0]
        distributions = _DISTRIBUTIONS_BY_MODULE.get(top_level, (canonicalize_name(top_level),))
        return (
            top_level in _CONTAINER_MODULES
            or is_in_standard_library(module, target)
            or any(f"{module}.".startswith(f"{name}.") for name in target.modules)
            or any(is_importable(directory, top_level) for directory in python_path)
            or any(name in pip_names for name in distributions)
        )

    while pending:
        path, is_imported_at_startup = pending.pop(0)
        try:
            tree = parse_for_image(path, target)
        except (SyntaxError, ValueError) as error:
            problem = f"{format_archive_path(path)} does not parse: {error}."
            fix = f"Correct it for the image's Python {target.python}."
            yield Finding("syntax", problem, fix, is_imported_at_startup)
            continue
        package = ".".join(path.relative_to(code_directory).parts[:-1])
        for imported in _add_implied_imports(find_imports(tree, package, is_imported_at_startup)):
            if code_directory in python_path:
                new_paths = sorted({*find_user_modules(code_directory, imported.module)} - visited)
                visited.update(new_paths)
                pending += [(new_path, imported.is_unconditional) for new_path in new_paths]
            top_level = imported.module.split(".")[0]
            if (top_level, True) in reported or is_available(imported.module):
                continue
            # The transitive dependencies of what pip installs are unknown here.
            is_fault = (imported.is_unconditional or top_level in _ESSENTIAL_MODULES) and (
                not pip_requirements
                or top_level in _NEVER_TRANSITIVE
                or top_level in sys.stdlib_module_names
            )
            if (top_level, is_fault) not in reported:
                reported.add((top_level, is_fault))
                name, fix = _describe_missing_import(imported.module, code_directory, target)
                location = f"{format_archive_path(path)}, line {imported.line}"
                problem = f"{location}, needs {name}, which {target} lacks."
                yield Finding("missing-import", problem, fix, is_fault)


def is_importable(directory: Path, top_level: str) -> bool:
    if not top_level:
        return False
    is_compiled = (
        any(directory.glob(f"{top_level}.*so")) or (directory / f"{top_level}.pyc").exists()
    )
    return (
        is_compiled
        or (directory / top_level).is_dir()
        or bool(find_module_file(directory, top_level))
    )


def format_archive_path(path: Path) -> str:
    """Quote `path` from its last `code` component on."""
    start_index = len(path.parts) - 1 - path.parts[::-1].index("code")
    return format_value("/".join(path.parts[start_index:]))


def _add_implied_imports(direct_imports: Iterator[Import]) -> Iterator[Import]:
    for imported in direct_imports:
        yield imported
        if imported.module.split(".")[0] == "tensorflow_serving":
            yield Import("tensorflow", imported.line, imported.is_unconditional)


def _describe_missing_import(module: str, code_directory: Path, target: Target) -> tuple[str, str]:
    """Return the missing name and the fix."""
    top_level = module.split(".")[0]
    if top_level in sys.stdlib_module_names:
        name = module if is_in_standard_library(top_level, target) else top_level
        return name, f"Use the standard library of Python {target.python}, or a backport."
    if top_level in ("tensorflow", "keras"):
        fix = "The kit calls the model without TensorFlow: see `inference-kit generate`."
    elif top_level == kit.NAME:
        fix = f"Run {PACKAGE_COMMAND}, which bundles the kit."
    elif not top_level:
        fix = "inference.py is not in a package: use an absolute import."
    elif is_importable(code_directory, top_level):
        fix = "A multi-model endpoint has only code/lib on sys.path: move the module there."
    else:
        distribution = _DISTRIBUTIONS_BY_MODULE.get(top_level, (top_level,))[0]
        fix = f"Add {distribution} to requirements.txt, and run {PACKAGE_COMMAND}."
    return top_level or module, fix
