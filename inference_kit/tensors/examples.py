"""Serializes features as tf.Examples, one column at a time."""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from itertools import accumulate, chain, compress, islice, pairwise, repeat
from math import prod
from operator import add, itemgetter
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from inference_kit.errors import BadRequest, SchemaMismatchError, format_names, format_value
from inference_kit.runtime import budget
from inference_kit.runtime.scope import check_deadline
from inference_kit.tensors import missing, nested
from inference_kit.tensors.casting import cast_array
from inference_kit.tensors.dtypes import DTYPES, Array, DType
from inference_kit.tensors.naming import get_single_input_name
from inference_kit.tensors.ndarrays import get_text_bytes, has_python_objects, make_object_array
from inference_kit.tensors.payload import RequestLayout
from inference_kit.tensors.protos import wire
from inference_kit.tensors.protos.messages import pb
from inference_kit.tensors.signature import Feature, Signature, format_shape

_LIST_FIELDS = {"string": 1, "float32": 2, "int64": 3}
_CHUNK_ROWS = 1 << 12  # bounds the memory of intermediate results
_get_first_byte = itemgetter(slice(1))
_EXAMPLE_STARTS = {b"", b"\n"}  # an empty message, or the tag of its only field
_encode_varint = lru_cache(maxsize=1 << 14)(wire.encode_varint)


def serialize_features(
    values: Mapping[str, Any], layout: RequestLayout, signature: Signature
) -> dict[str, Any]:
    """Return the model's inputs, with the features among `values` serialized as Examples."""
    target, features = (
        signature.example_input or get_single_input_name(signature) or "",
        signature.features,
    )
    if target not in signature.inputs or not signature.inputs[target].dtype.is_string:
        raise BadRequest(
            f'"examples" are for a model that parses tf.Example; this one takes '
            f'{signature.describe_inputs()}. Send "instances".'
        )
    counts = {len(v) if isinstance(v, list) or np.ndim(v) else -1 for v in values.values()}
    if len(counts) != 1 or counts == {-1}:
        raise BadRequest(f"The features {format_names(values)} must be lists of one length.")
    others = (signature.inputs.keys() & values.keys()) - features.keys() - {target}
    unknown = values.keys() - features.keys() - others - {""} if features else set()
    # A misspelled feature would silently get its default. TF Serving allows that in "examples".
    if unknown and layout is not RequestLayout.EXAMPLES:
        raise SchemaMismatchError(
            f"The model reads no feature {format_names(unknown)}; it reads "
            f"{format_names(features)}."
        )
    columns = {name: column for name, column in values.items() if name not in unknown | others}
    return {name: values[name] for name in others} | {
        target: build_examples(columns, features, *counts)
    }


def wrap_in_examples(values: Array, features: Mapping[str, Feature]) -> Array:
    """Wrap each text or file that is not a serialized Example in one, as its string feature."""
    if not features or values.dtype.kind not in "OSU":
        return values
    if set(map(_get_first_byte, values.ravel().tolist())) <= _EXAMPLE_STARTS:
        return values
    items = make_object_array(values.ravel().tolist())
    if not (indices := [index for index, item in enumerate(items) if not _is_example(item)]):
        return values
    texts = [feature for feature in features.values() if feature.dtype.is_string]
    if len(texts) > 1:
        texts = [text for text in texts if text.required or text.name.endswith("encoded")]
    if len(texts) != 1:
        raise BadRequest(
            f"{format_value(items[indices[0]][:20])} is not a serialized tf.Example. Send the "
            f"features by name: {format_names(features)}."
        )
    items[indices] = build_examples(
        {texts[0].name: items[indices].tolist()}, features, len(indices)
    )
    return items.reshape(values.shape)


def build_examples(
    columns: Mapping[str, Any], features: Mapping[str, Feature], count: int
) -> Array:
    """`columns` has `count` values for each feature, with None where a row omits it."""
    for declared in features.values():
        if declared.required and declared.name not in columns:
            raise _make_missing_feature_error(declared, 0, features)
    # A lower bound on the size per row: names, framing and object overhead.
    min_bytes = sum(
        len(name) + 10 for name, column in columns.items() if not has_python_objects(column)
    )
    budget.check_memory_limit(
        count * (120 + (1 + budget.INPUT_COPIES) * min_bytes), f"{count:,} tf.Examples"
    )
    entries = []
    for name, column in columns.items():
        check_deadline()
        feature, present = features.get(name), None
        if has_python_objects(column) and type(None) in set(map(type, column)):
            present = [value is not None for value in column]
            if feature and feature.required:
                raise _make_missing_feature_error(feature, present.index(False), features)
            column = list(compress(column, present))
        encoded = _encode_feature(name, column, feature)
        entries.append(_insert_empty_entries(encoded, present) if present else encoded)
    bodies = map(b"".join, zip(*entries, strict=True)) if entries else repeat(b"", count)
    examples: list[bytes] = []
    while chunk := list(islice(bodies, _CHUNK_ROWS)):
        check_deadline()
        budget.reserve_memory(sum(map(len, chunk)) + 56 * len(chunk), f"{count:,} tf.Examples")
        examples += _add_headers(chunk, lambda size: wire.encode_field_header(1, size))
    return make_object_array(examples)


def _insert_empty_entries(entries: Iterator[bytes], present: list[bool]) -> Iterator[bytes]:
    return (next(entries) if is_present else b"" for is_present in present)


def _is_example(value: bytes | str) -> bool:
    """TensorFlow silently parses most other bytes as an Example with no features."""
    if isinstance(value, bytes):
        return value[:1] in _EXAMPLE_STARTS
    try:
        return value[:1] == "\n" and bool(pb.Example.FromString(value.encode()).features.feature)
    except (DecodeError, ValueError):
        return False


def _make_missing_feature_error(
    feature: Feature, row: int, features: Mapping[str, Feature]
) -> SchemaMismatchError:
    return SchemaMismatchError(
        f"Row {row} lacks the feature {format_value(feature.name)} ({feature.dtype.name} "
        f"{format_shape(feature.shape)}), which has no default. "
        f"{missing.format_hint(feature.dtype)} The features are {format_names(features)}."
    )


def _encode_feature(name: str, column: Any, feature: Feature | None) -> Iterator[bytes]:
    """Return the feature's serialized map entry for each row."""
    label = f"Feature {format_value(name)}" + (f" ({feature.dtype.name})" if feature else "")
    flat, sizes = _flatten_column(column, label, feature)
    if feature and feature.shape is not None and set(sizes) - {prod(feature.shape)}:
        row = next(n for n, size in enumerate(sizes) if size != prod(feature.shape))
        raise BadRequest(
            f"{label} has shape {[*feature.shape]}; row {row} has {sizes[row]} values."
        )
    # If the graph does not declare the feature, infer its dtype from the values like TF Serving.
    inferred = {"f": "float32", "O": "string", "S": "string", "U": "string"}.get(flat.dtype.kind)
    dtype = feature.dtype if feature else DTYPES[inferred or "int64"]
    flat = cast_array(flat, dtype, label, from_text=flat.dtype != bool)

    def iterate_chunks() -> Iterator[list[bytes]]:
        start = 0
        for row in range(0, len(sizes), _CHUNK_ROWS):
            chunk = sizes[row : row + _CHUNK_ROWS]
            values = flat[start : (start := start + sum(chunk))]
            size = 3 * (get_text_bytes(values) + len(name) * len(chunk))
            with budget.borrow_memory(size + 130 * len(values) * (dtype.name != "float32"), label):
                entries = _encode_entries(name, dtype, values, chunk)
            yield entries

    return chain.from_iterable(iterate_chunks())


def _encode_entries(name: str, dtype: DType, flat: Array, sizes: list[int]) -> list[bytes]:
    if dtype.name == "float32" and len(set(sizes)) == 1 and sizes[0]:
        lists = flat.astype("<f4").view(f"V{4 * sizes[0]}").tolist()
    elif dtype.name == "float32":
        raw = flat.astype("<f4").tobytes()
        bounds = pairwise(accumulate((4 * size for size in sizes), initial=0))
        lists = [raw[start:stop] for start, stop in bounds]
    else:
        values = flat.tolist()
        if dtype.is_string:
            lists = _add_headers(values, lambda size: wire.encode_field_header(1, size))
        else:
            lists = list(map(_encode_varint, values))
        if set(sizes) != {1}:
            bounds = pairwise(accumulate(sizes, initial=0))
            lists = [b"".join(lists[start:stop]) for start, stop in bounds]
    key = wire.encode_field(1, name.encode())

    def make_header(size: int) -> bytes:
        inner = b"" if dtype.is_string else wire.encode_field_header(1, size)
        inner = wire.encode_field_header(_LIST_FIELDS[dtype.name], len(inner) + size) + inner
        inner = key + wire.encode_field_header(2, len(inner) + size) + inner
        return wire.encode_field_header(1, len(inner) + size) + inner

    return _add_headers(lists, make_header)


def _flatten_column(column: Any, label: str, feature: Feature | None) -> tuple[Array, list[int]]:
    if isinstance(column, np.ndarray) and column.dtype != object:
        budget.reserve_memory(8 * len(column), label)
        return column.ravel(), [prod(column.shape[1:])] * len(column)
    rows = list(column)
    if list in (types := set(map(type, rows))) and len(types) > 1:
        rows = [row if type(row) is list else [row] for row in rows]
    lengths, leaves, types = nested.flatten_lists(rows, label)
    sizes = lengths[1] if len(lengths) > 1 else [1] * len(rows)
    if len(lengths) > 2:
        sizes = np.bincount(nested.compute_indices(lengths)[:, 0], minlength=len(rows)).tolist()
    return nested.make_flat_array(leaves, types, label, feature.dtype if feature else None), sizes


def _add_headers(contents: list[bytes], make_header: Callable[[int], bytes]) -> list[bytes]:
    """Prefix each item with its protobuf header, which is computed once per size."""
    sizes = list(map(len, contents))
    headers = {size: make_header(size) for size in set(sizes)}
    return list(map(add, map(headers.__getitem__, sizes), contents))
