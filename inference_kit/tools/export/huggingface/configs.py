"""The config files of a Hugging Face model directory."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from inference_kit.errors import UsageError, format_value
from inference_kit.tools.files import read_text

MODEL_CONFIG = "config.json"
MODULES_CONFIG = "modules.json"
SENTENCE_TRANSFORMERS_CONFIG = "config_sentence_transformers.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
# Sentence Transformers reads the first of these files that exists.
SENTENCE_CONFIGS = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
CONFIG_SUFFIXES = (".json", ".txt", ".model")  # of config and vocabulary files
SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")  # single file, shard index
# TF Serving ignores this subdirectory of a SavedModel. An export stores the configs in it.
EXTRA_ASSETS_DIRECTORY = "assets.extra"
_EXPORTED_CONFIGS = (
    MODEL_CONFIG,
    SENTENCE_TRANSFORMERS_CONFIG,
    TOKENIZER_CONFIG,
    *SENTENCE_CONFIGS,
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
)

_CONVERSION_HINT = "To serve it, convert it to a SavedModel as described in docs/other-models.md."
_NO_EXPORTER = f"for which the kit has no exporter. {_CONVERSION_HINT}"
# (file name, substring that identifies the library, hint)
_OTHER_LIBRARIES = (
    (MODEL_CONFIG, b'"pretrained_cfg"', f"It is a timm model, {_NO_EXPORTER}"),
    (
        MODEL_CONFIG,
        b'"keras_',
        f"It is a KerasHub preset or an unzipped Keras file, {_NO_EXPORTER}",
    ),
    ("adapter_config.json", b"peft", "It is a PEFT adapter. Save model.merge_and_unload()."),
    ("model_index.json", b"diffusers", f"It is a Diffusers pipeline, {_NO_EXPORTER}"),
    ("open_clip_config.json", b"", f"It is an OpenCLIP model, {_NO_EXPORTER}"),
)


@dataclass(frozen=True)
class ModelConfigs:
    directory: Path

    @cached_property
    def modules(self) -> list[tuple[str, Path]]:
        """The class name and directory of each Sentence Transformers module, in order."""
        path = self.directory / MODULES_CONFIG
        modules = []
        for module in read_json(path, list) if path.is_file() else ():
            class_path, subdirectory = str(module.get("type")), Path(module.get("path", ""))
            if not class_path.startswith("sentence_transformers."):
                raise make_unsupported_error(
                    path, f"the module {format_value(class_path)}, which is custom code"
                )
            if subdirectory.is_absolute() or ".." in subdirectory.parts:
                raise make_unsupported_error(
                    path, f"the external path {format_value(str(subdirectory))}"
                )
            modules.append((class_path.rpartition(".")[2], self.directory / subdirectory))
        return modules

    @cached_property
    def model_directory(self) -> Path:
        """The transformer's directory: a subdirectory in old Sentence Transformers models."""
        return self.modules[0][1] if self.modules else self.directory

    @cached_property
    def model(self) -> dict[str, Any]:
        return self.read_config(MODEL_CONFIG)

    @property
    def architecture(self) -> str:
        return str((self.model.get("architectures") or [self.model.get("model_type")])[0])

    @property
    def labels(self) -> list[str]:
        """The class names by index. Transformers omits id2label if it has the default value."""
        names = self.model.get("id2label")
        if not names:
            return [f"LABEL_{index}" for index in range(self.model.get("num_labels", 2))]
        if not isinstance(names, dict) or names.keys() != set(map(str, range(len(names)))):
            raise UsageError(
                f"id2label in {self.get_path(MODEL_CONFIG)} is {format_value(names)}; expected an "
                "object whose keys are consecutive class indices from 0."
            )
        return [str(names[str(index)]) for index in range(len(names))]

    def get_path(self, name: str) -> Path:
        model_path = self.model_directory / name
        return model_path if model_path.is_file() else self.directory / name

    def read_config(self, name: str) -> dict[str, Any]:
        """Return the config file `name`, or an empty dict if it does not exist."""
        return dict(read_json(self.get_path(name))) if self.get_path(name).is_file() else {}

    def list_files(self) -> Iterator[Path]:
        """Yield the config files that the kit reads, excluding the tokenizer's vocabulary."""
        paths = [self.directory / MODULES_CONFIG, *map(self.get_path, _EXPORTED_CONFIGS)]
        paths += [directory / MODEL_CONFIG for _, directory in self.modules[1:]]
        return (path for path in paths if path.is_file())


def find_configs(directory: Path) -> ModelConfigs | None:
    """Return the configs in `directory`, or None if it is not a Hugging Face model directory."""
    markers = ((MODULES_CONFIG, b"sentence_transformers."), (MODEL_CONFIG, b'"model_type"'))
    is_model = any(_has_substring(directory / name, marker) for name, marker in markers)
    return ModelConfigs(directory) if is_model else None


def get_unsupported_directory_hint(directory: Path) -> str | None:
    """Return a hint if `directory` holds another library's model, or a model in a subdirectory."""
    for name, marker, hint in _OTHER_LIBRARIES:
        if _has_substring(directory / name, marker):
            return hint
    subdirectories = [*directory.glob("snapshots/*/"), *directory.glob("*/")]
    if model_directory := next(filter(find_configs, subdirectories), None):
        return f"{model_directory} is a Hugging Face model; pass that directory."
    return None


def _has_substring(path: Path, substring: bytes) -> bool:
    return path.is_file() and substring in path.read_bytes()


def find_saved_model_configs(saved_model: Path, root: Path) -> ModelConfigs | None:
    """Return the configs in the directory `saved_model` or in its ancestors up to `root`."""
    ancestors = (directory for directory in saved_model.parents if directory.is_relative_to(root))
    return next(
        filter(
            None, map(find_configs, (saved_model / EXTRA_ASSETS_DIRECTORY, saved_model, *ancestors))
        ),
        None,
    )


def read_json(path: Path, expected_type: type = dict) -> Any:
    try:
        content = json.loads(read_text(path))
    except ValueError as error:
        raise UsageError(
            f"{path} is not valid JSON ({error}). Download or save it again."
        ) from None
    if not isinstance(content, expected_type):
        type_name = "array" if expected_type is list else "object"
        raise UsageError(f"{path} contains {format_value(content)}; expected a JSON {type_name}.")
    return content


def make_unsupported_error(path: Path, description: str, hint: str = "") -> UsageError:
    """Return the error for a setting in `path` that the kit does not implement."""
    problem = f"{path} specifies {description}, which the kit cannot reproduce."
    return UsageError(" ".join(filter(None, (problem, hint, _CONVERSION_HINT))))
