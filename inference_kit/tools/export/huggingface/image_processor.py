"""Translates a model's image processor config to options of `make_handler`."""

import math
import re
from typing import Any

import numpy as np

from inference_kit.errors import UsageError, format_value
from inference_kit.tools.export.huggingface.configs import ModelConfigs, make_unsupported_error

PROCESSOR_FILE = "preprocessor_config.json"
_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by resample value
_COMMON_DEFAULTS: dict[str, Any] = {
    "do_resize": True,
    "do_rescale": True,
    "do_normalize": True,
    "rescale_factor": 1 / 255,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_CLIP = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_CROPPED = {"size": 256, "resample": 3, "do_center_crop": True, "crop_size": 224}
# Each processor's defaults for keys that the file omits.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "Beit": {"size": 224, "resample": 3, "crop_size": 224},
    "Bit": {**_CROPPED, "size": 224, **_CLIP},
    "ConvNext": {"size": 384, "resample": 3, "crop_pct": 224 / 256},
    "DeiT": _CROPPED,
    "Segformer": {"size": 512, "resample": 2, **_IMAGENET},
    "ViT": {"size": 224, "resample": 2},
}
# Used if the file has no image_processor_type.
_PROCESSOR_BY_MODEL_TYPE = {
    **dict.fromkeys(("convnext", "convnextv2", "cvt", "regnet", "resnet"), "ConvNext"),
    **dict.fromkeys(("swin", "vit"), "ViT"),
    "beit": "Beit",
    "deit": "DeiT",
    "dinov2": "Bit",
    "segformer": "Segformer",
}


def read_processor_config(configs: ModelConfigs) -> dict[str, Any]:
    return (
        configs.read_config(PROCESSOR_FILE)
        or configs.read_config("processor_config.json").get("image_processor")
        or {}
    )


def get_handler_options(configs: ModelConfigs) -> dict[str, Any]:
    saved_config = read_processor_config(configs)
    if not saved_config:
        raise UsageError(
            f"{configs.directory} has no {PROCESSOR_FILE}, which specifies how images are resized "
            "and scaled. Save the image processor in that directory with "
            "processor.save_pretrained(DIRECTORY)."
        )
    path = configs.get_path(PROCESSOR_FILE)
    class_name = saved_config.get("image_processor_type") or saved_config.get(
        "feature_extractor_type"
    )
    processor = re.split("ImageProcessor|FeatureExtractor", class_name or "")[0]
    processor = processor or _PROCESSOR_BY_MODEL_TYPE.get(configs.model.get("model_type", ""))
    if processor not in _DEFAULTS:
        hint = f"The supported processors are {', '.join(_DEFAULTS)}."
        raise make_unsupported_error(
            path, f"the image processor {format_value(class_name or processor)}", hint
        )
    config = _COMMON_DEFAULTS | _DEFAULTS[processor]
    config |= {key: value for key, value in saved_config.items() if value is not None}
    for key in ("do_pad", "do_flip_channel_order"):
        if config.get(key):
            raise make_unsupported_error(path, key)
    if not config["do_resize"]:
        raise make_unsupported_error(path, "do_resize false")
    if config["resample"] not in range(len(_FILTERS)):
        raise make_unsupported_error(path, f"resample {format_value(config['resample'])}")
    if (size_options := _get_size_options(processor, config)) is None:
        crop = (
            f" with crop_size {format_value(config['crop_size'])}" if "crop_size" in config else ""
        )
        raise make_unsupported_error(path, f"size {format_value(config['size'])}{crop}")
    interpolation = _FILTERS[config["resample"]]
    return {**_get_scaling_options(config), "interpolation": interpolation, **size_options}


def _get_scaling_options(config: dict[str, Any]) -> dict[str, Any]:
    factor = config["rescale_factor"] if config["do_rescale"] else 1
    mean, std = (config["image_mean"], config["image_std"]) if config["do_normalize"] else (0, 1)
    if math.isclose(factor, 1 / 255):
        pixels = "0-1"
    else:  # (value * factor - mean) / std equals (value - mean / factor) / (std / factor)
        pixels = "0-255"
        mean, std = (np.divide(values, factor).tolist() for values in (mean, std))
    return {"pixels": pixels} | ({} if (mean, std) == (0, 1) else {"mean": mean, "std": std})


def _get_size_options(processor: str, config: dict[str, Any]) -> dict[str, Any] | None:
    """Return the resize options, or None if images would differ in size or need padding."""
    size = _parse_size(config["size"], is_square=processor not in ("Bit", "ConvNext"))
    has_crop = config.get("do_center_crop")
    crop = _parse_size(config.get("crop_size"), is_square=True) if has_crop else None
    if processor == "ConvNext":
        if not isinstance(size, int) or crop not in (None, (size, size)):
            return None
        # At 384 pixels and above, this processor resizes to a square without cropping.
        crop = (size, size)
        size = int(size / config["crop_pct"]) if size < 384 else crop
    if crop in (None, size):
        return {"image_size": size} if isinstance(size, tuple) else None
    if not (size and isinstance(crop, tuple)):
        return None
    height, width = size if isinstance(size, tuple) else (size, size)
    needs_padding = crop[0] > height or crop[1] > width
    return None if needs_padding else {"resize_to": size, "image_size": crop}


def _parse_size(value: Any, is_square: bool) -> int | tuple[int, int] | None:
    """Return (height, width), or the length of the shorter side."""
    if isinstance(value, int):
        return (value, value) if is_square else value
    if isinstance(value, list) and len(value) == 2:
        return value[0], value[1]
    sides = {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else {}
    if sides.keys() == {"height", "width"}:
        return sides["height"], sides["width"]
    return sides["shortest_edge"] if sides.keys() == {"shortest_edge"} else None
