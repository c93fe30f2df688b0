"""A small body that declares a large size is rejected before allocation."""

import gc
import gzip
import io
import struct
import subprocess
import sys
import zipfile
import zlib

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import inference_kit as ik
from inference_kit.codecs import catalog, media, tfrecord
from inference_kit.codecs.media import JSON_LINES
from inference_kit.errors import DeadlineExceeded
from inference_kit.options import Options
from inference_kit.runtime import reservations
from inference_kit.runtime.scope import RequestScope, current_scope
from inference_kit.tensors import examples
from inference_kit.tensors.signature import Signature, parse_tensor_specs
from tests.calling import encode_image, encode_npy, encode_npz
from tests.tables import PAIR, encode_form

MEMORY_LIMIT_SCRIPT = """
import resource, sys
from inference_kit.tensors import dtypes
from inference_kit import KitError
from inference_kit.tensors.arrays import convert_to_model_inputs
from inference_kit.codecs.catalog import get_decoder
from inference_kit.options import Options
from inference_kit.tensors.signature import Signature, TensorSpec

used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20),) * 2)
signature = Signature("", {"x": TensorSpec("x", dtypes.DTYPES["uint8"], None)}, {})
options = Options(pad_value=0)
try:
    source = get_decoder(sys.argv[1])(sys.stdin.buffer.read(), options)
    convert_to_model_inputs(source.read_payload(signature), signature, options)
except KitError as error:
    print(error.http_status, error)
"""


def make_npy_header(shape):
    stream = io.BytesIO()
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, header)
    return stream.getvalue()


def make_npz_with_size(size, content):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("x.npy", content)
        archive.infolist()[0].file_size = size
    return stream.getvalue()


def make_png_with_size(side):
    png = encode_image(np.zeros((1, 1), "u1"))
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


CLAIMS = {
    "npy": (lambda: make_npy_header((10**5, 10**5)), "application/x-npy", "413"),
    "empty npy": (lambda: make_npy_header((10**12, 0)), "application/x-npy", "413"),
    "npz": (lambda: make_npz_with_size(2 << 30, b"x"), "application/x-npz", "413"),
    "npz that claims less": (
        lambda: make_npz_with_size(9, bytes(300 << 20)),
        "application/x-npz",
        "400",
    ),
    "png": (lambda: make_png_with_size(15_000), "image/png", "413"),
    "larger png": (lambda: make_png_with_size(100_000), "image/png", "413"),
    "nesting": (lambda: b"[" * 10**7, "application/json", "400 The JSON is nested"),
    "padding": (
        lambda: b"[[" + b"1," * 50_000 + b"1]" + b",[]" * 50_000 + b"]",
        "application/json",
        "413",
    ),
}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", CLAIMS)
def test_oversized_claim_is_rejected_under_a_memory_limit(name):
    body, content_type, expected = CLAIMS[name]
    command = [sys.executable, "-c", MEMORY_LIMIT_SCRIPT, content_type]
    process = subprocess.run(command, input=body(), capture_output=True, check=True)
    assert process.stdout.decode().startswith(expected)


def test_limits_are_adjustable(call):
    rows = np.zeros((100, 2), "u1")
    assert call("echo_uint8", rows, max_bytes=len(encode_npy(rows))).status == 200
    assert call("echo_uint8", rows, max_bytes=300).has_error("max_bytes", status=413)
    assert call("echo_float64", rows, max_bytes=1000).has_error("'x'", "max_bytes", status=413)
    png = encode_image(np.zeros((4, 4), "u1"))
    assert call("echo_pixels", png, "image/png", max_pixels=15).has_error("max_pixels", status=413)
    assert call("echo_any_rank", "[[[[1]]]]", max_json_depth=4).status == 200
    assert call("echo_any_rank", "[[[[1]]]]", max_json_depth=3).has_error("max_json_depth")


def test_max_memory_and_job_limit_apply(call, monkeypatch):
    monkeypatch.setattr(
        reservations, "get_request_limit", lambda is_job: (100 if is_job else 2) << 20
    )
    rows = np.zeros((100_000, 2), "f4")
    assert call("echo_float32", rows).has_error("the limit is 2 MiB", "max_memory", status=413)
    for options in ({"max_memory": 1 << 25}, {"timeout": 900}, {"max_bytes": 2 << 30}):
        assert call("echo_float32", rows, **options).status == 200
    monkeypatch.setenv("SAGEMAKER_BATCH", "true")
    assert call("echo_float32", rows).status == 200


@pytest.mark.parametrize("reads_body", [False, True])
def test_a_script_may_call_the_model_many_times(call, reads_body):
    def handler(data, context):
        if not reads_body:
            ik.input_handler(data, context, max_memory=50 << 20)
        for _ in range(20):
            outputs = ik.predict(np.ones((100_000, 2)), context, max_memory=50 << 20)
        return ik.output_handler(outputs["y"][:1], context)

    assert call("echo_float32", "[1, 2]", handler=handler).predictions == [[1, 1]]
    assert not reservations._pooled


@pytest.mark.parametrize("charset", ["punycode", "IDNA"])
def test_quadratic_time_codec_is_rejected(call, charset):
    assert call("echo_text", b"a-", f"text/plain; charset={charset}").has_error("UTF-8")


@pytest.mark.parametrize(
    ("channels", "settings"),
    [(3, {}), (3, {"lossless": True}), (4, {})],
    ids=["VP8", "VP8L", "VP8X"],
)
def test_a_webp_is_measured_before_it_is_opened(call, monkeypatch, channels, settings):
    stream = io.BytesIO()
    Image.fromarray(np.zeros((300, 500, channels), "u1")).save(stream, "WEBP", **settings)
    monkeypatch.delattr(Image, "open")
    response = call("echo_pixels", stream.getvalue(), "image/webp", max_memory=1 << 20)
    assert response.has_error("500x300", status=413)


def test_invalid_records_create_no_reference_cycles(call):
    body = '[1, "?"]\n' * 5000
    gc.collect()
    gc.disable()
    try:
        response = call("echo_float32", body, JSON_LINES, JSON_LINES, error_lines=True)
        assert (response.status, gc.collect() < 5000) == (200, True)
    finally:
        gc.enable()


@pytest.fixture
def expired_deadline():
    token = current_scope.set(RequestScope(timeout=-1))
    yield
    current_scope.reset(token)


DEADLINE_BODIES = {
    "csv": (b"1,2\n" * 1000, media.CSV),
    "json": (b"[%b]" % b",".join([b"[1,2]"] * 1000), media.JSON),
    "json lines": (b'["a",2]\n' * 20_000, JSON_LINES),
    "gzip": (gzip.compress(b"[1,2]"), media.JSON),
    "npz": (encode_npz(x=np.zeros((1, 2))), media.NPZ),
    "parquet": (pd.DataFrame({"a": [1], "b": [2]}).to_parquet(), media.PARQUET),
    "tfrecord": (tfrecord.write_records([b""] * 20_000), media.TFRECORD),
    "multipart": encode_form([("x", media.JSON, b"[1,2]")]),
}


@pytest.mark.parametrize("name", DEADLINE_BODIES)
def test_decoder_stops_at_the_deadline(expired_deadline, name):
    body, content_type = DEADLINE_BODIES[name]
    with pytest.raises(DeadlineExceeded):
        catalog.get_decoder(content_type)(body, Options()).read_payload(
            Signature("", parse_tensor_specs(PAIR), {})
        )


def test_example_serialization_stops_at_the_deadline(expired_deadline):
    with pytest.raises(DeadlineExceeded):
        examples.build_examples({"x": np.zeros(3)}, {}, 3)


def test_json_parsing_never_toggles_the_garbage_collector(call, monkeypatch):
    monkeypatch.delattr(gc, "disable")
    assert call("echo_text", {"instances": ["good film"] * 1000}).status == 200
