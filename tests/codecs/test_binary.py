"""npy, npz, TFRecord, multipart, and content negotiation."""

import base64
import io
import zipfile

import numpy as np
import pytest
import requests

from inference_kit.codecs import media, tfrecord
from inference_kit.codecs import npz as npz_format
from inference_kit.testing import Model
from tests.calling import encode_image, encode_npy, encode_npz
from tests.tables import encode_form

ROWS = np.array([[1.0, 2.0]])
IMAGE = np.arange(18, dtype="u1").reshape(2, 3, 3)


@pytest.mark.parametrize(
    "body", [encode_npy(ROWS), encode_npz(x=ROWS), encode_npz(ROWS, save=np.savez_compressed)]
)
@pytest.mark.parametrize("content_type", [media.BINARY, media.JSON, "file-path/raw-bytes"])
def test_arrays_are_detected_by_magic_bytes(call, body, content_type):
    assert call("echo_float32", body, content_type).predictions == [[1, 2]]


@pytest.mark.parametrize(
    "arrays", [{}, {"é/東京:0": ROWS, "none": np.zeros(0), "one": np.array(3)}]
)
def test_npz_response_is_a_valid_zip(arrays):
    body = io.BytesIO(npz_format.write_arrays(arrays))
    assert zipfile.ZipFile(body).testzip() is None
    body.seek(0)
    np.testing.assert_equal(dict(np.load(body)), arrays)


def test_unknown_bytes_feed_only_a_string_input(call):
    assert call("byte_lengths", b"\x01\x02\0", media.BINARY).predictions[0]["length"] == 3
    assert call("echo_float32", ROWS.tobytes(), media.BINARY).has_error(media.NPY)


def test_a_record_array_names_its_inputs(call):
    table = np.array([("a", 1.0)], [("name", "U3"), ("age", "f8")])
    assert call("mixed", table).predictions == [{"greeting": "hi a", "months": 12}]


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
@pytest.mark.parametrize("names", [["größe", "身長"], ["größe", "a\\"], ["\\😀", "'"]])
def test_every_npy_version_preserves_field_names(call, names):
    model = Model(lambda **inputs: inputs, dict.fromkeys(names, "float32"))
    table = np.array([(1, 2)], [(name, "f4") for name in names])
    assert call(model, table).predictions == [dict(zip(names, [1, 2], strict=True))]


def test_sdk_bytes_keep_trailing_zeros(call):
    assert call("byte_lengths", np.array(b"a\0\0")).predictions[0]["length"] == 3


@pytest.mark.parametrize(
    ("body", "content_type", "mention"),
    [
        (encode_npy(ROWS) * 2, media.NPY, "one complete file"),
        (ROWS.tobytes(), media.NPY, "numpy.save"),
        (encode_npy(np.zeros((1, 2), "M8[s]")), media.NPY, "datetime64"),
        (encode_npz(x=np.array([{}])), media.NPZ, "pickled"),
        (encode_npz(x=ROWS).replace(b"\xf0?", b"\xf1?"), media.NPZ, "CRC"),
    ],
)
def test_malformed_arrays_are_rejected(call, body, content_type, mention):
    assert call("echo_float32", body, content_type).has_error(mention)


@pytest.mark.parametrize(
    ("accept", "expected_type"),
    [
        ("application/json;q=0.1, application/x-npy", media.NPY),
        ("*/*, application/x-npy", media.NPY),
        ("text/html, */*;q=0.8", media.JSON),
        ("application/json;q=0, application/*", media.NPZ),
        ("TEXT/*", media.CSV),
        ("image/png, application/json;q=0.5", media.JSON),
    ],
)
def test_accept_selects_the_response_type(call, accept, expected_type):
    assert call("echo_float32", ROWS, accept=accept).content_type == expected_type


@pytest.mark.parametrize(
    ("model", "body", "accept", "supported_type"),
    [
        ("echo_float32", ROWS, "text/html", media.JSON),
        ("mixed", {"name": "a", "age": 1}, media.NPY, media.NPZ),
        ("echo_complex64", ROWS, media.JSON, media.NPZ),
        ("echo_text", ["a\0"], media.NPY, media.JSON),
    ],
)
def test_a_lossy_accept_names_a_format_that_works(call, model, body, accept, supported_type):
    assert call(model, body, accept=accept).has_error(supported_type, status=406)
    assert (
        call(model, body, accept=supported_type).status
        == call(model, body, accept="*/*").status
        == 200
    )


def test_a_tfrecord_that_fails_its_checksum_gets_an_error_line(call):
    body = tfrecord.write_records([b"a", b"bad", b"c"]).replace(b"bad", b"BAD")
    first, second, third = call(
        "echo_text", body, media.TFRECORD, media.CSV, error_lines=True
    ).lines
    assert (first, "checksum" in second, third) == ("a", True, "c")


def prepare_form(**parts):
    prepared = requests.Request("POST", "http://127.0.0.1", **parts).prepare()
    return prepared.body, prepared.headers["Content-Type"]


def test_parts_feed_inputs_by_name(call):
    body = prepare_form(files={"photo": encode_image(IMAGE)}, data={"weight": "0.5"})
    assert call("photo_and_weight", *body).predictions == [IMAGE.sum() / 2]
    parts = [("photo", "image/png", encode_image(IMAGE))] * 2 + [
        ("weight", media.NPY, encode_npy(ROWS[0]))
    ]
    assert call("photo_and_weight", *encode_form(parts)).predictions == [153, 306]


def test_uploads_of_any_name_feed_the_single_input(call):
    body, content_type = prepare_form(
        files=[("files[]", encode_image(IMAGE)), ("files[]", encode_image(IMAGE + 1))]
    )
    expected = [IMAGE.tolist(), (IMAGE + 1).tolist()]
    assert call("echo_pixels", body, content_type).predictions == expected
    assert call("echo_pixels", base64.b64encode(body), content_type).predictions == expected
    assert call("echo_pixels", body[:-40], content_type).has_error("truncated")
