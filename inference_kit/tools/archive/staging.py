"""Stages a MODEL in a temporary directory with the container's layout, to run it locally."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from inference_kit.tfs.saved_model.layout import GRAPH_FILE
from inference_kit.tools.archive import sources, tarball
from inference_kit.tools.archive.contents import collect_archive_files
from inference_kit.tools.codegen.settings import ScriptSettings
from inference_kit.tools.export.convert import needs_export
from inference_kit.tools.export.environments import NoteCallback
from inference_kit.tools.files import stage_files
from inference_kit.tools.targets import NO_SCRIPT_MANIFEST, Target


@contextmanager
def stage_model(
    source: Path,
    settings: ScriptSettings | None = None,
    target: Target | None = None,
    note: NoteCallback = lambda text: None,
) -> Iterator[Path]:
    """Yield a temporary equivalent of /opt/ml/model. It is read-only: files may be hard links.

    An archive with a script, or from `package --no-script`, is unpacked unchanged. Anything else
    gets the files that `package` would add, with wheels for `target`. With no `target`, only the
    requirements that the current interpreter lacks are installed.
    """
    settings = settings or ScriptSettings()
    with tempfile.TemporaryDirectory(prefix="inference-kit-") as temporary_directory:
        work_directory = Path(temporary_directory).resolve()
        root = work_directory / "model"
        if source.is_file() and source.name != GRAPH_FILE and not needs_export(source):
            sources.reject_other_formats(source)
            tarball.unpack_archive(source, root)
            is_complete = (root / sources.CODE).is_dir() or (root / NO_SCRIPT_MANIFEST).is_file()
            if settings == ScriptSettings() and is_complete:
                yield root
                return
            context = sources.open_source(
                root.rename(work_directory / "unpacked"), display_path=source
            )
        else:
            context = sources.open_source(source, note=note)
        with context as model:
            stage_files(collect_archive_files(model, settings, target, work_directory, note), root)
        yield root
