"""From a Keras model to a local endpoint, timed beside the JSON path. Works in build/demo."""

import io
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from inference_kit.codecs import media, npy
from inference_kit.tools.archive.staging import stage_model
from inference_kit.tools.bench.formats import start_with_json_baseline
from inference_kit.tools.bench.timing import RawRequest, measure_interleaved
from inference_kit.tools.environment import build_local_environment

COLOURS = ["red", "green", "blue"]


def export_model(directory: str) -> None:
    """A small convolutional network that learns to name an image's main colour."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import keras

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((None, None, 3), name="image"),
            keras.layers.Resizing(32, 32),
            keras.layers.Conv2D(16, 3, activation="relu"),
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.Dense(len(COLOURS), activation="softmax"),
        ]
    )
    rng = np.random.default_rng(0)
    images = rng.random((512, 1, 1, 3)) * rng.random((512, 32, 32, 3))
    model.compile(keras.optimizers.Adam(0.03), "sparse_categorical_crossentropy")
    model.fit(images, images.mean((1, 2)).argmax(1), epochs=5, verbose=0)
    model.export(directory, verbose=False)


def run_command(line: str) -> None:
    print(f"\n$ inference-kit {line}", flush=True)
    subprocess.run([sys.executable, "-m", "inference_kit.tools", *shlex.split(line)], check=True)


def main(directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    os.chdir(directory)
    print("Training and exporting a Keras model ...", flush=True)
    export_model("colours/1")
    Path("labels.txt").write_text("\n".join(COLOURS))
    run_command("generate colours -o code --labels labels.txt --top-k 2 --pixels 0-1")
    run_command("package colours -o model.tar.gz --code code")

    rng, jpeg = np.random.default_rng(1), io.BytesIO()
    Image.fromarray((rng.random((480, 640, 3)) * (250, 90, 60)).astype("u1")).save(jpeg, "JPEG")
    frame = npy.write_array((rng.random((1, 633, 1333, 3)) * (0.2, 0.4, 0.9)).astype("f2"))
    print("\nServing model.tar.gz ...", flush=True)
    env = build_local_environment({})
    with (
        stage_model(Path("model.tar.gz")) as root,
        start_with_json_baseline(root, env) as (endpoint, json_port),
    ):
        print(endpoint.description, end="\n\n", flush=True)
        posts = {
            "A red JPEG": RawRequest(endpoint.port, jpeg.getvalue(), media.IMAGE),
            "A blue float16 frame": RawRequest(endpoint.port, frame, media.NPY),
            "The frame, JSON path": RawRequest(json_port, frame, media.NPY),
        }
        responses = {name: b"".join(post.send().split()).decode() for name, post in posts.items()}
        times = measure_interleaved(
            {name: post.send for name, post in posts.items()}, 1, round_count=3
        )
    for name, response in responses.items():
        print(f"{name:21}{times[name].median:8.1f} ms  {response}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo"))
