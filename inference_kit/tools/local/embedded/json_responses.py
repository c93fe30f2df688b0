"""REST response bodies, with TF Serving's layouts and float precision."""

import base64
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from inference_kit.tools.local.embedded.status import StatusError
from inference_kit.tools.local.embedded.tensors import Array, format_dtype


def format_rows(outputs: Mapping[str, Array]) -> str:
    row_count = None
    for name, array in outputs.items():
        if array.ndim == 0:
            raise StatusError(f"Tensor name: {name} has no shape information ")
        if row_count not in (None, len(array)):
            raise StatusError(
                f"Tensor name: {name} has inconsistent batch size: {len(array)} "
                f"expecting: {row_count}"
            )
        row_count = len(array)
    values = {name: _to_json_values(name, array) for name, array in outputs.items()}
    if len(values) == 1:
        return _format_document("predictions", *values.values())
    by_row = zip(*values.values(), strict=True)
    return _format_document("predictions", [dict(zip(values, row, strict=True)) for row in by_row])


def format_columns(outputs: Mapping[str, Array]) -> str:
    values = {name: _to_json_values(name, array) for name, array in outputs.items()}
    return _format_document("outputs", values if len(values) > 1 else next(iter(values.values())))


def format_classifications(results: Iterable[Sequence[tuple[str, float]]]) -> str:
    return _format_document(
        "results",
        [[[label, _round_float(np.float32(score))] for label, score in row] for row in results],
    )


def format_regressions(values: Array) -> str:
    return _format_document("results", _to_json_values("", values))


def _format_document(key: str, value: Any) -> str:
    return f'{{\n    "{key}": {json.dumps(value, ensure_ascii=False)}\n}}'


def _to_json_values(name: str, array: Array) -> Any:
    """Return `array` as nested lists of JSON-serializable values."""
    dtype = array.dtype.name
    if dtype == "object":
        items = [
            {"b64": base64.b64encode(item).decode()}
            if name.endswith("_bytes")
            else item.decode(errors="surrogateescape")
            for item in array.flat
        ]
        return np.array(items, object).reshape(array.shape).tolist()
    if dtype == "float32":
        return np.array([_round_float(item) for item in array.flat]).reshape(array.shape).tolist()
    if dtype in ("float16", "bfloat16", "uint16", "complex64", "complex128"):
        raise StatusError(f"Failed to write JSON value for tensor type: {format_dtype(dtype)}")
    return array.tolist()


def _round_float(value: np.float32) -> float:
    """Round to six significant digits if that preserves the float32, else to nine."""
    six_digits = float(f"{value:.6g}")
    return six_digits if np.float32(six_digits) == value else float(f"{value:.9g}")
