"""Element-wise comparison of model outputs.

Exporter programs import this module in their own environments, so it imports only numpy.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

DEFAULT_RTOL = 1e-3
MAX_DEFAULT_ATOL = 1e-3
_FLOAT16_TOLERANCE_FACTOR = 10


def compare_outputs(
    actual: Any, expected: Any, rtol: float | None = None, atol: float | None = None
) -> str | None:
    """Describe the first mismatch between two arrays, or two mappings of name to array.

    Return None if they match. Floats match if |actual - expected| <= atol + rtol * |expected|;
    NaN and infinities match only themselves. Other dtypes must be equal, and a str equals its
    UTF-8 bytes.

    `rtol` defaults to DEFAULT_RTOL and `atol` to MAX_DEFAULT_ATOL, both times 10 for float16.
    The default `atol` shrinks for an output whose magnitudes are all below 10, so that errors in
    a small output are detected. No value, such as a mask of -1e9, increases it.
    """
    if not isinstance(expected, Mapping):
        mismatch = _compare_arrays(to_array(actual), to_array(expected), rtol, atol)
        return mismatch and f"the output {mismatch}"
    if actual.keys() != expected.keys():
        return f"the output names are {sorted(actual)}, expected {sorted(expected)}"
    for name in expected:
        mismatch = _compare_arrays(to_array(actual[name]), to_array(expected[name]), rtol, atol)
        if mismatch:
            return f"output {name!r} {mismatch}"
    return None


def describe_deviation(actual: Any, expected: Any) -> str:
    """Summarize how far a lower-precision array deviates. Raise ValueError if it is unusable."""
    if actual.shape != expected.shape:
        raise ValueError(f"an output has shape {actual.shape}, expected {expected.shape}")
    if expected.dtype.kind != "f":
        return f"{np.count_nonzero(actual != expected):,} of {expected.size:,} values changed"
    is_finite = np.isfinite(expected)
    max_error = np.abs(actual[is_finite] - expected[is_finite]).max(initial=0)
    if not np.isfinite(max_error):
        raise ValueError("an output contains NaN or infinity, expected finite values")
    max_magnitude = np.abs(expected[is_finite]).max(initial=0)
    description = f"max error {max_error:.2g}, max magnitude {max_magnitude:.2g}"
    if expected.ndim == 2 and expected.shape[1] > 1:
        changed_count = np.count_nonzero(actual.argmax(1) != expected.argmax(1))
        description += f", argmax changed in {changed_count:,} of {len(expected):,} rows"
    return description


def to_array(value: Any) -> Any:
    # np.asarray would strip the trailing null bytes of a scalar string.
    array = np.asarray(value, object if isinstance(value, bytes | str) else None)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def _compare_arrays(
    actual: Any, expected: Any, rtol: float | None, atol: float | None
) -> str | None:
    if actual.shape != expected.shape:
        return f"has shape {list(actual.shape)}, expected {list(expected.shape)}"
    matches = _match_elements(actual.ravel(), expected.ravel(), rtol, atol)
    if matches.all():
        return None
    flat_index = int(matches.argmin())
    index = [int(position) for position in np.unravel_index(flat_index, expected.shape)]
    return (
        f"differs in {np.count_nonzero(~matches)} of {matches.size} values; at index {index} it is "
        f"{_format_element(actual, flat_index)}, expected {_format_element(expected, flat_index)}"
    )


def _match_elements(actual: Any, expected: Any, rtol: float | None, atol: float | None) -> Any:
    dtype_kinds = {actual.dtype.kind, expected.dtype.kind}
    if dtype_kinds & set("OSU"):
        pairs = zip(actual.tolist(), expected.tolist(), strict=True)
        return np.array([_encode_text(left) == _encode_text(right) for left, right in pairs], bool)
    if dtype_kinds.isdisjoint("fc"):
        return actual == expected
    factor = _FLOAT16_TOLERANCE_FACTOR if np.float16 in (actual.dtype, expected.dtype) else 1
    expected = expected.astype(np.result_type(expected, np.float64))
    if rtol is None:
        rtol = factor * DEFAULT_RTOL
    if atol is None:
        max_magnitude = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        atol = factor * MAX_DEFAULT_ATOL * min(max_magnitude / 10, 1)
    return np.isclose(actual, expected, rtol, atol, equal_nan=True)


def _encode_text(value: Any) -> Any:
    return value.encode(errors="surrogatepass") if isinstance(value, str) else value


def _format_element(array: Any, flat_index: int) -> str:
    value = array.item(flat_index)
    return str(array.flat[flat_index]) if array.dtype.kind == "f" else repr(value)[:80]
