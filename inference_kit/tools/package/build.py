"""Builds a model.tar.gz that starts on its image with no network access."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inference_kit.errors import UsageError
from inference_kit.tfs.saved_model.reader import read_signatures
from inference_kit.tools import targets
from inference_kit.tools.archive import sources, tarball
from inference_kit.tools.archive.contents import collect_archive_files
from inference_kit.tools.archive.script import read_script
from inference_kit.tools.check.code import check_code
from inference_kit.tools.check.finding import Finding
from inference_kit.tools.check.model import check_model
from inference_kit.tools.codegen.settings import ScriptSettings
from inference_kit.tools.export import convert
from inference_kit.tools.export.environments import NoteCallback
from inference_kit.tools.files import stage_files
from inference_kit.tools.model_records import REFERENCE_RECORD
from inference_kit.tools.optimize import prepare_models
from inference_kit.tools.package import stored_sample
from inference_kit.tools.package.imports import check_wheel_imports
from inference_kit.tools.package.no_script import collect_model_files
from inference_kit.tools.package.summary import format_size_summary
from inference_kit.tools.signatures.describe import has_float_image_input


@dataclass(frozen=True)
class PackageResult:
    target: targets.Target
    summary_lines: list[str]
    has_reference: bool  # the archive has a Hugging Face pipeline's predictions, for `check`


def build_archive(
    model: Path,
    archive: Path,
    settings: ScriptSettings,
    image: str | None,
    arch: str | None,
    note: NoteCallback,
    progress: Callable[[int], AbstractContextManager[Any]],
    sample_file: Path | None = None,
    check: bool = True,
    script: bool = True,
    *,
    optimize: bool = True,
    allow_random: bool = False,
    export_options: convert.ExportOptions = convert.DEFAULT_OPTIONS,
) -> PackageResult:
    """Write `archive`, unless `check` is true and a static rule finds a fault.

    `progress(total_bytes)` returns a context manager whose value has `update(byte_count)`.
    """
    validate_output_path(model, archive)
    if sample_file and not script:
        raise UsageError("--sample is stored beside the script, so it excludes --no-script.")
    if image and not (requested := targets.get_target(image, arch or "x86")).is_supported:
        raise UsageError(
            f"`package` no longer builds for {requested}. Omit --image to build for "
            f"{targets.get_target(None, requested.arch)}, which serves the same SavedModels."
        )
    with (
        sources.open_source(model, note=note, export_options=export_options) as source,
        tempfile.TemporaryDirectory(prefix="inference-kit-") as temporary_directory,
    ):
        target = _resolve_target(image, arch, source, note)

        def report_findings(findings: Iterable[Finding]) -> None:
            findings = list(findings)
            if check and (faults := [str(finding) for finding in findings if finding.is_fault]):
                raise UsageError("\n".join([f"The archive would not work on {target}:", *faults]))
            for finding in findings:
                note(str(finding))

        version_names = {directory: str(path) for directory, path in source.archive_paths.items()}
        report_findings(
            finding
            for directory, name in version_names.items()
            for finding in check_model(directory, name, target, allow_random)
        )
        work_directory, root = Path(temporary_directory), Path(temporary_directory, "root")
        if script:
            files = collect_archive_files(source, settings, target, work_directory, note, archive)
        else:
            files = collect_model_files(source, settings, target, work_directory, note)
        stage_files({name: path for name, path in files.items() if name.startswith("code/")}, root)
        report_findings([*check_code(root, target), *_check_pixel_scale(source, settings, root)])
        if script and check and (settings.code or source.code):
            report_findings(check_wheel_imports(root / "code", target, note))
        files = stored_sample.select_sample(files, sample_file, source, settings, note)
        files = prepare_models(files, work_directory, note, optimize, allow_random)
        files = stored_sample.record_sample(files, target, work_directory, note)
        with progress(sum(path.stat().st_size for path in files.values() if path.is_file())) as bar:
            tarball.write_archive(files, archive, bar.update)
        has_reference = any(name.endswith(REFERENCE_RECORD) for name in files)
        return PackageResult(
            target, format_size_summary(files, version_names.values()), has_reference
        )


def _resolve_target(
    image: str | None, arch: str | None, source: sources.Source, note: NoteCallback
) -> targets.Target:
    target = targets.resolve_target(image, arch, targets.read_archive_target(source.root))
    if not target.is_supported:
        previous, target = target, targets.get_target(None, target.arch)
        note(f"The archive was built for {previous}, which is unsupported. Building for {target}.")
    if warning := targets.get_end_of_patch_warning(target):
        note(warning)
    return target


def _check_pixel_scale(
    source: sources.Source, settings: ScriptSettings, root: Path
) -> Iterator[Finding]:
    options = read_script(root).options
    is_classifier = settings.template == "image-classifier" or settings.has_ranking_flags
    if not is_classifier or options.keys() & {"pixels", "preprocess"}:
        return
    versions = source.models.get(options.get("model", "")) or next(iter(source.models.values()))
    if any(map(has_float_image_input, read_signatures(versions[max(versions)]).values())):
        yield Finding(
            "no-pixels",
            "The model takes float pixels of unknown scale, so the classifier would reject every "
            "image.",
            "Pass --pixels with the scale that the model was trained on, such as 0-255, 0-1 or "
            "imagenet.",
        )


def validate_output_path(model: Path, archive: Path) -> None:
    if archive.is_dir():
        raise UsageError(f"{archive} is a directory. -o takes a file: {archive / 'model.tar.gz'}.")
    if archive.exists() and model.exists() and archive.samefile(model):
        raise UsageError(f"{archive} is the model being read. Pass another name to -o.")
    if archive.exists() and not archive.name.endswith((".tar.gz", ".tgz")):
        raise UsageError(f"{archive} exists and is not a .tar.gz. Pass another name to -o.")
