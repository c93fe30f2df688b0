"""Collects the files of an archive: the model, its script, the kit and their wheels."""

import json
from pathlib import Path

from packaging.utils import canonicalize_name

from inference_kit import __version__
from inference_kit.errors import UsageError, format_names
from inference_kit.tools.archive.code_files import SITECUSTOMIZE
from inference_kit.tools.archive.selection import select_user_files
from inference_kit.tools.archive.sources import Source
from inference_kit.tools.codegen.render import SCRIPT_NAME, render_script
from inference_kit.tools.codegen.settings import ScriptSettings
from inference_kit.tools.dependencies import installed, kit, requirements, wheels
from inference_kit.tools.export.environments import NoteCallback
from inference_kit.tools.files import Files, list_files
from inference_kit.tools.targets import MANIFEST, Target


def collect_archive_files(
    source: Source,
    settings: ScriptSettings,
    target: Target | None,
    work_directory: Path,
    note: NoteCallback,
    archive: Path | None = None,
) -> Files:
    """Return the archive's files by member name. New files are created in `work_directory`.

    `archive` is the output path, if one will be written; it enables the screening for secrets.
    """
    code = settings.code or source.code
    if code is None or (not settings.code and not (code / SCRIPT_NAME).exists()):
        generated, required = _generate_script(source, settings, work_directory / "script", note)
    else:
        _validate_code_directory(code, settings)
        generated, required = {}, []
    code = code and code.resolve()
    files = select_user_files(source, code, settings.include, note, archive)
    files |= {f"code/{name}": path for name, path in generated.items()}
    required += kit.REQUIREMENTS
    if settings.parquet:
        required.append(
            kit.PARQUET_REQUIREMENT if target and "numpy" in target.packages else "pyarrow"
        )
    replaced: set[str] = set()
    if code:
        replaced, pins = _find_replaced_wheels(code, target)
        required += pins
        obsolete_files = installed.list_distribution_files(code / "lib", replaced)
        files = {name: path for name, path in files.items() if path not in obsolete_files}
    if replaced:
        note(
            f"Replacing {format_names(sorted(replaced))} in code/lib, to match this kit and the "
            "image."
        )
    if f"code/{SITECUSTOMIZE}" in files:
        note(f"Keeping your code/{SITECUSTOMIZE}. The kit's limits malloc arenas to save memory.")
    (lib := work_directory / "lib").mkdir()
    wheels.install_wheels(code, required, target, lib, note, replaced)
    bundled = {"sitecustomize.py": kit.get_template_path("sitecustomize")} | list_files(
        lib, include_hidden=True
    )
    bundled |= kit.list_bundled_files(kit.uses_client_modules([*files.values(), *bundled.values()]))
    files = {f"code/lib/{name}": path for name, path in bundled.items()} | files
    if target:
        files[MANIFEST] = write_manifest(target, work_directory)
    return files


def write_manifest(
    target: Target, work_directory: Path, extra_fields: dict[str, str] | None = None
) -> Path:
    """Write the file that records an archive's image and kit version, and return its path."""
    fields = {"image": target.version, "arch": target.arch, "inference_kit": __version__}
    path = work_directory / "manifest.json"
    path.write_text(json.dumps(fields | (extra_fields or {})) + "\n", newline="\n")
    return path


def _find_replaced_wheels(code: Path, target: Target | None) -> tuple[set[str], list[str]]:
    """Return the distributions to remove from code/lib, and the pins that reinstall them.

    These are wheels that are too old for this kit and, in a lib/ that `package` built for another
    image, wheels that `target` cannot load or already has.
    """
    lib = code / "lib"
    replaced = installed.find_outdated(lib, kit.REQUIREMENTS)
    if not (target and (lib / Path(MANIFEST).name).is_file()):
        return replaced, []
    versions = installed.read_versions(lib)
    replaced |= versions.keys() & target.packages.keys()
    wheels_by_name = installed.find_incompatible_wheels(lib, installed.get_image_tags(target))
    foreign: set[str] = {canonicalize_name(name) for name, _, _ in wheels_by_name}
    # An archive has no requirements.txt, so the installed versions are the only specification.
    pinned = foreign - replaced - set(requirements.get_names(kit.REQUIREMENTS))
    return replaced | foreign, [f"{name}=={versions[name]}" for name in sorted(pinned)]


def _generate_script(
    source: Source, settings: ScriptSettings, directory: Path, note: NoteCallback
) -> tuple[Files, list[str]]:
    rendered = render_script(source.models, settings, source.root)
    directory.mkdir()
    for name, content in rendered.files.items():
        (directory / name).write_bytes(content)
    for message in rendered.notes:
        note(message)
    return list_files(directory), list(rendered.requirements)


def _validate_code_directory(code: Path, settings: ScriptSettings) -> None:
    if not code.is_dir():
        raise UsageError(f"--code must be the directory that contains {SCRIPT_NAME}, got {code}.")
    if not (code / SCRIPT_NAME).is_file():
        raise UsageError(
            f"{code} has no {SCRIPT_NAME}, the only name that the container imports. Rename your "
            "script, or create one with `inference-kit generate`."
        )
    if settings.has_generator_flags:
        raise UsageError(
            "Flags such as --pixels configure a generated script, and there is a script already. "
            f"Set the option in its {SCRIPT_NAME}, or run `inference-kit generate` with these "
            "flags and pass the new directory as --code."
        )
