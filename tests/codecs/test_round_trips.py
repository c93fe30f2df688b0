"""Every dtype and shape that a format supports round-trips through an echo model."""

import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from inference_kit.codecs import media, tfrecord
from tests.calling import encode_npz

REAL = ["float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16"]
REAL += ["uint32", "uint64", "bool"]
# Above 2 KiB, JSON takes the simdjson path.
ROWS = st.tuples(st.sampled_from([1, 2, 5, 400]), st.just(2))
few_examples = settings(max_examples=8)


@pytest.fixture
def call(call_tfs):
    return call_tfs


@pytest.mark.parametrize("dtype", [*REAL, "complex64", "complex128"])
@few_examples
@given(data=st.data())
def test_npy_and_npz_round_trip(call, dtype, data):
    array = data.draw(hnp.arrays(dtype, ROWS))
    from_npy = call(f"echo_{dtype}", array, accept="application/x-npy").arrays
    from_npz = call(
        f"echo_{dtype}", encode_npz(x=array), "application/x-npz", "application/x-npz"
    ).arrays
    np.testing.assert_array_equal(from_npy, array, strict=True)
    np.testing.assert_array_equal(from_npz["y"], array, strict=True)


TEXT_FORMATS = {
    "application/json": (
        lambda rows: json.dumps({"instances": rows}),
        lambda response: response.predictions,
    ),
    "application/jsonlines": (
        lambda rows: "\n".join(map(json.dumps, rows)),
        lambda response: [json.loads(line)["predictions"][0] for line in response.lines],
    ),
    "text/csv": (
        lambda rows: "\n".join(",".join(map(str, row)) for row in rows),
        lambda response: [json.loads(f"[{line}]") for line in response.lines],
    ),
}


@pytest.mark.parametrize("dtype", REAL)
@pytest.mark.parametrize("media", TEXT_FORMATS)
@few_examples
@given(data=st.data())
def test_text_formats_round_trip(call, dtype, media, data):
    array = data.draw(hnp.arrays(dtype, ROWS))
    write, read = TEXT_FORMATS[media]
    rows = read(call(f"echo_{dtype}", write(array.tolist()), media, media))
    np.testing.assert_array_equal(np.array(rows, dtype), array)


@given(hnp.arrays("f4", hnp.array_shapes(min_dims=0, max_dims=5, min_side=1, max_side=5)))
def test_every_shape_round_trips(call, array):
    as_json = call("echo_any_rank", {"inputs": array.tolist()}).json["outputs"]
    as_npy = call("echo_any_rank", array, accept="application/x-npy").arrays
    np.testing.assert_array_equal(np.array(as_json, "f4"), array, strict=True)
    np.testing.assert_array_equal(as_npy, array, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@given(array=hnp.arrays("f4", ROWS, elements=st.floats(-6e4, 6e4, width=32)))
def test_floats_narrow_as_tensorflow_narrows_them(call, dtype, array):
    import tensorflow as tf

    actual = call(f"echo_{dtype}", array, accept="application/x-npy").arrays
    expected = tf.cast(tf.cast(array, dtype), "float32").numpy()
    assert actual.dtype == (np.float16 if dtype == "float16" else np.float32)
    np.testing.assert_allclose(
        actual.astype("f4"), expected, rtol=0, atol=2e-38
    )  # it flushes subnormals


@given(st.lists(st.lists(st.text(), min_size=2, max_size=2), min_size=1, max_size=4))
def test_text_round_trips_in_json(call, rows):
    assert call("echo_string", {"instances": rows}).predictions == rows


CELLS = st.text(st.characters(codec="utf-8", exclude_characters="\r\n\0\ufeff"), min_size=1)


@given(st.lists(st.tuples(CELLS.map("k{}".format), CELLS).map(list), min_size=1, max_size=4))
def test_text_round_trips_in_csv(call, rows):
    stream = io.StringIO()
    csv.writer(stream, quoting=csv.QUOTE_ALL).writerows(rows)
    response = call("echo_string", stream.getvalue(), "text/csv", "text/csv")
    assert list(csv.reader(response.lines)) == rows


@pytest.mark.slow
def test_tfrecord_framing_matches_tensorflow(call, tmp_path):
    import tensorflow as tf

    records = [b"", b"abc", bytes(300)]
    with tf.io.TFRecordWriter(str(tmp_path / "file")) as writer:
        for record in records:
            writer.write(record)
    body = (tmp_path / "file").read_bytes()
    assert tfrecord.write_records(records) == body
    assert [row["length"] for row in call("byte_lengths", body, media.BINARY).predictions] == [
        0,
        3,
        300,
    ]
    assert call("byte_lengths", body.replace(b"abc", b"abd"), media.TFRECORD).has_error("record 1")
