"""The requests on which an export is compared with its reference pipeline."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

from inference_kit.tools.export.huggingface import tasks

_TEXTS = [
    "I loved it: a warm, funny and clever film.",
    "Angela Merkel met Tim Cook of Apple in New York, and it didn't go well.",
    "  Zoë paid €4.50 for a CAFÉ crème 🙂 near 東京 station.\n",
    "no",
    "good [SEP] bad </s> film",  # depends on split_special_tokens
    # Over 512 tokens. Its end differs from its start, to detect incorrect truncation.
    "The Danube flows through Vienna, and the view is lovely. " * 20
    + "Maria Silva found the hotel in Lisbon dirty, loud and far too dear. " * 30,
]
_QUESTIONS = ["How was it?", "Who met Tim?", "Who paid?", "Is it?", "What?", "What was dirty?"]
_IMAGES = ((333, 250, "JPEG"), (610, 947, "JPEG"), (101, 67, "PNG"))


def generate_requests(task: str) -> list[list[Any]]:
    """Return the "instances" array of each sample request for `task`."""
    if task in tasks.IMAGE_TASKS:
        return [[_generate_image(*image) for image in _IMAGES]]
    if task == tasks.QUESTION_ANSWERING:
        pairs = list(zip(_QUESTIONS, _TEXTS, strict=True))
        return [[{"question": question, "context": context} for question, context in pairs]]
    pairs = list(zip(_TEXTS, [*_TEXTS[1:], "Where does the Danube flow?"], strict=True))
    if task == tasks.RERANKER:
        return [[{"query": query, "passage": passage} for query, passage in pairs]]
    if task == tasks.TEXT_CLASSIFIER:
        return [_TEXTS, [{"text": text, "text_pair": pair} for text, pair in pairs]]
    return [_TEXTS]


def _generate_image(width: int, height: int, image_format: str) -> dict[str, str]:
    """Return an image of color blocks, whose edges expose an incorrect crop or filter."""
    blocks = np.random.default_rng(width).integers(0, 256, (9, 12, 3), np.uint8)
    image = Image.fromarray(blocks).resize((width, height), Image.Resampling.NEAREST)
    image.save(buffer := io.BytesIO(), image_format)
    return {"b64": base64.b64encode(buffer.getvalue()).decode()}
