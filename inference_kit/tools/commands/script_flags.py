"""The command-line arguments that select or configure a model's script."""

import argparse
import math
import re
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from inference_kit.options import CHOICES
from inference_kit.tools.codegen.settings import FIELDS_BY_TEMPLATE, ScriptSettings
from inference_kit.tools.commands.flags import parse_positive_integer
from inference_kit.tools.commands.table_flags import add_table_arguments
from inference_kit.tools.targets import MACHINE_BY_ARCH

MODEL_HELP = (
    "a SavedModel, a directory of versions or of models, a model.tar.gz, a .keras or .h5 file, or "
    "a Hugging Face directory"
)
_OPTION_PREFIX = "option_"  # of the destinations that become keywords of make_handler
_SETTINGS_FIELDS = {field.name for field in fields(ScriptSettings)}
_BOX_FORMATS = [
    f"{order}-{unit}"
    for order in ("xyxy", "yxyx", "xywh", "cxcywh")
    for unit in ("normalized", "pixels")
]


def add_script_arguments(parser: argparse.ArgumentParser, accepts_code: bool = True) -> None:
    def add_option(flag: str, keyword: str = "", **details: Any) -> None:
        destination = _OPTION_PREFIX + (keyword or flag[2:].replace("-", "_"))
        add_flag(flag, dest=destination, default=None, **details)

    # fmt: off
    add_flag = parser.add_argument_group("script").add_argument
    if accepts_code:
        add_flag("--code", type=Path, metavar="DIR", help="your directory with an inference.py")
        add_flag("--include", action="append", default=[], metavar="PATH",
                 help="also bundle this file, directory or glob pattern; may be repeated")
    add_flag("--template", choices=FIELDS_BY_TEMPLATE,
             help="default: inferred from the configs or other flags, else tensors")
    add_flag("--labels", type=Path, metavar="FILE",
             help="class names: one per line, indexed lines, CSV, JSON or pbtxt")
    add_flag("--top-k", type=parse_positive_integer, metavar="K",
             help="return the K highest scores (default: 5)")
    add_flag("--threshold", "--min-score", type=_parse_number, metavar="SCORE",
             help="omit lower scores (default for detection and multi-label models: 0.5)")
    add_flag("--activation", choices=("softmax", "sigmoid", "none"),
             help="applied to logits (default: inferred from the graph and the configs)")
    add_flag("--tokenizer", type=Path, metavar="PATH", help="a tokenizer.json or its directory")
    add_flag("--max-length", type=parse_positive_integer, metavar="N",
             help="truncate text to N tokens; for entities and answers, the window size")
    add_option("--model-name", "model", metavar="NAME", help="the default among several models")
    add_option("--model-version", "version", type=int, metavar="N", help="default: the highest")
    add_option("--signature", metavar="NAME", help="default: serving_default, or the only one")
    add_option("--outputs", type=_parse_names, metavar="A,B", help="return only these outputs")
    add_option("--pad-value", type=_parse_scalar, metavar="VALUE", help="pad ragged rows with this")
    add_option("--loose-shapes", action="store_true", help="skip the signature's shape validation")
    add_flag("--parquet", action="store_true", help="accept and return Parquet; bundles pyarrow")

    add_flag = parser.add_argument_group("images and audio").add_argument
    add_option("--pixels", choices=CHOICES["pixels"], help="the pixel scale of a float input")
    add_option("--resize", choices=CHOICES["resize"], help="the resize mode (default: stretch)")
    add_option("--image-size", type=_parse_size, metavar="HxW", help="if the signature has none")
    add_option("--resize-to", type=_parse_side_or_size, metavar="N|HxW",
               help="resize the shorter side, or both, to this; then crop the center")
    add_option("--interpolation", choices=CHOICES["interpolation"],
               help="the filter used in training (default: bilinear)")
    add_option("--mean", type=_parse_numbers, metavar="R,G,B", help="subtracted after --pixels")
    add_option("--std", type=_parse_numbers, metavar="R,G,B", help="the divisor after --mean")
    add_option("--no-exif", "exif", action="store_false", help="ignore the EXIF orientation")
    add_option("--fast-jpeg", action=argparse.BooleanOptionalAction,
               help="resize JPEGs bilinearly with SIMD code, within 1 level of Pillow (default: "
                    "on without --interpolation and --resize-to)")
    add_flag("--box-format", choices=_BOX_FORMATS, help="a detector's bounding box format")
    add_flag("--first-class", type=int, metavar="N", help="the class ID of the first label")
    add_flag("--sample-rate", type=parse_positive_integer, metavar="HZ",
             help="the model's audio sample rate")
    # fmt: on
    add_table_arguments(parser, _OPTION_PREFIX)


def build_script_settings(args: argparse.Namespace) -> ScriptSettings:
    values = {name: value for name, value in vars(args).items() if value is not None}
    options = {
        name.removeprefix(_OPTION_PREFIX): value
        for name, value in values.items()
        if name.startswith(_OPTION_PREFIX)
    }
    values |= {"options": options, "include": tuple(values.get("include", ()))}
    return ScriptSettings(**{name: values[name] for name in values.keys() & _SETTINGS_FIELDS})


def add_arch_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch", choices=MACHINE_BY_ARCH, help="the CPU architecture (default: x86)"
    )


def _parse_names(text: str) -> list[str | None]:
    return [name.strip() or None for name in text.split(",")]


def _parse_scalar(text: str) -> int | float | str:
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return text


def _parse_size(text: str) -> tuple[int, int]:
    if len(sides := re.split("[xX,]", text)) > 2:
        raise argparse.ArgumentTypeError(f"expected HEIGHTxWIDTH, such as 224x224, got {text!r}")
    return parse_positive_integer(sides[0]), parse_positive_integer(sides[-1])


def _parse_side_or_size(text: str) -> int | tuple[int, int]:
    return parse_positive_integer(text) if text.isdigit() else _parse_size(text)


def _parse_number(text: str) -> float:
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise argparse.ArgumentTypeError(f"expected a finite number, got {text!r}")


def _parse_numbers(text: str) -> float | tuple[float, ...]:
    numbers = tuple(map(_parse_number, text.split(",")))
    return numbers if len(numbers) > 1 else numbers[0]
