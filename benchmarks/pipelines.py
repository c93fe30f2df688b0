"""Times Hugging Face models through the endpoint, beside their own pipelines in PyTorch.

Usage: python -m benchmarks.pipelines DIRECTORY... [--archives DIR] [--container LAUNCHER]

The endpoint's time is a client's, over HTTP with JSON. The pipeline's has no server in it. They
run one after the other, on the same rows, and their predictions are compared.
"""

import argparse
import base64
import io
import json
import os
import pickle
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from inference_kit.tools.export.huggingface import configs, tasks

ROW_COUNT = 32
BATCH_SIZES = (1, 8, 32)  # the pipeline gets whichever is fastest
SENTENCES = [
    "Maria Silva opened the new library in Lisbon on Monday.",
    "The plot is thin, and the jokes fall flat.",
    "Siemens and Airbus agreed to share a research centre near Toulouse.",
    "It rained.",
    "A warm, patient film that rewards anyone who stays to the end.",
    "About 3.7 million people live in Berlin, the largest city in Germany.",
]


def generate_rows(task: str, images: Path | None) -> list:
    """Texts of 1 to 8 sentences, or images: the given ones, else 640x480 JPEGs of noise."""
    rng = random.Random(0)
    if task == tasks.IMAGE_CLASSIFIER:
        files = (
            [path.read_bytes() for path in sorted(images.iterdir())]
            if images
            else [_generate_jpeg()]
        )
        return [
            {"b64": base64.b64encode(files[index % len(files)]).decode()}
            for index in range(ROW_COUNT)
        ]
    texts = [" ".join(rng.choices(SENTENCES, k=1 + index * 5 % 8)) for index in range(ROW_COUNT)]
    if task == tasks.RERANKER:
        return [{"query": "How many people live in Berlin?", "passage": text} for text in texts]
    return texts


def _generate_jpeg() -> bytes:
    file, noise = io.BytesIO(), np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8)
    Image.fromarray(noise).resize((640, 480)).save(file, "JPEG", quality=90)
    return file.getvalue()


def measure_median_ms(call: Callable[[], object], runs: int) -> float:
    seconds = []
    for _ in range(runs):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds)


def time_pipeline(directory: str, path: str) -> None:
    """Run in the exporter's PyTorch environment. `path` holds the arguments, then the result."""
    from inference_kit.tools.export.programs.pipelines import ReferencePipeline

    reference, (cases, run_count) = (
        ReferencePipeline(directory),
        pickle.loads(Path(path).read_bytes()),
    )

    def measure_requests(requests: list[list], batch_size: int) -> float:
        def predict_all() -> list:
            return [reference.predict_rows(rows, batch_size) for rows in requests]

        return measure_median_ms(predict_all, run_count) / len(requests)

    predictions = json.loads(json.dumps(reference.predict_rows(cases[-1][0]), default=float))
    milliseconds = [
        min(measure_requests(requests, size) for size in BATCH_SIZES if size <= len(requests[0]))
        for requests in cases
    ]
    Path(path).write_bytes(pickle.dumps((milliseconds, predictions)))


def measure_pipeline(directory: Path, cases: list[list[list]], run_count: int) -> tuple[list, list]:
    """Return the pipeline's ms per request for each case, which is a list of requests.

    Also return its predictions for the first request of the last case.
    """
    from inference_kit.tools.export import environments

    program = "import sys, benchmarks.pipelines as b; b.time_pipeline(*sys.argv[1:])"
    python = environments.ensure_environment(environments.PYTORCH, print)
    with tempfile.TemporaryDirectory() as temporary_directory:
        exchange = Path(temporary_directory, "exchange")
        exchange.write_bytes(pickle.dumps((cases, run_count)))
        subprocess.run(
            [python, "-c", program, directory.resolve(), exchange],
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            cwd=Path(__file__).parents[1],
            check=True,
            stdout=sys.stderr,
        )
        return pickle.loads(exchange.read_bytes())


def measure_model(
    directory: Path, archive: Path, args: argparse.Namespace, temporary_directory: Path
) -> str:
    from benchmarks.stack import Stack
    from inference_kit import Client
    from inference_kit.tools.archive.staging import stage_model
    from inference_kit.tools.check.reference import find_prediction_mismatches
    from inference_kit.tools.environment import build_local_environment

    task = tasks.detect_task(configs.ModelConfigs(directory))
    rows = generate_rows(task, args.images)
    cases = [[rows[:1]] * 5, [rows]]
    (pipeline_one, pipeline_many), expected = measure_pipeline(directory, cases, args.runs)
    with (
        stage_model(archive) as root,
        Stack(temporary_directory, args.container, {}).serve_directory(
            root, build_local_environment({}, root=root)
        ) as served,
    ):
        client = Client(f"http://127.0.0.1:{served.port}")
        first, full_body = (json.dumps({"instances": item}).encode() for item in (rows[:1], rows))
        predictions = json.loads(client.invoke(full_body, "application/json").body)["predictions"]
        one = measure_median_ms(lambda: client.invoke(first, "application/json"), 5 * args.runs)
        many = measure_median_ms(lambda: client.invoke(full_body, "application/json"), args.runs)
    mismatches = list(
        find_prediction_mismatches(task, predictions, {"instances": rows, "answers": expected})
    )
    times = " | ".join(f"{ms:.0f}" for ms in (one, pipeline_one, many, pipeline_many))
    return f"| {directory.name} | {times} | {ROW_COUNT - len(mismatches)} of {ROW_COUNT} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", metavar="DIRECTORY", type=Path, nargs="+")
    parser.add_argument("--archives", type=Path, help="where NAME.tar.gz is kept, or is built")
    parser.add_argument("--images", type=Path, help="a directory of photos")
    parser.add_argument("--container", metavar="LAUNCHER", help="as for benchmarks.run")
    parser.add_argument("--runs", type=int, default=3, help="of which the median is shown")
    args = parser.parse_args()
    print(f"| Model | 1 row, ms | pipeline | {ROW_COUNT} rows, ms | pipeline | Equal predictions |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for directory in (item.resolve() for item in args.directories):
            archive = Path(args.archives or temporary_directory, f"{directory.name}.tar.gz")
            if not archive.exists():
                package = [sys.executable, "-m", "inference_kit.tools", "package"]
                subprocess.run([*package, directory, "-o", archive], check=True, stdout=sys.stderr)
            print(measure_model(directory, archive, args, Path(temporary_directory)), flush=True)


if __name__ == "__main__":
    main()
