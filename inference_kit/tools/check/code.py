"""The container's rules for code/: the handler, its imports and the bundled packages."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from inference_kit.errors import UsageError, format_names
from inference_kit.tools.archive.script import find_module_file
from inference_kit.tools.check.finding import Finding
from inference_kit.tools.check.handler import check_handler
from inference_kit.tools.check.imports import (
    PACKAGE_COMMAND,
    check_imports,
    format_archive_path,
    is_importable,
)
from inference_kit.tools.check.layout import is_multi_model
from inference_kit.tools.dependencies import installed, kit, requirements
from inference_kit.tools.files import read_text
from inference_kit.tools.targets import Target

# Standard modules that the container's server imports after code/ is on sys.path.
_SERVER_IMPORTS = """
    argparse base64 calendar copy datetime email http inspect json logging pickle platform queue
    random select signal socket ssl string subprocess tempfile token tokenize typing urllib uuid
"""


def check_code(
    root: Path, target: Target, env: Mapping[str, str] | None = None
) -> Iterator[Finding]:
    code_directory, multi_model = root / "code", is_multi_model(env or {})
    lib_directory, requirements_path = code_directory / "lib", code_directory / requirements.FILE
    try:
        lines = requirements.split_lines(read_text(requirements_path))
    except OSError:
        lines = []
    except UsageError:  # pip also reads UTF-16
        lines = ["(unknown)"]
    pip_requirements = [] if lib_directory.exists() or multi_model else lines
    if pip_requirements:
        yield Finding(
            "needs-network",
            "pip installs requirements.txt at every start, which fails under network isolation.",
            f"{PACKAGE_COMMAND} bundles the requirements as wheels.",
            is_fault=False,
        )
    elif lines:
        yield _describe_skipped_requirements(lines, lib_directory, target)
    python_path = [lib_directory] if multi_model else [code_directory, lib_directory]
    yield from _check_shadowed_modules(python_path, target)
    yield from _check_binary_compatibility(lib_directory, target)
    if (code_directory / "inference.py").is_file():
        yield from check_imports(code_directory, python_path, target, pip_requirements)
        yield from _check_kit_wheels(python_path, target, pip_requirements)
        yield from check_handler(root)


def _describe_skipped_requirements(
    lines: list[str], lib_directory: Path, target: Target
) -> Finding:
    pins = {name: pin[2:] for name, pin in target.packages.items() if pin.startswith("==")}
    versions = pins | installed.read_versions(lib_directory)
    unpinned_names = target.packages.keys() - pins.keys()
    unmet_lines = [
        line
        for line in lines
        if line not in unpinned_names and not requirements.is_satisfied(line, versions)
    ]
    reason = "code/lib exists" if lib_directory.exists() else "this is a multi-model endpoint"
    details = f" Not installed: {format_names(unmet_lines, 8)}." if unmet_lines else ""
    return Finding(
        "hidden-requirements",
        f"The container skips requirements.txt, because {reason}.{details}",
        f"Install the packages in code/lib and remove the file, as {PACKAGE_COMMAND} does.",
        is_fault=bool(unmet_lines),
    )


def _check_kit_wheels(
    python_path: list[Path], target: Target, pip_requirements: list[str]
) -> Iterator[Finding]:
    """The kit imports most of its dependencies lazily, so starting it does not reveal these."""
    candidates = (directory / kit.NAME for directory in python_path)
    if (kit_directory := next(filter(Path.is_dir, candidates), None)) is None:
        return
    source = b"\n".join(path.read_bytes() for path in kit_directory.rglob("*.py"))
    available_names = {*target.packages, *requirements.get_names(pip_requirements)}
    missing_names = [
        name
        for name, module in kit.get_required_modules().items()
        if re.search(rf"(import|from) {module}\b".encode(), source)
        and name not in available_names
        and not any(is_importable(directory, module) for directory in python_path)
    ]
    if missing_names:
        may_be_transitive = pip_requirements and {*missing_names} <= {"numpy", "pillow"}
        yield Finding(
            "missing-wheel",
            f"The kit needs {format_names(missing_names)}, which neither the archive nor {target} "
            "has.",
            f"Run {PACKAGE_COMMAND}, which bundles the kit's wheels.",
            is_fault=not may_be_transitive,
        )


def _check_shadowed_modules(python_path: list[Path], target: Target) -> Iterator[Finding]:
    distributions = dict.fromkeys(_SERVER_IMPORTS.split(), "Python") | target.modules
    for directory in python_path:
        for module, distribution in sorted(distributions.items()):
            if (path := find_module_file(directory, module)) is not None:
                name = format_archive_path(path.parent if path.name == "__init__.py" else path)
                yield Finding(
                    "shadowed-package",
                    f"{name} shadows the image's {module} ({distribution}), also for the "
                    "container's server.",
                    "Remove it, or rename it if it is your module.",
                )


def _check_binary_compatibility(lib_directory: Path, target: Target) -> Iterator[Finding]:
    wheels = installed.find_incompatible_wheels(lib_directory, installed.get_image_tags(target))
    incompatible = [f"{name}-{version} ({tag})" for name, version, tag in wheels]
    suffix = f".cpython-{target.python.replace('.', '')}-{target.machine}-linux-gnu.so"
    if not incompatible:  # extension modules may have been copied without their dist-info
        for path in sorted(lib_directory.rglob("*")):
            match = re.fullmatch(r"([^.]+)\.(cpython-\d+.*\.so|.*\bpyd)", path.name)
            if match and not path.with_name(match[1] + suffix).exists():
                incompatible.append(path.relative_to(lib_directory).as_posix())
    if incompatible:
        yield Finding(
            "foreign-wheel",
            f"code/lib contains binaries that {target} cannot load: "
            f"{format_names(incompatible, 8)}.",
            f"List them in requirements.txt instead, and run {PACKAGE_COMMAND} with --image and "
            "--arch; or use the image that they were built for.",
        )
