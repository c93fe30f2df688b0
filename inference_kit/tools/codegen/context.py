"""The state of a script that is being generated, and helpers that write Python source."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from string import Template
from typing import Any

from inference_kit.tensors.signature import Signature
from inference_kit.tools.codegen.settings import ScriptSettings
from inference_kit.tools.dependencies import kit
from inference_kit.tools.export.huggingface.configs import ModelConfigs

LINE_LENGTH = 100
IMPORT_PATH = "from pathlib import Path"
IMPORT_NUMPY = "import numpy as np"


@dataclass
class TemplateContext:
    """A template's configure function reads the first four fields and fills in the others."""

    settings: ScriptSettings
    model_directory: Path  # the SavedModel
    signature: Signature
    configs: ModelConfigs | None  # the Hugging Face configs beside the model
    variables: dict[str, str] = field(default_factory=dict)  # source text by template variable
    imports: set[str] = field(default_factory=set)
    options: dict[str, Any] = field(default_factory=dict)  # handler options; flags override them
    keywords: dict[str, str] = field(default_factory=dict)  # more handler keywords, as source text
    files: dict[str, bytes] = field(default_factory=dict)
    requirements: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def fill_template(name: str, variables: Mapping[str, str]) -> str:
    source = Template(kit.get_template_path(name).read_text(encoding="utf-8")).substitute(variables)
    return source.rstrip("\n")


def format_literal(value: object) -> str:
    """Return Python source for `value`. All user text passes through here, so it stays text."""
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, dict):
        items = (f"{format_literal(key)}: {format_literal(item)}" for key, item in value.items())
        return "{" + ", ".join(items) + "}"
    source = repr(value)
    return source if '"' in source or "\\" in source else source.replace("'", '"')


def format_keywords(values: Mapping[str, object]) -> list[str]:
    return [f"{name}={format_literal(value)}" for name, value in values.items()]


def indent_lines(lines: Iterable[str], level: int = 1) -> str:
    return "\n".join("    " * level + line for line in lines)
