"""Selects the user's files for an archive: from MODEL, the script's directory and `--include`."""

from collections.abc import Collection, Sequence
from pathlib import Path

from inference_kit.errors import UsageError, format_names, format_value
from inference_kit.tools.archive import code_files, includes, model_files, screening, script
from inference_kit.tools.archive.code_files import exclude_paths
from inference_kit.tools.archive.sources import CODE, Source
from inference_kit.tools.export.environments import NoteCallback
from inference_kit.tools.files import Files, list_files


def select_user_files(
    source: Source,
    code: Path | None,
    include: Sequence[str],
    note: NoteCallback,
    archive: Path | None,
) -> Files:
    """Return the files by archive member name. With `archive`, raise if one looks like a secret."""
    included = includes.resolve_patterns(include, source, code)
    output_paths = [archive] if archive else []
    links = screening.find_external_links(code, included) if code and archive else {}
    literals = script.collect_string_literals(code) if code else set()
    served = model_files.list_served_files(source)
    # With `--code .`, the model is inside the script's directory, and must be packed only once.
    model_paths = [*served.values(), *([source.root] if code in source.root.parents else [])]
    candidates = (
        code_files.list_code_files(code, [*output_paths, *model_paths], links) if code else {}
    )
    is_archived_code = source.is_archive and code == source.code
    unused = [] if is_archived_code else code_files.find_training_files(candidates, literals)
    files = {f"{CODE}/{name}": path for name, path in candidates.items() if name not in unused}
    code_directories = [
        path for path in (code, source.code) if path and path not in source.root.parents
    ]
    if source.is_archive and source.code:  # its script may read any file of the archive
        remaining = exclude_paths(list_files(source.root), [*code_directories, *served.values()])
        files |= {source.get_member_name(path): path for path in remaining.values()}
    files |= exclude_paths(includes.list_included_files(included, source, code), output_paths)
    if archive:
        screened = files | model_files.filter_assets(served)
        reasons = links | screening.find_sensitive_files(screened, code, included)
        screening.reject_files(reasons, [*filter(None, [code]), source.root])
    files |= served

    unselected = model_files.list_unselected_files(source.root, {*files.values()})
    unselected = exclude_paths(unselected, [*output_paths, *code_directories])
    _reject_referenced_omissions(source, unselected, files, literals)
    if not code and "inference.py" in unselected:
        note("The inference.py in MODEL is not used. To use it, pass its directory as --code.")
    if omitted := [*unselected, *(name for name in unused if f"{CODE}/{name}" not in files)]:
        note(
            f"Omitted: {format_names(omitted, 8)}. If the script needs one, add it with --include."
        )
    return files


def _reject_referenced_omissions(
    source: Source, unselected: Files, files: Files, literals: Collection[str]
) -> None:
    """Raise if one of the script's string `literals` names an `unselected` file of MODEL."""
    selected_names = {path.name for path in files.values()}
    for name, path in unselected.items():
        container_path = f"/opt/ml/model/{source.get_member_name(path)}/"
        is_distinctive = bool(path.suffix) and path.name not in selected_names
        for literal in literals:
            matches_name = is_distinctive and f"/{literal}".endswith(f"/{path.name}")
            if matches_name or f"{literal}/".startswith(container_path):
                raise UsageError(
                    f"The script mentions {format_value(literal)}, but only the files that TF "
                    f"Serving reads are taken from MODEL. Add --include {name}, or move it to "
                    "--code."
                )
