"""Matches a request's values to the signature's inputs."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from itertools import chain, repeat
from operator import itemgetter
from typing import Any

import numpy as np

from inference_kit.errors import BadRequest, SchemaMismatchError, format_names, format_value
from inference_kit.runtime import budget
from inference_kit.tensors.nested import is_b64
from inference_kit.tensors.payload import Payload, RequestLayout
from inference_kit.tensors.signature import REQUEST_INPUTS_SIGNATURE, Signature

DEFAULT_INPUT_NAME = (
    "inputs"  # the key under which a script receives an unnamed value that matches no input
)


def match_input_names(
    payload: Payload, signature: Signature, strict: bool
) -> tuple[dict[str, Any], RequestLayout]:
    """Return the values by name, with rows of objects transposed to columns, and their layout."""
    values, form = payload.values, payload.layout
    if type(values) is not list and isinstance(values, Mapping) and not is_b64(values):
        if form is not RequestLayout.INSTANCE or not are_features(values, form, signature):
            return dict(values), form
        values = [dict(values)]
    if isinstance(values, list) and values and type(values[0]) is dict and not is_b64(values[0]):
        if set(map(type, values)) != {dict}:
            row = next(n for n, value in enumerate(values) if type(value) is not dict)
            raise BadRequest(f"Row {row} is {format_value(values[row])}, but row 0 is an object.")
        if are_features(values[0], form, signature):
            columns = build_feature_columns(values, payload.shared_features or {})
            return columns, form if form is RequestLayout.EXAMPLES else RequestLayout.RECORDS
        return _transpose_rows(values, signature), RequestLayout.RECORDS
    if signature.name == REQUEST_INPUTS_SIGNATURE and _has_text_pairs(values, signature):
        return dict(
            zip(signature.inputs, map(list, zip(*values, strict=True)), strict=True)
        ), RequestLayout.RECORDS
    name = get_single_input_name(signature) or (None if strict else DEFAULT_INPUT_NAME)
    if name is None:
        raise SchemaMismatchError(
            f"The request has no input names, but the model takes {signature.describe_inputs()}. "
            'Name them: {"inputs": {"NAME": ...}} in JSON, or application/x-npz.'
        )
    return {name: values}, RequestLayout.ROWS if form is RequestLayout.EXAMPLES else form


def get_single_input_name(signature: Signature) -> str | None:
    """Return the name of the only input, or of the only required one."""
    if len(signature.inputs) == 1:
        return next(iter(signature.inputs))
    parts = {part for composite in signature.composites.values() for part in composite.parts}
    required = [name for name, spec in signature.inputs.items() if not spec.optional]
    names = [*signature.composites, *(name for name in required if name not in parts)]
    return names[0] if len(names) == 1 else None


def find_unused_inputs(names: Collection[str], signature: Signature) -> set[str]:
    """Return the optional inputs that are not in `names`, not even misspelled."""
    absent = [
        name for name, spec in signature.inputs.items() if spec.optional and name not in names
    ]
    unknown = [name.lower() for name in names if name not in signature.inputs] if absent else []
    return {name for name in absent if not get_close_matches(name, unknown, 1, 0.8)}


def are_features(named: Mapping[str, Any], form: RequestLayout, signature: Signature) -> bool:
    """Whether the names are tf.Example features rather than inputs."""
    name = signature.example_input
    return form is RequestLayout.EXAMPLES or (
        name is not None and (name not in named or name in signature.features)
    )


def check_names(named: Mapping[str, Any], signature: Signature) -> None:
    if named.keys() == signature.inputs.keys():
        return
    extra = named.keys() - signature.inputs.keys()
    missing = {name for name, spec in signature.inputs.items() if not spec.optional} - named.keys()
    problems = [f"lacks {format_names(missing)}"] * bool(missing)
    problems += [f"has {format_names(extra)}, which the model does not take"] * bool(extra)
    if not problems:
        return
    hint = ""
    if signature.composites:
        hint = f" Or send nested lists as {format_names(signature.composites)}."
    elif len(signature.inputs) == len(missing) == 1 < len(extra):
        hint = " To feed it from several fields, name them in order in --columns."
    elif any(f"{name}_1" in missing for name in signature.inputs):
        hint = (
            " Inputs named NAME, NAME_1, ... may be the parts of one ragged tensor (values, row "
            "splits) or sparse tensor (indices, values, dense shape): send each part."
        )
    raise SchemaMismatchError(
        f"The request {' and '.join(problems)}. Signature {format_value(signature.name)} takes "
        f"{signature.describe_inputs()}.{hint}"
    )


def build_feature_columns(rows: list[dict[str, Any]], shared: Mapping[str, Any]) -> dict[str, Any]:
    """Return a column for each name, with None where a row omits it."""
    names = dict.fromkeys(chain(shared, *rows))
    budget.reserve_memory(
        24 * len(names) * len(rows), f"{len(rows):,} rows of {len(names):,} features"
    )
    columns = {n: list(map(dict.get, rows, repeat(n), repeat(shared.get(n)))) for n in names}
    return columns or {"": [None] * len(rows)}  # preserves the row count if all values are defaults


def _has_text_pairs(rows: Any, signature: Signature) -> bool:
    """Whether rows such as ["query", "passage"] match two declared text inputs by position."""
    specs = signature.inputs.values()
    return (
        [(spec.dtype.is_string, spec.shape) for spec in specs] == [(True, (-1,))] * 2
        and (isinstance(rows, list) or np.ndim(rows) == 2)
        and len(rows) > 0
        and all(isinstance(row, list | np.ndarray) and len(row) == 2 for row in rows)
    )


def _transpose_rows(rows: list[dict[str, Any]], signature: Signature) -> dict[str, Any]:
    try:
        if len(set(map(len, rows))) == 1:
            return {name: list(map(itemgetter(name), rows)) for name in rows[0]}
    except KeyError:
        pass
    if signature.inputs and all(row.keys() >= signature.inputs.keys() for row in rows):
        return build_feature_columns(rows, {})  # they differ only in fields that are no inputs
    row = next(n for n, row in enumerate(rows) if row.keys() != rows[0].keys())
    raise BadRequest(
        f"Row {row} has {format_names(rows[row])}, but row 0 has {format_names(rows[0])}. "
        "Give every row the same inputs."
    )
