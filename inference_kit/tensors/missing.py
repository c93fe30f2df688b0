"""Replaces missing values as the `missing` option specifies."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from inference_kit.errors import UsageError, format_value
from inference_kit.options import Options
from inference_kit.tensors.dtypes import DType
from inference_kit.tensors.signature import TensorSpec

MISSING_VALUE_TOKENS = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "none", "nil"}
MISSING_VALUE_TOKENS |= {"missing", "?", "-", "--", "."}
BOOLEAN_TOKENS = {"true": 1, "false": 0}


def format_hint(dtype: DType | None) -> str:
    supports_nan = dtype is None or dtype.numpy.kind == "f"
    return f"Send a value, or set --missing{'' if supports_nan else ' NAME=VALUE'}."


def get_fill_value(spec: TensorSpec, options: Options, column: str, has_default: bool) -> Any:
    """Return the replacement for a missing value of this input, or None if there is none.

    A value for all columns applies to the numeric inputs if it is a number, else to the string
    inputs. It does not apply if the graph `has_default`.
    """
    fills = options.missing if isinstance(options.missing, Mapping) else {"*": options.missing}
    for name in (column, spec.name):
        if name in fills:
            if (value := _convert_fill(fills[name], spec)) is None:
                raise UsageError(
                    f"missing={format_value(fills[name])} is not a valid value for {spec}."
                )
            return value
    fill = fills.get("*")
    if has_default or fill is None or spec.dtype.is_string != (_parse_number(fill) is None):
        return None
    return _convert_fill(fill, spec)


def fill_missing(value: Any, fill: Any, matches_tokens: bool = False) -> Any:
    """Replace each null and NaN, and optionally each of MISSING_VALUE_TOKENS, with `fill`."""
    if fill is None:
        return value
    if type(value) is str:
        return fill if matches_tokens and value.casefold() in MISSING_VALUE_TOKENS else value
    if isinstance(value, np.ndarray):
        has_nan = value.dtype.kind == "f" and fill == fill and np.isnan(value).any()
        return np.where(np.isnan(value), fill, value) if has_nan else value
    if not isinstance(value, list):
        return fill if value is None or (type(value) is float and value != value) else value
    if set(map(type, value)) <= ({int} if matches_tokens else {int, str}):
        return value
    return [fill_missing(item, fill, matches_tokens) for item in value]


def _convert_fill(value: Any, spec: TensorSpec) -> Any:
    if spec.dtype.is_string:
        return str(value)
    if (number := _parse_number(value)) is None or spec.dtype.numpy.kind in "fc":
        return number
    if not number.is_integer():
        return None
    integer = value if isinstance(value, int) else int(number)
    return bool(integer) if spec.dtype.name == "bool" else integer


def _parse_number(value: Any) -> float | None:
    try:
        return float(BOOLEAN_TOKENS.get(str(value).lower(), value))
    except (TypeError, ValueError):
        return None
