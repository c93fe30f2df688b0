"""The wire format, compared with TensorFlow's and with recorded TF Serving messages."""

import base64
import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from tensorflow_serving.apis import get_model_metadata_pb2, predict_pb2

from inference_kit.tensors.dtypes import DTYPES, get_dtype_by_code
from inference_kit.tensors.protos import varints, wire
from inference_kit.tensors.protos.messages import pb
from inference_kit.tensors.signature import parse_signature_defs
from inference_kit.tfs import tensor_protos

LINES = (Path(__file__).parents[1] / "conformance/grpc-exchanges.jsonl").read_bytes().splitlines()
EXCHANGES = {e["id"]: e for e in map(json.loads, LINES) if e["code"] == "OK"}
PREDICTIONS = [name for name, e in EXCHANGES.items() if e["method"].endswith("/Predict")]
DTYPE_NAMES = [name for name, dtype in DTYPES.items() if dtype.is_supported and name[0] != "q"]
SHAPES = hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)


def generate_arrays(name):
    if name == "string":
        return hnp.arrays(object, SHAPES, elements=st.binary(max_size=200))
    return hnp.arrays(DTYPES[name].numpy, SHAPES)


def assert_identical(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("name", DTYPE_NAMES)
@given(data=st.data())
def test_tensorflow_parses_serialized_requests(name, data):
    array = data.draw(generate_arrays(name))
    array = array.T if data.draw(st.booleans()) else array
    written = tensor_protos.serialize_predict_request(b"", [("é", DTYPES[name], array)])
    proto = predict_pb2.PredictRequest.FromString(written).inputs["é"]
    actual = tf.io.parse_tensor(proto.SerializeToString(), name)
    if name == "bfloat16":
        actual, array = (
            tf.cast(actual, "float32"),
            array.astype(tf.bfloat16.as_numpy_dtype).astype("f4"),
        )
    assert_identical(np.asarray(actual.numpy(), array.dtype), array)


@pytest.mark.parametrize("name", PREDICTIONS)
def test_recorded_responses_parse_as_in_tensorflow(name):
    response = base64.b64decode(EXCHANGES[name]["reply_b64"])
    expected = predict_pb2.PredictResponse.FromString(response).outputs
    actual = tensor_protos.parse_predict_response(response)
    assert actual.keys() == set(expected)
    for key, array in actual.items():
        assert_identical(array, tf.make_ndarray(expected[key]))


@pytest.mark.parametrize("name", PREDICTIONS)
def test_requests_equal_the_recorded_ones(name):
    raw = base64.b64decode(EXCHANGES[name]["request_b64"])
    recorded = predict_pb2.PredictRequest.FromString(raw)
    prefix = pb.PredictRequest.FromString(raw)
    prefix.DiscardUnknownFields()
    inputs = [
        (k, get_dtype_by_code(t.dtype), tf.make_ndarray(t)) for k, t in recorded.inputs.items()
    ]
    actual = predict_pb2.PredictRequest.FromString(
        tensor_protos.serialize_predict_request(prefix.SerializeToString(), inputs)
    )
    assert (actual.model_spec, actual.output_filter) == (
        recorded.model_spec,
        recorded.output_filter,
    )
    for key, _, array in inputs:
        assert_identical(tf.make_ndarray(actual.inputs[key]), array)


@pytest.mark.parametrize("name", ["metadata-many_signatures", "metadata-estimator"])
def test_recorded_metadata_gives_the_official_stubs_signatures(name):
    response = base64.b64decode(EXCHANGES[name]["reply_b64"])
    official = get_model_metadata_pb2.SignatureDefMap()
    message = get_model_metadata_pb2.GetModelMetadataResponse.FromString(response)
    message.metadata["signature_def"].Unpack(official)
    actual = pb.MetadataResponse.FromString(response).metadata["signature_def"].value
    assert parse_signature_defs(actual.signature_def) == parse_signature_defs(
        official.signature_def
    )
    assert len(parse_signature_defs(actual.signature_def)) == 3


@given(
    st.lists(
        st.tuples(
            st.sampled_from("xy"),
            hnp.arrays(
                st.sampled_from(["f4", "f8", "i4"]),
                st.sampled_from([(2,), (4,), (1, 4), (4, 1), (2, 2)]),
            ),
        ),
        min_size=2,
        max_size=12,
    )
)
def test_cached_response_templates_do_not_change_the_result(outputs):
    for name, expected in outputs:
        message = predict_pb2.PredictResponse(
            outputs={name: tf.make_tensor_proto(expected)}, model_spec={"name": "model"}
        )
        actual = tensor_protos.parse_predict_response(message.SerializeToString())
        assert list(actual) == [name]
        assert_identical(actual[name], expected)


def test_dtype_codes_are_tensorflows():
    assert {n: d.code for n, d in DTYPES.items()} == {
        name: tf.as_dtype(name).as_datatype_enum for name in DTYPES
    }


def test_every_float16_widens_exactly():
    halves = np.tile(np.arange(1 << 16, dtype="u2"), 2)[1:].view("f2")
    written = tensor_protos.serialize_predict_request(b"", [("x", DTYPES["float32"], halves)])
    proto = predict_pb2.PredictRequest.FromString(written).inputs["x"]
    assert_identical(tf.make_ndarray(proto), halves.astype("f4"))


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
@pytest.mark.parametrize("max_bits", [6, 20, 64])
def test_varints_of_every_length_decode_across_chunks(dtype, max_bits):
    rng = np.random.default_rng(max_bits)
    bits = rng.integers(0, 2**max_bits, 60_000, "u8") >> rng.integers(0, max_bits, 60_000, "u8")
    values = bits.astype(dtype)
    out = np.empty(len(values), f"u{values.itemsize}")
    varints.decode(memoryview(b"".join(map(wire.encode_varint, values.tolist()))), out)
    assert_identical(out.view(dtype), values)


@pytest.mark.parametrize("packed", [b"\x01", b"\x01\x02\x03", b"\x01\x02\x80"])
def test_varint_count_must_match_the_shape(packed):
    with pytest.raises(ValueError, match="do not match"):
        varints.decode(memoryview(packed), np.empty(2, "u4"))
