"""The flags that configure table decoding, in a script or for one batch job."""

import argparse
import json
from typing import Any

from inference_kit.options import CHOICES

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "point": "."}
_OPTIONS = ("columns", "keep", "missing", "separator", "decimal", "header", "error_lines")


def add_table_arguments(parser: argparse.ArgumentParser, prefix: str = "") -> None:
    """Each flag's value is stored as `prefix` plus the option's name."""
    group = parser.add_argument_group("tables")

    def add_option(name: str, **keywords: Any) -> None:
        group.add_argument(
            f"--{name}", dest=prefix + name.replace("-", "_"), default=None, **keywords
        )

    add_option(
        "columns",
        type=_parse_columns,
        metavar="A,B",
        help="column names for a table with no header",
    )
    add_option(
        "keep", type=_parse_keep, metavar="A,B", help="copy these columns into each record's output"
    )
    add_option(
        "missing",
        type=_parse_missing,
        metavar="VALUE",
        help="replace missing values: nan, or age=30,city=?",
    )
    add_option(
        "separator",
        type=_parse_separator,
        choices=CHOICES["separator"],
        metavar="CHAR",
        help="the delimiter: , ; | or tab",
    )
    add_option(
        "decimal",
        type=_parse_separator,
        choices=CHOICES["decimal"],
        metavar="CHAR",
        help="the decimal separator: . or ,",
    )
    add_option(
        "header", action=argparse.BooleanOptionalAction, help="whether the table has a header"
    )
    add_option("error-lines", action="store_true", help="write an error line per invalid record")


def get_table_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in _OPTIONS if (value := getattr(args, name)) is not None}


def format_variable(name: str, value: Any) -> tuple[str, str]:
    """Return the name and value of the option's environment variable."""
    if isinstance(value, list):
        text = ",".join(item or "" for item in value)
    else:
        text = json.dumps(value) if isinstance(value, dict | bool) else str(value)
    return f"INFERENCE_KIT_{name.upper()}", text


def _parse_columns(text: str) -> list[str | None]:
    return [name.strip() or None for name in text.split(",")]


def _parse_keep(text: str) -> list[str]:
    return list(filter(None, _parse_columns(text)))


def _parse_separator(text: str) -> str:
    return _SEPARATOR_NAMES.get(text, text)


def _parse_missing(text: str) -> Any:
    """Parse `nan` (all columns), `age=30` (one column) or `nan,age=30` (both)."""
    pairs = [item.partition("=") for item in text.split(",")]
    fills = {
        name.strip() if equals else "*": _parse_fill_value(value if equals else name)
        for name, equals, value in pairs
    }
    if len(fills) < len(pairs):
        raise argparse.ArgumentTypeError(f"expected one VALUE or distinct NAME=VALUE, got {text!r}")
    return fills["*"] if list(fills) == ["*"] else fills


def _parse_fill_value(text: str) -> int | float | str:
    """Return a number only if it round-trips, since a string input may receive it: 007 is text."""
    text = text.strip()
    for number in (int, float):
        try:
            if str(number(text)) == text and text[-1].isdigit():
                return number(text)
        except ValueError:
            continue
    return text
