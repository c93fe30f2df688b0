"""Exports the benchmarks' models. Usage: python -m benchmarks.models OUT_DIR [NAME...]

The Keras models have random weights, which take as long as trained ones.
"""

import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

HUB_MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert_sst2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}


def export_models(directory: Path, names: Iterable[str]) -> dict[str, Path]:
    """Return each model's base directory under `directory`, after exporting the missing ones."""
    paths = {name: directory / name for name in names}
    if missing := [name for name, path in paths.items() if not path.exists()]:
        print(f"Exporting {', '.join(missing)} into {directory} ...", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "benchmarks.models", directory, *missing], check=True)
    return paths


def get_source_path(directory: Path, name: str) -> Path:
    """Return what a user would pass to `package`: the download, or else the SavedModel."""
    return directory / "hub" / name if name in HUB_MODELS else directory / name


def trace_hub_model(name: str, source: Path, output_directory: Path) -> None:
    """Export Transformers' own TensorFlow classes, as a user without the kit would."""
    from huggingface_hub import snapshot_download

    from inference_kit.tools.export import transformers_export
    from inference_kit.tools.export.huggingface.configs import ModelConfigs

    if not source.exists():
        patterns = ["*.json", "*.txt", "model.safetensors"]
        snapshot_download(HUB_MODELS[name], local_dir=source, allow_patterns=patterns)
    transformers_export.export_model(
        ModelConfigs(source), output_directory, print, False, force_tracing=True
    )


def main(directory: Path, names: list[str]) -> None:
    from benchmarks.architectures import EXPORTS

    for name in names or EXPORTS:
        incomplete = directory / f".{name}.partial"
        if name in HUB_MODELS:
            trace_hub_model(name, get_source_path(directory, name), incomplete / "1")
        else:
            EXPORTS[name](str(incomplete / "1"))
        incomplete.rename(directory / name)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
