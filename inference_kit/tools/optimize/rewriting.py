"""Rewrites a SavedModel in a child process, which isolates TensorFlow's logs and memory."""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from inference_kit.errors import KitError
from inference_kit.tfs.saved_model.layout import GRAPH_FILE
from inference_kit.tfs.saved_model.reader import read_signatures
from inference_kit.tools import model_records

_MAX_MODEL_BYTES = 1_500_000_000  # a frozen graph is one protobuf message, limited to 2 GiB


class RewriteError(KitError):
    """The message is a clause that gives the reason."""


def rewrite_model(directory: Path, bfloat16: bool = False) -> list[str]:
    """Freeze the SavedModel in `directory`, or raise RewriteError and leave it unchanged.

    Files are replaced or unlinked, never written, so `directory` may consist of hard links.
    With `bfloat16`, return one line per output that describes its deviation from float32.
    """
    model_paths = [directory / GRAPH_FILE, *directory.glob("variables/*")]
    if (model_bytes := sum(path.stat().st_size for path in model_paths)) > _MAX_MODEL_BYTES:
        raise RewriteError(f"it has {model_bytes:,} bytes, and the limit is {_MAX_MODEL_BYTES:,}")
    signatures = read_signatures(directory)
    if not all(signature.is_stateless for signature in signatures.values()):
        raise RewriteError("it has state, side effects or random operations")
    if find_spec("tensorflow") is None:
        raise RewriteError("freezing needs TensorFlow, which inference-kit[local] installs")
    valid_records = model_records.read_valid_records(directory)
    with tempfile.TemporaryDirectory(dir=directory.parent) as name:
        output_directory = Path(name)
        dtype = "bfloat16" if bfloat16 else "float32"
        process = subprocess.run(
            [sys.executable, "-m", __package__, directory, output_directory, dtype],
            env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "TF_ENABLE_ONEDNN_OPTS": "1"},
            capture_output=True,
            text=True,
            errors="replace",
        )
        if process.returncode:
            reason = process.stdout.strip() or f"TensorFlow exited with code {process.returncode}"
            raise RewriteError(reason[-300:])
        if _read_schemas(output_directory) != _read_schemas(directory):
            raise RewriteError("the frozen graph does not expose the same input schema")
        (output_directory / GRAPH_FILE).replace(directory / GRAPH_FILE)
    shutil.rmtree(directory / "variables", ignore_errors=True)
    (directory / "fingerprint.pb").unlink(missing_ok=True)
    if bfloat16 and model_records.REFERENCE_RECORD in valid_records:
        del valid_records[model_records.REFERENCE_RECORD]
        (directory / model_records.REFERENCE_RECORD).unlink()  # its tolerance is that of float32
    for record_name, record in valid_records.items():
        model_records.write_record(directory, record_name, record)
    return process.stdout.splitlines()


def _read_schemas(directory: Path) -> dict[str, object]:
    """Return what the graph defines of each signature, without what records add to it."""
    return {
        name: (value.inputs, value.outputs, value.example_input, value.features, value.composites)
        for name, value in read_signatures(directory).items()
    }
