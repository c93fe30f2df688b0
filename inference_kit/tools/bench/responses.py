"""Parses a response body into named arrays, for `compare_outputs`."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from inference_kit.codecs import npy, npz
from inference_kit.tensors.dtypes import Array

_DECIMAL_PATTERN = re.compile(rb"(-?\d+\.\d+(?:e[-+]?\d+)?)")


def parse_response_arrays(body: bytes) -> dict[str, Array]:
    """Return the arrays of an npy or npz body, or JSON values by their dotted key path."""
    if body.startswith(b"\x93NUMPY"):
        return {"": npy.read_array(body)}
    if body.startswith(b"PK\x03\x04"):
        return dict(npz.read_arrays(body))
    try:
        documents = _parse_json_documents(body)
    except ValueError:
        return _parse_text(body)
    columns: dict[str, list[Any]] = defaultdict(list)
    for key_path, values in _flatten_json(documents, ""):
        columns[key_path] += values
    return {key_path: np.array(values) for key_path, values in columns.items()}


def _parse_text(body: bytes) -> dict[str, Array]:
    """Separate the decimals from other text, as in CSV, so that a tolerance applies to them."""
    parts = _DECIMAL_PATTERN.split(body)
    return {"text": np.array(parts[::2], object), "numbers": np.array([*map(float, parts[1::2])])}


def _parse_json_documents(body: bytes) -> list[Any]:
    try:
        return [json.loads(body)]
    except ValueError:
        return [json.loads(line) for line in body.splitlines()]


def _flatten_json(value: Any, key_path: str) -> Iterator[tuple[str, list[Any]]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten_json(item, f"{key_path}.{key}".lstrip("."))
    elif not isinstance(value, list):
        yield key_path, [value]
    elif {dict, list}.isdisjoint(map(type, value)):
        yield key_path, value
    else:
        for item in value:
            yield from _flatten_json(item, key_path)
