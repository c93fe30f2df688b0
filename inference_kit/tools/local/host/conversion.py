"""Emulates the container's JavaScript, which converts JSON lines and CSV to TF Serving JSON."""

import csv
import json
import re

JSON_TYPES = ("application/json", "application/jsonlines", "application/jsons")
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?")


def convert_to_rest_body(media_type: str, body: bytes) -> bytes | None:
    """Return the body that nginx sends to TF Serving, or None for an unsupported `media_type`."""
    if media_type not in (*JSON_TYPES, "text/csv"):
        return None
    text = body.decode(errors="replace")
    return (_convert_csv(text) if media_type == "text/csv" else _convert_json(text)).encode()


def _convert_json(text: str) -> str:
    if re.search(r'"(instances|inputs|examples)"\s*:', text):
        return text
    if re.search(r"[}\]]\s*[\[{]", text):
        lines = _split_lines(text)
        instances = lines[0] if len(lines) == 1 else f"[{','.join(lines)}]"
    else:
        instances = text if re.match(r"\s*\[\s*\[", text) else f"[{text}]"
    return f'{{"instances":{instances}}}'


def _convert_csv(text: str) -> str:
    rows = [
        [_convert_cell(cell) for cell in next(csv.reader([line]))] for line in _split_lines(text)
    ]
    instances = (row[0] if len(row) == 1 else f"[{','.join(row)}]" for row in rows)
    return f'{{"instances":[{",".join(instances)}]}}'


def _convert_cell(text: str) -> str:
    return text.strip() if _NUMBER.fullmatch(text.strip()) else json.dumps(text)


def _split_lines(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]
