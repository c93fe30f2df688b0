"""The requests that are timed. `scale` multiplies each one's size."""

import base64
import io
import json
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from inference_kit.codecs import media, npy, npz, tfrecord
from inference_kit.tensors import examples, naming
from inference_kit.tensors.dtypes import DTYPES
from inference_kit.tensors.signature import Feature
from inference_kit.tools.bench.responses import parse_response_arrays
from inference_kit.tools.comparison import compare_outputs

# The kit's SIMD resize can differ from Pillow's by one level in a pixel.
IMAGE_TOLERANCE = 0.05


@dataclass(frozen=True)
class Workload:
    name: str
    model: str
    content_type: str
    body: Callable[[], bytes]
    accept: str = media.JSON
    target: float | None = 2  # against the faster of the other two scripts
    works_without_script: bool = False  # TF Serving's REST API takes the body as it is
    works_over_rest: bool = True  # REST can carry the model's dtypes
    tolerance: float = 1e-5  # relative and absolute, per element


def assert_equal_responses(workload: Workload, responses: dict[str, bytes]) -> None:
    """Stop the benchmark unless every arm's response has the same values as the first arm's."""
    first, *others = responses
    for arm in others:
        actual, expected = (
            parse_response_arrays(responses[arm]),
            parse_response_arrays(responses[first]),
        )
        mismatch = compare_outputs(actual, expected, workload.tolerance, workload.tolerance)
        assert not mismatch, f"{workload.name}: {arm} and {first} disagree: {mismatch}"


def generate_jpeg(width: int, height: int, seed: int = 0) -> bytes:
    """Return a JPEG with detail at every scale, which compresses as a photograph does."""
    rng = np.random.default_rng(seed)
    scene = np.full((height, width, 3), 128, "f4")
    for cell, colour, light in [(256, 40, 40), (64, 10, 25), (16, 4, 12), (4, 0, 7), (2, 0, 4)]:
        shape = (height // cell + 2, width // cell + 2)
        noise = rng.normal(0, colour, (*shape, 3)) + rng.normal(128, light, (*shape, 1))
        layer = Image.fromarray(noise.clip(0, 255).astype("u1")).resize((width, height))
        scene += np.asarray(layer, "f4") - 128
    stream = io.BytesIO()
    Image.fromarray(scene.clip(0, 255).astype("u1")).save(stream, "JPEG", quality=90)
    return stream.getvalue()


def build_workloads(scale: float = 1) -> list[Workload]:
    rng = np.random.default_rng(0)

    def scale_count(size: int) -> int:
        return max(1, round(size * scale))

    def scale_side(size: int) -> int:
        return round(size * scale**0.5)

    def generate_floats(*shape: int) -> np.ndarray:
        return rng.random(shape, "f4")

    def to_json(rows: object) -> bytes:
        return json.dumps({"instances": rows}).encode()

    def to_json_lines(rows: list) -> bytes:
        return "\n".join(map(json.dumps, rows)).encode()

    def to_csv(table: np.ndarray) -> bytes:
        return "\n".join(",".join(map(str, row)) for row in table).encode()

    def generate_tokens() -> bytes:
        ids = rng.integers(0, 30_000, (scale_count(8), 128), "i4")
        masks = {"attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return npz.write_arrays({"input_ids": ids, **masks})

    def generate_bitmap() -> bytes:
        return npy.write_array(rng.integers(0, 256, (1, scale_side(512), scale_side(512), 3), "u1"))

    def generate_named_rows() -> bytes:
        rows = rng.integers(0, 200, (scale_count(5000), 8)).tolist()
        return to_json(
            [{"time": [r[0] / 7], "os": r[1:2], "browser": r[2:3], "actions": r[3:]} for r in rows]
        )

    def generate_sentences() -> bytes:
        words = ["alpha", "beta", "café", "delta", "a", "the", "of", "sentence"]
        return to_json(
            [" ".join(row) for row in rng.choice(words, (scale_count(10_000), 12)).tolist()]
        )

    def generate_features() -> list[dict]:
        pairs = enumerate(generate_floats(scale_count(5000), 2).tolist())
        return [{"x": x, "count": index % 9, "tag": f"t{index}"} for index, x in pairs]

    def generate_tfrecords() -> bytes:
        rows, kinds = generate_features(), {"x": "float32", "count": "int64", "tag": "string"}
        specs = {name: Feature(name, DTYPES[kind], None) for name, kind in kinds.items()}
        return tfrecord.write_records(
            examples.build_examples(naming.build_feature_columns(rows, {}), specs, len(rows))
        )

    def generate_jpegs() -> bytes:
        files = [generate_jpeg(1280, 720, seed % 16) for seed in range(scale_count(16))]
        return to_json([{"b64": base64.b64encode(file).decode()} for file in files])

    frame, image, pixel = (
        (1, scale_side(633), scale_side(1333), 3),
        (scale_count(1), 224, 224, 3),
        1e-2,
    )
    return [
        Workload(
            "float16 frame, npy",
            "detector_f32",
            media.NPY,
            lambda: npy.write_array(generate_floats(*frame).astype("f2")),
            target=2.5,
        ),
        Workload(
            "float32 image, npy",
            "classifier",
            media.NPY,
            lambda: npy.write_array(generate_floats(*image)),
            target=2.5,
        ),
        Workload(
            "float32 image, JSON",
            "classifier",
            media.JSON,
            lambda: to_json(generate_floats(*image).tolist()),
            target=7,
            works_without_script=True,
        ),
        Workload(
            "1080p JPEG",
            "classifier",
            media.IMAGE,
            lambda: generate_jpeg(scale_side(1920), scale_side(1080)),
            tolerance=pixel,
        ),
        Workload("tokens, npz to npz", "encoder", media.NPZ, generate_tokens, media.NPZ, target=7),
        Workload("tokens, npz to JSON", "encoder", media.NPZ, generate_tokens, target=18),
        Workload("mask, npy to npz", "segmenter", media.NPY, generate_bitmap, media.NPZ, target=6),
        Workload(
            "CSV table",
            "tabular",
            media.CSV,
            lambda: to_csv(generate_floats(scale_count(10_000), 30)),
        ),
        Workload(
            "one row, JSON",
            "tabular",
            media.JSON,
            lambda: to_json(generate_floats(scale_count(1), 30).tolist()),
            works_without_script=True,
        ),
        Workload(
            "int64 response, npz",
            "echo_ids",
            media.NPY,
            lambda: npy.write_array(rng.integers(0, 50_000, (scale_count(512), 512))),
            media.NPZ,
        ),
        Workload("uint8 response, npz", "echo_pixels", media.NPY, generate_bitmap, media.NPZ),
        Workload(
            "float16 response, npz",
            "echo_halves",
            media.NPY,
            lambda: npy.write_array(generate_floats(scale_count(1024), 768).astype("f2")),
            media.NPZ,
            works_over_rest=False,
        ),
        Workload(
            "strings, JSON", "echo_text", media.JSON, generate_sentences, works_without_script=True
        ),
        Workload(
            "named rows, JSON",
            "four_inputs",
            media.JSON,
            generate_named_rows,
            works_without_script=True,
        ),
        Workload(
            "JSON lines",
            "tabular",
            media.JSON_LINES,
            lambda: to_json_lines(generate_floats(scale_count(5000), 30).tolist()),
            media.JSON_LINES,
        ),
        Workload(
            "tf.Example features",
            "parse_examples",
            media.JSON,
            lambda: to_json(generate_features()),
        ),
        Workload("TFRecord", "parse_examples", media.TFRECORD, generate_tfrecords),
        Workload("16 JPEGs, JSON", "classifier", media.JSON, generate_jpegs, tolerance=pixel),
        Workload(
            "ResNet-50, JPEG",
            "resnet50",
            media.IMAGE,
            lambda: generate_jpeg(scale_side(1920), scale_side(1080)),
            target=None,
            tolerance=IMAGE_TOLERANCE,
        ),
    ]
