"""The options of `make_handler`, `input_handler` and `predict`, and their validation."""

import json
import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache, partial
from numbers import Integral, Real
from types import UnionType
from typing import Any, Literal, TypedDict, get_args

import numpy as np

from inference_kit import __version__
from inference_kit.errors import BadRequest, TooLarge, UsageError, format_names, format_value
from inference_kit.runtime import settings
from inference_kit.tensors.signature import REQUEST_INPUTS_SIGNATURE, Signature, parse_tensor_specs

Pixels = Literal["0-255", "0-1", "signed", "imagenet", "caffe"]
Resize = Literal["stretch", "crop", "crop-torchvision", "pad"]
PillowFilter = Literal["bilinear", "bicubic", "nearest", "lanczos", "box", "hamming"]
TensorFlowFilter = Literal["tf-bilinear", "tf-bicubic", "tf-nearest", "tf-area"]
Interpolation = Literal[PillowFilter, TensorFlowFilter]
Log = Literal["text", "emf", "off"]
CHOICES = {
    "separator": (",", ";", "\t", "|"),
    "decimal": (".", ","),
    "header": (True, False),
    "pixels": get_args(Pixels),
    "resize": get_args(Resize),
    "interpolation": get_args(Interpolation),
    "log": get_args(Log),
}


class OptionKeywords(TypedDict, total=False):
    """`Options` as keyword arguments, for editors and type checkers. A test compares the two."""

    model: str | None
    version: int | None
    signature: str | None
    outputs: Sequence[str] | None
    loose_shapes: bool
    pad_value: Any
    columns: Sequence[str | None] | None
    keep: Sequence[str] | None
    missing: Any
    separator: str | None
    decimal: str | None
    header: bool | None
    error_lines: bool
    request_inputs: Mapping[str, Any] | None
    parameters: Mapping[str, Any] | None
    pixels: Pixels | None
    resize: Resize
    image_size: tuple[int, int] | None
    resize_to: int | tuple[int, int] | None
    interpolation: Interpolation | None
    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None
    exif: bool
    fast_jpeg: bool | None
    separate_pictures: bool
    max_batch_size: int | None
    group_by_length: bool | None
    timeout: float | None
    log: Log
    max_memory: int | None
    max_bytes: int
    max_pixels: int
    max_json_depth: int
    max_queue_bytes: int


@dataclass(frozen=True, eq=False)
class Options:
    """Validated options; see docs/reference.md. Hashed by identity, as a key of the plan cache."""

    model: str | None = None
    version: int | None = None
    signature: str | None = None
    outputs: Sequence[str] | None = None

    loose_shapes: bool = False
    pad_value: Any = None
    columns: Sequence[str | None] | None = None
    keep: Sequence[str] | None = None
    missing: Any = None
    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    error_lines: bool = False
    request_inputs: Mapping[str, Any] | None = None
    parameters: Mapping[str, Any] | None = None

    pixels: Pixels | None = None
    resize: Resize = "stretch"
    image_size: tuple[int, int] | None = None
    resize_to: int | tuple[int, int] | None = None
    interpolation: Interpolation | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    exif: bool = True
    fast_jpeg: bool | None = None
    separate_pictures: bool = False

    max_batch_size: int | None = None
    group_by_length: bool | None = None

    timeout: float | None = None
    log: Log = "text"
    max_memory: int | None = None
    max_bytes: int = 1 << 30
    max_pixels: int = 200_000_000
    max_json_depth: int = 64
    max_queue_bytes: int = 1 << 30

    def __post_init__(self) -> None:
        for name, (is_valid, expected) in _RULES.items():
            value = getattr(self, name)
            if value is not getattr(Options, name) and not is_valid(value):
                raise UsageError(f"{name}={format_value(value)} is invalid; expected {expected}.")
        if self.resize_to is None and self.resize == "crop-torchvision":
            raise UsageError("resize='crop-torchvision' needs resize_to (--resize-to).")
        if self.resize_to is not None and self.resize == "pad":
            raise UsageError("resize_to crops the center, so it conflicts with resize='pad'.")
        for name in ("mean", "std"):
            if getattr(self, name) is not None and self.pixels not in ("0-1", "0-255"):
                raise UsageError(
                    f"{name} needs the scale that it is on: set pixels (--pixels) to 0-1 or 0-255."
                )
        _ = self.request_signature

    @cached_property
    def request_signature(self) -> Signature | None:
        """The signature that `request_inputs` declares."""
        inputs = self.request_inputs
        return (
            Signature(REQUEST_INPUTS_SIGNATURE, parse_tensor_specs(inputs), {}) if inputs else None
        )

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Options":
        """Return the options in `keywords`, with defaults from the environment."""
        if unknown := keywords.keys() - _NAMES:
            raise UsageError(
                f"inference-kit {__version__} has no option {format_names(unknown)}. Its options "
                f"are {format_names(_NAMES)}. On a multi-model endpoint the first archive's kit "
                "serves all models: package them with one version."
            )
        return cls(**{**parse_environment_options(settings.get_kit_variables()), **keywords})

    def check_bytes(self, byte_count: int, description: str) -> None:
        """Call this before allocating a size that the request controls."""
        if byte_count > self.max_bytes:
            raise TooLarge(
                f"{description} would take {byte_count:,} bytes; the limit is {self.max_bytes:,}. "
                "Send less at a time, or raise max_bytes in inference.py."
            )

    def validate_parameters(self, values: Mapping[str, Any]) -> None:
        """Raise a 400 unless the `parameters` option declares each of a request's `values`."""
        declared = self.parameters or {}
        if unknown := values.keys() - declared.keys():
            raise BadRequest(
                f"This endpoint has no parameter {format_names(unknown)}; its parameters are "
                f"{format_names(declared)}. Remove it, or declare it with parameters= in "
                "inference.py."
            )
        for name, value in values.items():
            allowed = declared[name]
            if isinstance(allowed, type | UnionType):
                types = get_args(allowed) or (allowed,)
                is_valid = type(value) in types or (type(value) is int and float in types)
                expected = f"a value of type {' or '.join(t.__name__ for t in types)}"
            elif isinstance(allowed, range):
                is_valid = type(value) is int and value in allowed
                expected = f"an integer from {allowed[0]} to {allowed[-1]}"
            else:
                is_valid = any(type(value) is type(item) and value == item for item in allowed)
                expected = f"one of {format_names(allowed)}"
            if not is_valid:
                raise BadRequest(
                    f"Parameter {format_value(name)} is {format_value(value)}; expected {expected}."
                )


def get_cached_options(keywords: Mapping[str, Any]) -> Options:
    """Like `Options.of`, but equal keywords give the same object, which keys the plan cache."""
    try:
        serialized = pickle.dumps(keywords)
    except (pickle.PicklingError, TypeError, AttributeError):
        return Options.from_keywords(keywords)
    return load_options(serialized)


@lru_cache(maxsize=256)
def load_options(serialized_keywords: bytes) -> Options:
    return Options.from_keywords(pickle.loads(serialized_keywords))


def parse_environment_options(variables: Mapping[str, str]) -> dict[str, Any]:
    keywords = {}
    for name, parse in _ENVIRONMENT_PARSERS.items():
        variable = f"INFERENCE_KIT_{name.upper()}"
        if text := variables.get(variable):
            try:
                keywords[name] = parse(text)
            except ValueError:
                raise UsageError(
                    f"{variable}={format_value(text)} is invalid; expected {_RULES[name][1]}."
                ) from None
    return keywords


def _parse_boolean(text: str) -> bool:
    return bool(("false", "true").index(text.lower()))


def _is_number(value: Any, lower_bound: float = 0, number_type: Any = Real) -> bool:
    return isinstance(value, number_type) and not isinstance(value, bool) and value > lower_bound


def _is_size(value: Any) -> bool:
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    return is_pair and all(_is_number(side, 0, Integral) for side in value)


def _is_name_list(value: Any, name_type: Any = str) -> bool:
    return isinstance(value, tuple | list) and all(isinstance(name, name_type) for name in value)


def _is_per_channel(value: Any, lower_bound: float) -> bool:
    numbers = list(value) if isinstance(value, tuple | list | np.ndarray) else [value]
    return 1 <= len(numbers) <= 4 and all(
        _is_number(n, lower_bound) and n < math.inf for n in numbers
    )


def _is_dict_of(value: Any, value_type: Any) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(name, str) and isinstance(item, value_type) for name, item in value.items()
    )


def _is_choice(value: Any, choices: Sequence[Any]) -> bool:
    return isinstance(value, str | int | np.bool_) and value in choices


_NAMES = {field.name for field in fields(Options)}
_BOOLEANS = ("loose_shapes", "header", "error_lines", "exif", "fast_jpeg", "separate_pictures")
_LIMITS = ("max_memory", "max_bytes", "max_pixels", "max_json_depth", "max_queue_bytes")
_SCALAR = Real | str | bytes | None
# For each option, a predicate and a description of its valid values, other than its default.
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    **{
        name: (partial(_is_choice, choices=choices), f"one of {format_names(choices)}")
        for name, choices in CHOICES.items()
    },
    **dict.fromkeys(
        (*_BOOLEANS, "group_by_length"), (lambda v: _is_choice(v, (0, 1)), "True or False")
    ),
    **dict.fromkeys(("timeout", *_LIMITS), (_is_number, "a number above 0")),
    **dict.fromkeys(("model", "signature"), (lambda v: isinstance(v, str), "a name")),
    **dict.fromkeys(("outputs", "keep"), (_is_name_list, "a list of names")),
    **dict.fromkeys(
        ("version", "max_batch_size"), (lambda v: _is_number(v, -1, Integral), "an integer from 0")
    ),
    **dict.fromkeys(
        ("pad_value", "missing"),
        (
            lambda v: isinstance(v, _SCALAR) or _is_dict_of(v, _SCALAR),
            "a number or a string, or a dict of them by name",
        ),
    ),
    "columns": (lambda v: _is_name_list(v, str | None), "a list of names"),
    "request_inputs": (lambda v: _is_dict_of(v, object), "a dict such as {'text': str}"),
    "parameters": (
        lambda v: _is_dict_of(v, type | UnionType | range | tuple | list) and all(v.values()),
        "a dict with a type, a range or a tuple of values for each name, such as {'top_k': int}",
    ),
    "image_size": (_is_size, "(height, width)"),
    "resize_to": (
        lambda v: _is_size(v) or _is_size((v, v)),
        "the length of the shorter side, or (height, width)",
    ),
    "mean": (lambda v: _is_per_channel(v, -math.inf), "a number, or one for each channel"),
    "std": (lambda v: _is_per_channel(v, 0), "a number above 0, or one for each channel"),
}
_ENVIRONMENT_PARSERS: dict[str, Callable[[str], Any]] = {
    "columns": lambda text: [name or None for name in text.split(",")],
    "keep": lambda text: text.split(","),
    "missing": lambda text: json.loads(text) if text.startswith("{") else text,
    "timeout": float,
    "log": str.lower,
    **dict.fromkeys(("separator", "decimal"), str),
    **dict.fromkeys(("header", "error_lines", "group_by_length"), _parse_boolean),
    **dict.fromkeys(("max_batch_size", *_LIMITS), int),
}
