"""Usage: python -m inference_kit.tools.optimize SAVED_MODEL OUTPUT_DIRECTORY float32|bfloat16"""

import sys
from pathlib import Path

from inference_kit.tfs.saved_model.layout import GRAPH_FILE
from inference_kit.tools.files import list_files, stage_files
from inference_kit.tools.optimize.freezing import freeze_graph
from inference_kit.tools.optimize.verification import verify_rewritten_model


def main(source: Path, destination: Path, bfloat16: bool) -> None:
    files = list_files(source, include_hidden=True)
    stage_files({name: files[name] for name in files if name.startswith("assets/")}, destination)
    (destination / GRAPH_FILE).write_bytes(freeze_graph(source, bfloat16))
    for line in verify_rewritten_model(source, destination, bfloat16):
        print(line)


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3] == "bfloat16")
    except Exception as error:  # TensorFlow's exceptions have no common base class
        print(str(getattr(error, "message", error)).strip().partition("\n")[0].rstrip("."))
        sys.exit(1)
