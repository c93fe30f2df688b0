"""Parses cells as numbers, with either decimal separator and with thousands separators."""

import re
from collections.abc import Iterable
from contextlib import suppress
from math import isinf
from typing import Any, NamedTuple

import numpy as np

from inference_kit.tensors.dtypes import Array, DType
from inference_kit.tensors.missing import BOOLEAN_TOKENS, MISSING_VALUE_TOKENS
from inference_kit.tensors.nested import MAX_EXACT_FLOAT

MISSING_REASON = "is missing"
is_number = re.compile(  # with any separators
    r"(?=.{0,400}$)\s*([-+\u2212]?[.,]?\d[\d.,]*([\s'\u2019]\d{3}[\d.,]*)*(e[-+]?\d+)?"
    r"|[-+]?(nan|inf|infinity)|true|false)\s*",
    re.I,
).fullmatch

_WIDE_TYPES = {"b": np.bool_, "f": np.float64, "c": np.complex128}
_MAX_CELL_LENGTH = 1000
_GROUP_SEPARATORS = " \u00a0\u202f'\u2019"
_NUMBER = r"[-+]?(\d*|[1-9]\d{{0,2}}([{groups}]\d{{3}})+)([{decimal}]\d*)?([eE][-+]?\d+)?"
_MATCH_BY_DECIMAL = {
    decimal: re.compile(_NUMBER.format(groups=group + _GROUP_SEPARATORS, decimal=decimal)).fullmatch
    for decimal, group in (".,", ",.")
}
# 1,234 and 1.234 have two interpretations, and 100 200 may be a list.
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}(?:([.,])\d{3}|( )[1-9]\d\d(?: [1-9]\d\d)*(?:\.\d*)?)")
_NORMALIZE_DIGITS = str.maketrans("23456789\u2212", "11111111-")  # leaves few distinct cells


class NumberFormat(NamedTuple):
    decimal: str | None  # None: each cell's own
    ambiguous: str = ""  # the separators for which a cell with two interpretations is an error

    def is_unambiguous(self, has_points: bool, has_commas: bool) -> bool:
        """Return whether every point or comma can be read as the decimal separator."""
        if has_commas:
            return not has_points and self.decimal == "," and "," not in self.ambiguous
        return not has_points or (self.decimal != "," and "." not in self.ambiguous)


def is_number_or_missing(cell: str) -> bool:
    return bool(is_number(cell)) or cell.strip().casefold() in MISSING_VALUE_TOKENS


def find_decimal_separators(cells: Iterable[str]) -> set[str]:
    """Return the decimal separators of unambiguous cells, and ".," for a cell like 1.234,5."""
    separators = set()
    for cell in map(str.strip, set("\n".join(cells).translate(_NORMALIZE_DIGITS).split("\n"))):
        valid = [key for key, match in _MATCH_BY_DECIMAL.items() if match(cell[:_MAX_CELL_LENGTH])]
        if len(valid) == 1 and cell not in ".,":
            separators |= {",", ".,"} if valid == [","] and "." in cell else set(valid)
    return separators


def choose_number_format(separators: set[str], delimiter: str, decimal: str | None) -> NumberFormat:
    """Return the table's format: by the `decimal` option, else by `find_decimal_separators`."""
    if decimal:
        return NumberFormat(decimal)
    if separators >= {".", ","}:
        return NumberFormat("," if delimiter == ";" else ".", " ," if delimiter == "," else " ,.")
    if "," in separators:  # in a comma-delimited table, "12,34" may be a typo for "12,345"
        return NumberFormat(",", " " + "," * (delimiter == ",") + "." * (".," not in separators))
    if separators:
        return NumberFormat(".", " ")
    return NumberFormat(None, " ,." if delimiter == ";" else " ,")


def get_wide_type(dtype: DType) -> type:
    """Return the type that cells are parsed into. `cast` narrows it and checks the range."""
    return np.uint64 if dtype.name == "uint64" else _WIDE_TYPES.get(dtype.numpy.kind, np.int64)


def parse_numbers(
    cells: list[str], dtype: DType, number_format: NumberFormat
) -> tuple[Array, dict[str, str]]:
    """Return the values, with 0 for an invalid cell, and the reason for each invalid cell."""
    wide_type, kind, text = get_wide_type(dtype), dtype.numpy.kind, "".join(cells)
    if kind in "iuf" and "_" not in text and number_format.is_unambiguous("." in text, "," in text):
        literals = [cell.replace(",", ".") for cell in cells] if "," in text else cells
        with suppress(ValueError, OverflowError):
            array: Array = np.fromiter(map(float if kind == "f" else int, literals), wide_type)
            if not np.isinf(array).any() and not (wide_type is np.uint64 and "-" in text):
                return array, {}
    values, reasons = dict.fromkeys(cells, 0), {}
    for cell in values:
        try:
            values[cell] = _parse_number(cell.strip(), kind, wide_type, number_format)
        except ValueError as error:
            is_missing = cell.strip().casefold() in MISSING_VALUE_TOKENS
            reasons[cell] = MISSING_REASON if is_missing else str(error)
    return np.fromiter(map(values.__getitem__, cells), wide_type, len(cells)), reasons


def _parse_number(cell: str, kind: str, wide_type: type, number_format: NumberFormat) -> Any:
    if len(cell) > _MAX_CELL_LENGTH:
        raise ValueError(f"is longer than a number's {_MAX_CELL_LENGTH} characters")
    if cell.lower() in BOOLEAN_TOKENS:
        return BOOLEAN_TOKENS[cell.lower()]
    if kind == "b" and cell not in ("0", "1"):
        raise ValueError("is not a boolean; expected true, false, 1 or 0")
    literal = cell if kind == "c" else _convert_to_literal(cell, number_format)
    try:
        if kind == "c":
            return complex(literal.replace("_", "?"))
        number = float(literal.replace("_", "?"))  # Python accepts 1_0
    except ValueError:
        raise ValueError("is not a number") from None
    if isinf(number) and "inf" not in literal.lower():
        raise ValueError("overflows float64")
    if kind == "f":
        return number
    if not number.is_integer():
        raise ValueError("is not an integer")
    if abs(number) >= MAX_EXACT_FLOAT and not literal.lstrip("+-").isdigit():
        raise ValueError("has lost digits as a float; write it as an integer")
    integer = int(literal if abs(number) >= MAX_EXACT_FLOAT else number)
    if not (0 <= integer < 2**64 if wide_type is np.uint64 else -(2**63) <= integer < 2**63):
        raise ValueError(f"is out of range for {wide_type.__name__}")
    return integer


def _convert_to_literal(cell: str, number_format: NumberFormat) -> str:
    """Return the cell with a decimal point and no thousands separators."""
    if cell.replace(".", "", 1).isdigit() and number_format.is_unambiguous("." in cell, False):
        return cell
    cell = cell.replace("\u2212", "-")
    if (match := _AMBIGUOUS.fullmatch(cell)) and (match[1] or match[2]) in number_format.ambiguous:
        raise ValueError("is ambiguous: it may have a thousands separator. Set --decimal")
    for decimal in number_format.decimal or ".,":
        if _MATCH_BY_DECIMAL[decimal](cell):
            group = "." if decimal == "," else ","
            return re.sub(f"[{group}{_GROUP_SEPARATORS}]", "", cell).replace(",", ".")
    if any(matches(cell) for matches in _MATCH_BY_DECIMAL.values()):
        raise ValueError(f"conflicts with the table's --decimal {number_format.decimal!r}")
    return cell
