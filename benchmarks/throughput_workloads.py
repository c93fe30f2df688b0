"""The workloads of the throughput table."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.workloads import IMAGE_TOLERANCE, generate_jpeg
from inference_kit.codecs import media

WORDS = """
    the a of in and to was with for film city people library research river market opened quiet
    warm story between company announced Monday report train music winter school because several
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class ThroughputWorkload:
    name: str
    model: str
    build_requests: Callable[[], list]  # each is a JPEG file, or a list of JSON instances
    package_flags: tuple[str, ...] = ()
    connection_count: int = 32
    is_text: bool = False  # the instances are strings, which the peers receive as token IDs
    use_wrk: bool = False  # a Python client would take too much CPU time from the servers

    @property
    def is_image(self) -> bool:
        return "--pixels" in self.package_flags

    @property
    def content_type(self) -> str:
        return media.IMAGE if self.is_image else media.JSON

    @property
    def tolerance(self) -> float:
        return IMAGE_TOLERANCE if self.is_image else 1e-4

    @property
    def rows_per_request(self) -> int:
        return 1 if self.is_image else len(self.build_requests()[0])

    def build_bodies(self, tokenizer_directory: Path | None = None) -> list[bytes]:
        """Return the request bodies. With `tokenizer_directory`, texts are tokenized first."""
        requests = self.build_requests()
        if self.is_image:
            return requests
        if self.is_text and tokenizer_directory:
            requests = _tokenize_requests(requests, tokenizer_directory)
        return [json.dumps({"instances": rows}).encode() for rows in requests]


def build_workloads(scale: float = 1) -> list[ThroughputWorkload]:
    """`scale` multiplies the pixel count of each image and the length of each text."""

    def make_image_workload(name: str, model: str, *size: int) -> ThroughputWorkload:
        width, height = (round(side * scale**0.5) for side in size)
        flags = ("--pixels", "0-1")
        return ThroughputWorkload(name, model, lambda: [generate_jpeg(width, height)], flags)

    def make_text_workload(name: str, text_count: int, connection_count: int) -> ThroughputWorkload:
        texts = generate_texts(256, 41 * scale)
        requests = [texts[start : start + text_count] for start in range(0, 256, text_count)]
        return ThroughputWorkload(name, "minilm", lambda: requests, (), connection_count, True)

    rng, token_count = np.random.default_rng(0), max(2, round(24 * scale))
    tokens = {
        "input_ids": rng.integers(1000, 30_000, token_count).tolist(),
        "attention_mask": [1] * token_count,
    }
    features = rng.random(30).round(4).tolist()
    return [
        make_text_workload("MiniLM, 1 text", 1, 32),
        make_text_workload("MiniLM, 32 texts", 32, 2),
        ThroughputWorkload(
            "DistilBERT, 24 tokens", "distilbert_sst2", lambda: [[tokens]], ("--template=tensors",)
        ),
        ThroughputWorkload("DistilBERT as a SavedModel", "distilbert", lambda: [[tokens]]),
        make_image_workload("MobileNetV2, 1080p", "mobilenet", 1920, 1080),
        make_image_workload("MobileNetV2, 720p", "mobilenet", 1280, 720),
        make_image_workload("ResNet-50, 1080p", "resnet50", 1920, 1080),
        ThroughputWorkload("Wide dense, 1 row", "dense", lambda: [[features]], use_wrk=True),
        ThroughputWorkload("Tiny dense, 1 row", "small_dense", lambda: [[features]], use_wrk=True),
    ]


def generate_texts(count: int, mean_word_count: float) -> list[str]:
    """Return texts with log-normal lengths. Each word is one token."""
    rng, sigma = np.random.default_rng(0), 0.7
    lengths = rng.lognormal(np.log(mean_word_count) - sigma**2 / 2, sigma, count)
    return [" ".join(rng.choice(WORDS, length)) for length in lengths.clip(1, 250).astype(int)]


def _tokenize_requests(requests: list[list[str]], directory: Path) -> list[list[dict]]:
    """Tokenize with BERT's vocabulary, and pad each request to its longest text."""
    lines = (directory / "vocab.txt").read_text(encoding="utf-8").splitlines()
    vocabulary = {token: index for index, token in enumerate(lines)}

    def tokenize_text(text: str, width: int) -> dict:
        ids = [vocabulary[token] for token in ("[CLS]", *text.lower().split(), "[SEP]")]
        padding = [0] * (width - len(ids))
        return {
            "input_ids": ids + padding,
            "attention_mask": [1] * len(ids) + padding,
            "token_type_ids": [0] * width,
        }

    widths = [max(len(text.split()) for text in texts) + 2 for texts in requests]
    return [
        [tokenize_text(text, width) for text in texts]
        for texts, width in zip(requests, widths, strict=True)
    ]
