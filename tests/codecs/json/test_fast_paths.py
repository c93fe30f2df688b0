"""Each fast path returns what the standard library's json module would, or None."""

import json
import os
import random

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from inference_kit.codecs.json import documents, numeric_rows, reading, writing
from inference_kit.options import Options
from inference_kit.tensors.ndarrays import make_object_array

ROUNDS = int(os.environ.get("MUTATION_ROUNDS", 3_000))
NESTED = st.recursive(st.integers(-9, 9), lambda inner: st.lists(inner, max_size=3), max_leaves=12)
NUMBERS = [1, -2.5, [1], [3, 4.5], [[1, 2]], [[1], [2]], 2**53 + 1]
OTHERS = [True, None, "a", "}, {", [], ["a"], {"a": 1}]
EDITS = [*'{}[]",: 1\n', "}, {", "],[", "]\n[", "}\n{", "{}", '"a": 1, ', "\\", ""]
SPACES = pytest.mark.parametrize("space", ["", " " * 10_000], ids=["short lists", "long lists"])


@SPACES
@given(st.lists(NESTED, max_size=3))
@example([[1, 2], [3], [4, 5, 6]])
@example([[1, 2], [3, [4]]])
@example([[[1], [2]], [[[3]], 4]])
def test_numeric_parser_equals_json_loads(space, value):
    actual = reading.parse_numeric_json((json.dumps({"a": value}) + space).encode(), 64)
    assert actual is None or actual["a"].tolist() == value


@SPACES
def test_numeric_parser_declines_duplicate_keys(space):
    text = '{"a": [[[1], [2]], [[3], [4]]], "b": 1, "c": [5]}' + space
    assert reading.parse_numeric_json(text.encode(), 64)["a"].tolist() == [[[1], [2]], [[3], [4]]]
    assert reading.parse_numeric_json(text.replace('"c": [5]', '"b": 2').encode(), 64) is None


def mutate_text(rng, text):
    for _ in range(rng.choice([0, 1, 1, 2])):
        at = rng.randrange(len(text) + 1)
        if rng.random() < 0.3:  # swap a comma and a line break
            text = text[:at] + text[at:].replace("\n", "\0", 1)
            text = text.replace(",", "\n", 1).replace("\0", ",")
        else:
            text = text[:at] + rng.choice(EDITS) + text[at + rng.randint(0, 2) :]
    return text


def generate_object_rows(rng):
    first = {name: rng.choice(NUMBERS) for name in rng.sample(["a", "b", "}", "x1"], 2)}
    rows = [dict(first) for _ in range(rng.randint(1, 3))]
    changed = [{**first, rng.choice([*first, "c"]): rng.choice(NUMBERS + OTHERS)}, first, first]
    rows[rng.randrange(len(rows))] = rng.choice([*changed, dict(reversed(first.items())), {}, 5])
    return rows


def convert_to_rows(columns):
    cells = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in cells]


def test_parse_lines_equals_json_loads():
    rng, actual = random.Random(0), 0
    for _ in range(ROUNDS):
        text = mutate_text(rng, "\n".join([json.dumps(rng.choice(NUMBERS))] * rng.randint(1, 3)))
        if (array := numeric_rows.parse_lines(text.encode(), 64)) is not None:
            assert array.tolist() == list(map(json.loads, text.split("\n"))), text
            actual += 1
    assert actual > ROUNDS / 10


@pytest.mark.parametrize("layout", ["lines", "list", "instances"])
def test_parse_objects_equals_json_loads(monkeypatch, layout):
    monkeypatch.setattr(reading, "MIN_SIMDJSON_BYTES", 0)
    rng, actual = random.Random(0), 0
    for _ in range(ROUNDS):
        rows, style = generate_object_rows(rng), {"separators": rng.choice([None, (",", ":")])}
        if layout == "lines":
            text = mutate_text(rng, "\n".join(json.dumps(row, **style) for row in rows))
            if columns := numeric_rows.parse_objects(text.encode(), b"\n", 64):
                assert convert_to_rows(columns) == list(map(json.loads, text.split("\n"))), text
        else:
            text = mutate_text(
                rng, json.dumps(rows if layout == "list" else {layout: rows}, **style)
            )
            if columns := documents.decode_numeric_objects(text.encode(), Options()):
                rows = convert_to_rows(columns.read_payload(None).values)
                assert json.loads(text) in (rows, {"instances": rows}), text
        actual += bool(columns)
    assert actual > ROUNDS / 20


@given(st.recursive(st.text('[]{}"\\a'), lambda inner: st.lists(inner, max_size=2), max_leaves=6))
def test_is_deeper_than_matches_recursive_depth(value):
    def get_depth(item):
        return 1 + max(map(get_depth, item), default=0) if isinstance(item, list) else 0

    for limit in range(4):
        assert reading.is_deeper_than(json.dumps(value).encode(), limit) == (
            get_depth(value) > limit
        )


ROW_SHAPES = hnp.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=4)


@pytest.mark.parametrize("chunk", [1, 3, 1000])
@given(data=st.data(), count=st.integers(1, 5))
def test_chunked_encoding_equals_json_dumps(monkeypatch, chunk, data, count):
    monkeypatch.setattr(writing, "_CHUNK_VALUES", chunk)
    numbers = data.draw(hnp.arrays("f8", (count, *data.draw(ROW_SHAPES))))
    texts = data.draw(
        hnp.arrays(object, (count, *data.draw(ROW_SHAPES)), elements=st.text('é"\\\n\x7f],[null'))
    )
    encoded = make_object_array([text.encode() for text in texts.ravel()], texts.shape)
    for array, expected in [(numbers, numbers), (texts, texts), (encoded, texts)]:
        assert repr(json.loads(b"".join(writing.iterate_chunks(array, "")))) == repr(
            expected.tolist()
        )
    rows = b"".join(writing.iterate_rows({"n": numbers, "t": encoded}, b"\n")).split(b"\n")
    assert repr(list(map(json.loads, rows))) == repr(convert_to_rows({"n": numbers, "t": texts}))


def test_named_integers_stay_exact_beside_a_column_of_floats():
    rows = [{"ids": [at, 2**53 + 1], "x": at / 4} for at in range(2000)]
    columns = (
        documents.decode_numeric_objects(json.dumps(rows).encode(), Options())
        .read_payload(None)
        .values
    )
    assert (columns["ids"].dtype, convert_to_rows(columns)) == (np.int64, rows)
