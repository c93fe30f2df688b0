"""The graph optimizations that `package` applies by default."""

from collections.abc import Callable
from pathlib import Path, PurePosixPath

from inference_kit.tfs.saved_model.layout import GRAPH_FILE, is_version
from inference_kit.tfs.saved_model.reader import read_operation_names
from inference_kit.tfs.saved_model.records import read_independence_record
from inference_kit.tools import model_records
from inference_kit.tools.files import Files, list_files, stage_files
from inference_kit.tools.optimize.rewriting import RewriteError, rewrite_model

_CONVOLUTION_OPS = {"Conv2D", "DepthwiseConv2dNative"}
_BATCH_NORMALIZATION_OPS = {"Rsqrt", "FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"}
_MIN_WEIGHT_BYTES = 1 << 20  # a smaller model without batch normalization has nothing to gain


def prepare_models(
    files: Files,
    temporary_directory: Path,
    note: Callable[[str], object],
    optimize: bool = True,
    allow_random: bool = False,
) -> Files:
    """Return an archive's `files` with convolutional models frozen and stale records dropped.

    New files are written under `temporary_directory`; no file in `files` is modified.
    """
    graph_names = [name for name in files if _is_served_graph(PurePosixPath(name))]
    for index, graph_name in enumerate(graph_names):
        prefix, source = graph_name.removesuffix(GRAPH_FILE), files[graph_name].parent
        stale_records = model_records.find_stale_records(source)
        should_freeze = optimize and _should_freeze_model(source)
        if not (stale_records or should_freeze or allow_random):
            continue
        for record_name in stale_records:
            note(f"{model_records.describe_stale_record(prefix + record_name)} It was dropped.")
        model_files = {
            name.removeprefix(prefix): path
            for name, path in files.items()
            if name.startswith(prefix) and name.removeprefix(prefix) not in stale_records
        }
        stage_files(model_files, directory := temporary_directory / f"prepared-{index}")
        if allow_random:
            model_records.write_record(directory, model_records.RANDOM_OPS_RECORD, {})
        if should_freeze:
            _freeze_model(directory, prefix.rstrip("/"), note)
        files = {name: path for name, path in files.items() if not name.startswith(prefix)}
        files |= {
            prefix + name: path for name, path in list_files(directory, include_hidden=True).items()
        }
    return files


def _is_served_graph(path: PurePosixPath) -> bool:
    is_data_file = path.parts[0] == "code" or not {"assets", "assets.extra"}.isdisjoint(path.parts)
    return path.name == GRAPH_FILE and is_version(path.parent.name) and not is_data_file


def _should_freeze_model(directory: Path) -> bool:
    op_names = read_operation_names(directory)
    if op_names.isdisjoint(_CONVOLUTION_OPS) or op_names.isdisjoint({"VarHandleOp", "VariableV2"}):
        return False
    if read_independence_record(directory):  # an encoder: constants cost memory and gain nothing
        return False
    weight_bytes = sum(path.stat().st_size for path in directory.glob("variables/*"))
    has_batch_normalization = not op_names.isdisjoint(_BATCH_NORMALIZATION_OPS)
    return weight_bytes > 0 and (has_batch_normalization or weight_bytes >= _MIN_WEIGHT_BYTES)


def _freeze_model(directory: Path, name: str, note: Callable[[str], object]) -> None:
    try:
        rewrite_model(directory)
    except RewriteError as error:
        note(f"The model in {name!r} was not frozen, and is packaged as exported: {error}.")
    else:
        note(
            f"Froze the convolutional model in {name!r} and verified its outputs. The archive "
            "has no variables/ for further training; --no-optimize keeps them."
        )
