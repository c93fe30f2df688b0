"""Loads safetensors checkpoints as numpy arrays."""

from pathlib import Path
from typing import Any

from inference_kit.tools.export.huggingface.configs import SAFETENSORS, read_json


def load_safetensors(directory: Path) -> dict[str, Any]:
    """Return all weights in `directory`. Import TensorFlow first: it registers bfloat16."""
    from safetensors.numpy import load_file

    single_file, index = (directory / name for name in SAFETENSORS)
    if single_file.is_file():
        return dict(load_file(single_file))
    shards = sorted(set(read_json(index)["weight_map"].values()))
    return {name: array for shard in shards for name, array in load_file(directory / shard).items()}
