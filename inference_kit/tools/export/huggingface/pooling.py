"""The pooling settings of a Sentence Transformers model."""

import re
from dataclasses import dataclass
from pathlib import Path

from inference_kit.errors import format_value
from inference_kit.tools.export.huggingface import tokenizer
from inference_kit.tools.export.huggingface.configs import (
    MODEL_CONFIG,
    MODULES_CONFIG,
    SENTENCE_TRANSFORMERS_CONFIG,
    ModelConfigs,
    make_unsupported_error,
    read_json,
)

# The flags of older library versions, in the order in which their results are concatenated.
_MODE_BY_FLAG = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU")


@dataclass(frozen=True)
class Dense:
    directory: Path
    activation: str


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...] = ("mean",)  # Sentence Transformers' default without modules.json
    dense: tuple[Dense, ...] = ()
    normalize: bool = False
    dimensions: int | None = None  # truncate_dim


def read_pooling(configs: ModelConfigs) -> Pooling:
    if not configs.modules:
        return Pooling()
    class_names = ", ".join(class_name for class_name, _ in configs.modules)
    if not re.fullmatch("Transformer, Pooling(, Dense)*(, Normalize)?", class_names):
        hint = "Expected Transformer, Pooling, Dense and Normalize, in that order."
        raise make_unsupported_error(
            configs.directory / MODULES_CONFIG, f"the modules {class_names}", hint
        )
    return Pooling(
        _read_modes(configs, configs.modules[1][1] / MODEL_CONFIG),
        tuple(_read_dense(directory) for name, directory in configs.modules if name == "Dense"),
        class_names.endswith("Normalize"),
        configs.read_config(SENTENCE_TRANSFORMERS_CONFIG).get("truncate_dim"),
    )


def _read_modes(configs: ModelConfigs, path: Path) -> tuple[str, ...]:
    config = read_json(path)
    legacy_modes = [mode for flag, mode in _MODE_BY_FLAG.items() if config.get(flag)]
    setting = config.get("pooling_mode") or legacy_modes or "mean"
    modes = (setting,) if isinstance(setting, str) else tuple(setting)
    for mode in modes:
        if mode not in _MODE_BY_FLAG.values():
            raise make_unsupported_error(path, f"pooling_mode {format_value(mode)}")
    if tokenizer.get_default_prompt(configs) and not config.get("include_prompt", True):
        raise make_unsupported_error(path, "a default prompt with include_prompt false")
    return modes


def _read_dense(directory: Path) -> Dense:
    config = read_json(directory / MODEL_CONFIG)
    class_path = config.get("activation_function", "torch.nn.Tanh")
    activation = class_path.rpartition(".")[2]
    if activation not in _ACTIVATIONS or not class_path.startswith("torch."):
        raise make_unsupported_error(
            directory / MODEL_CONFIG, f"the activation {format_value(class_path)}"
        )
    if config.get("use_residual"):
        raise make_unsupported_error(directory / MODEL_CONFIG, "use_residual")
    return Dense(directory, activation)
