"""Compares a response with the user's reference file, `--expect`."""

import csv
import io
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from inference_kit.client import payloads
from inference_kit.codecs import media
from inference_kit.errors import UsageError, format_names, format_value
from inference_kit.tools.comparison import compare_outputs

_WRAPPER_KEYS = ({"predictions"}, {"outputs"}, {"results"})
_DELIMITERS = {media.CSV: ",", media.TSV: "\t"}
_PARSE_ERRORS = (ValueError, EOFError, csv.Error, BadZipFile)


class Expectation:
    def __init__(self, path: Path, tolerance: float | None) -> None:
        self.path, self._tolerance = path, tolerance
        body = path.read_bytes()
        self._content_type = payloads.detect_content_type(path, body)
        if self._content_type == media.BINARY:
            with suppress(ValueError):
                json.loads(body)
                self._content_type = media.JSON
        try:
            self._expected = _parse_body(body, self._content_type)
        except _PARSE_ERRORS as error:
            raise UsageError(f"--expect: {path} is not {self._content_type}: {error}") from None
        if not _count_values(self._expected):
            raise UsageError(f"--expect: {path} has no values, so every response would pass.")

    @property
    def accept(self) -> str:
        """The Accept header that requests the reference's format."""
        if self._content_type in (media.NPY, media.NPZ):
            return payloads.ACCEPT
        is_text = self._content_type in (media.JSON, media.JSON_LINES, *_DELIMITERS)
        return self._content_type if is_text else "*/*"

    def find_mismatch(self, body: bytes, content_type: str) -> str | None:
        """Describe the first difference between a response and the reference."""
        declared_type = media.parse_media_type(content_type).name
        is_line_based = declared_type in (media.JSON_LINES, *_DELIMITERS)
        content_type = media.detect_by_magic_bytes(body) or (
            declared_type if is_line_based else media.JSON
        )
        try:
            actual = body if isinstance(self._expected, bytes) else _parse_body(body, content_type)
        except _PARSE_ERRORS:
            return f"the response is not {content_type}: {format_value(body)}."
        mismatch = next(self._compare_values("response", actual, self._expected), None)
        return mismatch and f"compared with {self.path}, {mismatch}."

    def _compare_values(self, location: str, actual: Any, expected: Any) -> Iterator[str]:
        if isinstance(actual, dict) != isinstance(expected, dict):
            actual, expected = _unwrap_single_value(actual), _unwrap_single_value(expected)
        if isinstance(actual, dict) and isinstance(expected, dict):
            if missing_names := expected.keys() - actual.keys():
                missing_text = format_names(missing_names)
                yield f"{location} lacks {missing_text}; it has {format_names(actual)}"
            for name in (name for name in expected if name in actual):
                item_location = f"{location}[{format_value(name)}]"
                yield from self._compare_values(item_location, actual[name], expected[name])
        elif isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray):
            if actual.squeeze().shape == expected.squeeze().shape:
                actual = actual.reshape(expected.shape)
            if mismatch := compare_outputs(actual, expected, self._tolerance, self._tolerance):
                yield location + mismatch.removeprefix("the output")
        elif _is_sequence(actual) and _is_sequence(expected):
            if len(actual) != len(expected):
                yield f"{location} has {len(actual)} items, expected {len(expected)}"
            for index, pair in enumerate(zip(actual, expected, strict=False)):
                items = map(_convert_to_arrays, pair)
                yield from self._compare_values(f"{location}[{index}]", *items)
        elif type(actual) is not type(expected) or actual != expected:
            yield f"{location} is {_describe_value(actual)}, expected {_describe_value(expected)}"


def _parse_body(body: bytes, content_type: str) -> Any:
    if content_type in (media.NPY, media.NPZ):
        arrays = np.load(io.BytesIO(body))
        return arrays if content_type == media.NPY else dict(arrays)
    if content_type == media.JSON:
        document = json.loads(body)
        is_wrapped = isinstance(document, dict) and document.keys() in _WRAPPER_KEYS
        return _convert_to_arrays(_unwrap_single_value(document) if is_wrapped else document)
    if content_type == media.JSON_LINES:
        return _convert_to_arrays([json.loads(line) for line in body.splitlines() if line.strip()])
    if delimiter := _DELIMITERS.get(content_type):
        lines = csv.reader(io.StringIO(body.decode("utf-8-sig")), delimiter=delimiter)
        rows = [list(map(_parse_cell, row)) for row in lines if row]
        has_numbers = [any(not isinstance(cell, str) for cell in row) for row in rows[:2]]
        has_header = has_numbers == [False, True]
        return _convert_to_arrays(rows[1:] if has_header else rows)
    return body


def _convert_to_arrays(value: Any) -> Any:
    """Convert numbers and strings to arrays, and objects with equal keys to columns."""
    if isinstance(value, dict):
        return {name: _convert_to_arrays(item) for name, item in value.items()}
    if isinstance(value, list) and value:
        if all(isinstance(row, dict) and row and row.keys() == value[0].keys() for row in value):
            return {name: _convert_to_arrays([row[name] for row in value]) for name in value[0]}
        leaf_types = {type(leaf) for leaf in _flatten_lists(value)}
        with suppress(ValueError):  # ragged rows
            if leaf_types <= {int, float, bool} or leaf_types == {str}:
                return np.array(value)
        return list(map(_convert_to_arrays, value))
    return np.array(value) if isinstance(value, int | float | str | np.generic) else value


def _flatten_lists(items: list[Any]) -> Iterator[Any]:
    for item in items:
        yield from _flatten_lists(item) if isinstance(item, list) else [item]


def _count_values(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_count_values, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, bytes) else int(np.size(value))


def _unwrap_single_value(value: Any) -> Any:
    return next(iter(value.values())) if isinstance(value, dict) and len(value) == 1 else value


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _describe_value(value: Any) -> str:
    return (
        f"an object with keys {format_names(value)}"
        if isinstance(value, dict)
        else format_value(value)
    )


def _parse_cell(text: str) -> int | float | str:
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return text
