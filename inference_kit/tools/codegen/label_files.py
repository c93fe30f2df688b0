"""Parses a --labels file: plain or indexed lines, a table, JSON, or a pbtxt label map."""

import ast
import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.text_encoding import CUnescape

from inference_kit.errors import UsageError
from inference_kit.tools.files import read_text

type Entries = list[tuple[Any, Any]]  # index and name, not yet validated

_INDEX_KEYS = ("index", "id", "idx", "class_id", "class_index", "label_id")
_NAME_KEYS = ("display_name", "name", "class_name", "label_name", "label", "class", "category")
_HEADER = re.compile(
    r"#.*|(class[ _]?|label[ _]?)?(name|label|class|category|index|id)(e?s)?:?", re.I
)
_INDEX_HEADER = re.compile("id|index|num|code|class|label|value|target", re.I)
_NUMERIC_CELL = re.compile(r"^-?\d[\d.eE+]*[,;\t]|[,;\t]\s*-?\d[\d.eE+]*$")
_JSON_START = re.compile(r"""\s*[\[{]\s*(["'\[{\]}]|\d+\s*[:,\]])""")
_PBTXT_ITEM = re.compile(r"^\s*item\s*:?\s*\{", re.MULTILINE)
_PBTXT_TOKEN = re.compile(r"""#.*|([{}]|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[\w.-]+)""")
_INDEX_FIRST = re.compile(r"(?P<index>-?\d+)(?:\s*[,;:=|]\s*|[.)]\s+|\s+-\s+|\s+)(?P<name>.+)")
_INDEX_LAST = re.compile(r"(?P<name>.+?)(?:\s*[,;:=|\t]\s*|(?P<space> +))(?P<index>-?\d+)")


def read_labels(path: Path) -> list[str] | dict[int, str]:
    """Return names by index if the file states indices, else in order, with "" for a blank line."""
    text = read_text(path)
    lines = [line.strip() for line in text.rstrip().splitlines()]
    rows = [line for line in lines if line.strip(",;")]
    entries: Entries | None
    try:
        if _JSON_START.match(text):
            file_format = "JSON"
            document = _load_json(text)
            if isinstance(document, list) and all(isinstance(name, str) for name in document):
                return list(document)
            entries = _parse_json(document)
        elif _PBTXT_ITEM.search(text):
            file_format = "a pbtxt label map"
            entries = [_parse_record(item) for item in _parse_pbtxt(text)]
        else:
            file_format = "lines of text"
            entries = _parse_table(rows) or _parse_indexed_lines(rows)
        return _validate_entries(entries) if entries else _validate_plain_lines(lines)
    except ValueError as error:
        raise UsageError(
            f"Cannot read --labels {path} as {file_format}: {error}. Write one name per line, or "
            'JSON such as ["cat", "dog"] or {"1": "cat", "3": "dog"}.'
        ) from None


def _load_json(text: str) -> Any:
    """Parse JSON, or the same structure as Python prints it. Objects become tuples of pairs."""
    try:
        return json.loads(text, object_pairs_hook=tuple)
    except ValueError as error:
        try:
            document = ast.literal_eval(text.strip())
        except (SyntaxError, TypeError, ValueError):
            raise error from None
        return tuple(document.items()) if isinstance(document, dict) else document


def _parse_json(document: Any) -> Entries:
    if isinstance(document, tuple):  # config.json, or COCO annotations
        document = dict(document).get("id2label") or dict(document).get("categories") or document
    if isinstance(document, list) and all(isinstance(item, tuple | dict) for item in document):
        return [_parse_record(dict(item)) for item in document]
    if not isinstance(document, tuple) or not document:
        raise ValueError("expected a list of names, or an object that pairs names with indices")
    if all(type(value) is int for _, value in document):  # Keras's class_indices
        return [(index, name) for name, index in document]
    # Keras's imagenet_class_index.json has [WordNet ID, name] for each index.
    return [
        (
            index,
            name[1] if isinstance(name, list) and re.match(r"\['n\d{8}', ", str(name)) else name,
        )
        for index, name in document
    ]


def _parse_pbtxt(text: str) -> Iterator[dict[str, str]]:
    """Yield the scalar fields of each `item`, without those of nested messages."""
    tokens = [token for token in _PBTXT_TOKEN.findall(text) if token]
    depth, item = 0, dict[str, str]()
    for key, token in zip(["", *tokens], tokens, strict=False):
        depth += (token == "{") - (token == "}")
        if token == "}" and not depth:
            yield item
            item = {}
        elif depth == 1 and key in ("id", "name", "display_name"):
            item[key] = CUnescape(token[1:-1]).decode() if token[0] in "\"'" else token
    if depth:
        raise ValueError("its braces are unbalanced")


def _parse_record(record: dict[str, Any]) -> tuple[Any, Any]:
    index, name = (
        next((record[key] for key in keys if key in record), None)
        for keys in (_INDEX_KEYS, _NAME_KEYS)
    )
    if index is None or name is None:
        raise ValueError(f"an entry has the keys {list(record)}; expected an id and a name")
    return index, name


def _parse_table(lines: list[str]) -> Entries | None:
    """Parse delimited rows with a column of indices, and optionally a header."""
    for delimiter in "\t;,|":
        reader = csv.reader(
            [f"{line}\n" for line in lines], delimiter=delimiter, skipinitialspace=True
        )
        rows = [[cell.strip() for cell in row] for row in reader]
        if len(rows) < 2 or len({len(row) for row in rows}) > 1:
            continue
        columns = [column for column in zip(*rows, strict=True) if any(column)]
        indices = [column for column in columns if all(map(str.isdecimal, column[1:]))]
        if len(columns) < 2 or not indices:
            continue
        if len(columns) == 2 and len(indices) == 1:
            names = columns[columns[0] is indices[0]]
            has_header = bool(_INDEX_HEADER.search(indices[0][0]))
            return list(zip(indices[0], names, strict=True))[has_header:]
        header = [name.lower().replace(" ", "_") for name in rows[0]]
        return [_parse_record(dict(zip(header, row, strict=True))) for row in rows[1:]]
    return None


def _parse_indexed_lines(lines: list[str]) -> Entries | None:
    for pattern in (_INDEX_FIRST, _INDEX_LAST):
        matches = [match for line in lines if (match := pattern.fullmatch(line))]
        entries = [(int(match["index"]), match["name"].strip("\"'")) for match in matches]
        if 2 * len(entries) <= len(lines):
            continue
        is_repetitive = max(Counter(name for _, name in entries).values()) > max(1, len(lines) / 2)
        # "Class 1" and "iPhone 12" are names; "cat 1" above "dog 0" is a name and its index.
        if pattern is _INDEX_LAST and any(match["space"] for match in matches):
            indices = sorted(index for index, _ in entries)
            if is_repetitive or indices[0] > 1 or len(set(indices)) < len(lines):
                continue
        if is_repetitive:
            raise ValueError(f"the number in {matches[0][0]!r} may be an index or part of the name")
        if line := next((line for line in lines if not pattern.fullmatch(line)), None):
            raise ValueError(f"most lines have an index, but {line!r} has none")
        return entries
    return None


def _validate_entries(entries: Entries) -> dict[int, str]:
    labels: dict[int, str] = {}
    for index, name in entries:
        if not (str(index).isdecimal() and isinstance(name, str) and name):
            raise ValueError(f"expected an index from 0 and a name, got {index!r} and {name!r}")
        if labels.setdefault(int(index), name) != name:
            raise ValueError(f"index {index} is both {labels[int(index)]!r} and {name!r}")
    return dict(sorted(labels.items()))


def _validate_plain_lines(lines: list[str]) -> list[str]:
    if not any(lines):
        raise ValueError("it has no labels")
    first_line = next(filter(None, lines))
    if first_line.startswith(("<?xml", "- ", "//", "```")) or first_line.endswith((":", "{", "[")):
        raise ValueError(f"{first_line!r} starts XML, YAML or another unsupported format")
    if _HEADER.fullmatch(first_line) and first_line != "#":
        raise ValueError(f"the first line, {first_line!r}, may be a header or a label")
    if 2 * len(rows := list(filter(_NUMERIC_CELL.search, lines))) > len(lines):
        raise ValueError(f"{rows[0]!r} is a table row; expected a name and an integer index")
    if len(lines) == 1 and re.search(r"[,;\t]", first_line):
        raise ValueError("its only line may hold several labels")
    # A spreadsheet quotes cells, and may append empty ones.
    if all(line.endswith((",", ";")) for line in lines[:-1] or lines):
        lines = [line.rstrip(",;") for line in lines]
    return [re.sub(r'^"(.+)"$', lambda match: match[1].replace('""', '"'), line) for line in lines]
