"""The user's settings for the script that accompanies a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

_TEXT_FIELDS = ("tokenizer", "max_length")
_RANKING_FIELDS = ("labels", "top_k", "threshold", "activation")
FIELDS_BY_TEMPLATE: dict[str, tuple[str, ...]] = {
    "tensors": (),
    "image-classifier": _RANKING_FIELDS,
    "image-embeddings": (),
    "detection": ("labels", "first_class", "box_format", "threshold"),
    "segmentation": ("labels", "first_class", "activation"),
    "audio": ("sample_rate", *_RANKING_FIELDS),
    "text": _TEXT_FIELDS,
    "text-classifier": (*_TEXT_FIELDS, *_RANKING_FIELDS),
    "token-classifier": (*_TEXT_FIELDS, "labels", "activation"),
    "question-answering": _TEXT_FIELDS,
    "embeddings": _TEXT_FIELDS,
    "reranker": (*_TEXT_FIELDS, "activation"),
    "custom": (),
}


@dataclass(frozen=True)
class ScriptSettings:
    """Each field but `options` holds the command-line flag of the same name."""

    code: Path | None = None  # the user's own script directory
    include: tuple[str, ...] = ()  # more files for the archive
    parquet: bool = False  # whether pyarrow is bundled
    # The remaining fields configure a generated script.
    options: Mapping[str, Any] = field(default_factory=dict)  # keywords of make_handler
    template: str | None = None
    labels: Path | None = None
    top_k: int | None = None
    threshold: float | None = None
    activation: str | None = None
    tokenizer: Path | None = None
    max_length: int | None = None
    first_class: int | None = None
    box_format: str | None = None
    sample_rate: int | None = None

    @property
    def has_generator_flags(self) -> bool:
        return replace(self, code=None, include=(), parquet=False) != ScriptSettings()

    @property
    def has_ranking_flags(self) -> bool:
        return (self.labels, self.top_k, self.threshold) != (None, None, None)
