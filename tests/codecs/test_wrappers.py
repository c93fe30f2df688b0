"""gzip, base64, and types that have no decoder."""

import base64
import gzip
import json

import numpy as np
import pytest

import inference_kit as ik
from inference_kit.codecs import media, tfrecord
from tests.calling import encode_image, encode_npy, encode_npz
from tests.handler_factories import HANDLER_FACTORIES
from tests.tables import encode_form

ROWS = np.array([[1.0, 2.0]])
IMAGE = np.arange(18, dtype="u1").reshape(2, 3, 3)
WAV = b"RIFF\x24\0\0\0WAVEfmt \xff\0\0"


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (b"[[1, 2]]", media.JSON),
        (b"[[1, 2]]", media.BINARY),
        (b"[[1, 2]]", "application/gzip"),
        (b"[1, 2]\n", media.JSON_LINES),
        (b"1,2\n", media.CSV),
        (encode_npy(ROWS), media.NPY),
        (encode_npy(ROWS), media.JSON),
        (encode_npz(x=ROWS), "application/x-gzip"),
        encode_form([("x", media.NPY, encode_npy(ROWS))]),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_gzip_body_is_decompressed(call, body, content_type):
    in_two_members = gzip.compress(body[:3]) + gzip.compress(body[3:])
    for compressed in (gzip.compress(body), in_two_members):
        assert call("echo_float32", compressed, content_type).predictions == [[1, 2]]


def test_base64_gzip_tfrecords_are_decoded(call):
    body = base64.b64encode(gzip.compress(tfrecord.write_records([b"a", b"bc"])))
    assert call("echo_text", body, media.TFRECORD).predictions == ["a", "bc"]


def test_gzip_is_checked_and_bounded(call):
    compressed = gzip.compress(b"1,2\n" * 1000)
    for malformed in (compressed[:-9], compressed[:-8] + bytes(8), compressed[:10] + b"\xff" * 20):
        assert call("echo_float32", malformed, media.CSV).has_error("not valid gzip")
    assert call("echo_float32", compressed, media.CSV, max_bytes=3999).has_error(
        "max_bytes", status=413
    )
    assert call("echo_float32", gzip.compress(b""), media.CSV).has_error("empty")


def test_undeclared_gzip_of_unknown_content_stays_compressed(call):
    compressed = gzip.compress(b"for tf.io.decode_compressed")
    assert call("byte_lengths", compressed, media.BINARY).predictions[0]["length"] == len(
        compressed
    )


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes])
@pytest.mark.parametrize(
    "wrap", [str, json.dumps, lambda text: f'"data:image/png;base64,{text}"\n']
)
def test_bare_and_quoted_base64_are_decoded(call, encode, wrap):
    text = wrap(encode(encode_image(IMAGE)).decode().replace("\n", "" if wrap is not str else "\n"))
    assert call("echo_pixels", text, media.IMAGE).predictions == [IMAGE.tolist()]
    assert call("echo_float32", encode(encode_npy(ROWS)), media.NPY).predictions == [[1, 2]]


@pytest.mark.parametrize("handler_factory", HANDLER_FACTORIES)
@pytest.mark.parametrize(
    ("body", "content_type", "value"),
    [
        ("two\nlines, é\n".encode(), "text/plain", "two\nlines, é\n"),
        ("é".encode("cp1252"), "text/plain; charset=cp1252", "é"),
        (b"\xe9", "application/xml", {"b64": "6Q=="}),
        (gzip.compress(b"packed"), "text/plain", "packed"),
        (b'{"a": 1}', "application/vnd.mine", '{"a": 1}'),
        (WAV, "audio/wav", {"b64": base64.b64encode(WAV).decode()}),
    ],
)
def test_a_string_input_takes_any_type(call, handler_factory, body, content_type, value):
    handler = handler_factory()
    assert call("echo_text", body, content_type, handler=handler).predictions == [value]


@pytest.mark.parametrize("model", ["echo_float32", "mixed"])
def test_other_models_reject_an_unknown_type(call, model):
    assert call(model, "1", "text/plain").has_error("text/plain", "request_inputs", status=415)


@pytest.mark.parametrize("content_type", [media.URL_ENCODED, "text/plain", "application/x-mine"])
def test_mislabeled_json_is_rejected(call, content_type):
    assert call("echo_text", '{"instances": ["a"]}', content_type).has_error(status=415)


@pytest.mark.parametrize(
    ("body", "content_type"), [(b"\xe9", "text/html"), (b"+2AA-", "text/csv; charset=utf-7")]
)
def test_invalid_text_is_rejected(call, body, content_type):
    assert call("echo_text", body, content_type).has_error("charset")


@pytest.mark.parametrize(
    "content_type", ["application/vnd.ms-excel", "text/x-csv", "text/comma-separated-values"]
)
def test_csv_aliases_are_decoded_as_csv(call, content_type):
    assert call("echo_text", "x\ngood\nbad\n", content_type).predictions == ["good", "bad"]


@pytest.mark.parametrize(
    ("annotation", "body", "content_type", "expected"),
    [
        (bytes, WAV, "audio/wav", WAV),
        (bytes, "é".encode(), "text/plain", "é".encode()),
        (str, "é".encode(), "text/plain", "é"),
        (str, "<é/>".encode(), "application/xml", "<é/>"),
    ],
)
def test_request_inputs_receives_the_raw_body(call, annotation, body, content_type, expected):
    def preprocess(inputs):
        assert inputs["file"].tolist() == [expected]
        return {"x": [1.5]}

    handler = ik.make_handler(preprocess, request_inputs={"file": annotation})
    assert call("echo_vector", body, content_type, handler=handler).predictions == [1.5]


def test_an_example_takes_the_body_as_its_one_string_feature(call):
    assert call("estimator", "1", "text/plain").has_error(status=415)
    assert call("optional_text", "I love it", "text/plain").predictions == [9]
