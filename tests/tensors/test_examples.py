import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inference_kit.tensors import examples, naming
from inference_kit.tensors.dtypes import DTYPES
from inference_kit.tensors.signature import Feature
from tests.calling import encode_image, encode_npz
from tests.handler_factories import HANDLER_FACTORIES

LISTS = {
    "float32": (st.floats(width=32, allow_nan=False), "float_list"),
    "int64": (st.integers(-(2**63), 2**63 - 1), "int64_list"),
    "string": (st.binary(max_size=200), "bytes_list"),
}
ROW = st.fixed_dictionaries(
    {}, optional={n: st.lists(v, max_size=4) for n, (v, _) in LISTS.items()}
)


@pytest.mark.slow
@given(st.lists(ROW, min_size=1, max_size=4))
def test_tensorflow_parses_the_built_examples(rows):
    import tensorflow as tf

    features = {name: Feature(name, DTYPES[name], None) for name in LISTS}
    built = examples.build_examples(naming.build_feature_columns(rows, {}), features, len(rows))
    for row, serialized in zip(rows, built, strict=True):
        expected = {name: {LISTS[name][1]: {"value": values}} for name, values in row.items()}
        assert tf.train.Example.FromString(serialized) == tf.train.Example(
            features={"feature": expected}
        )


@pytest.mark.parametrize(
    ("body", "media"),
    [
        ({"x": [1, 2], "count": 2}, None),
        ({"examples": [{"x": [1, 2], "unread": 1}], "context": {"count": 2}}, None),
        ('{"x": [1, 2], "count": [2.0]}\n', "application/jsonlines"),
        ("count,x,x\n2,1,2", "text/csv"),
        (encode_npz(x=np.array([[1, 2]]), count=np.array([2])), "application/x-npz"),
    ],
)
def test_every_format_accepts_features(call, body, media):
    assert call("parse_examples", body, media).predictions == [{"tag": "", "total": 6}]


@pytest.mark.parametrize(
    ("rows", "mentions"),
    [
        ([{"x": [1, 2]}, {"count": 1}], ["Row 1", "'x'"]),
        ([{"x": [1, 2], "cuont": 1}], ["'cuont'", "'count'"]),
        ([{"x": [1, 2, 3]}], ["'x'", "[2]", "3"]),
        ([{"x": [1, 2], "count": 1.5}], ["'count'", "1.5"]),
        ([{"x": None}], ["'x'", "no default"]),
    ],
)
def test_invalid_features_are_named(call, rows, mentions):
    assert call("parse_examples", {"instances": rows}).has_error(*mentions)


def test_regress_from_csv_with_a_line_per_record(call):
    response = call(
        "estimator", "x\n1\n3", "text/csv", "application/jsonlines", "tfs-method=regress"
    )
    assert response.lines == ['{"results":[3.0]}', '{"results":[7.0]}']


def test_unsupported_method_is_rejected(call):
    response = call("echo_float32", {"examples": [{"x": 1}]}, attributes="tfs-method=classify")
    assert response.has_error("tfs-method=classify")


@pytest.mark.parametrize("handler_factory", HANDLER_FACTORIES)
def test_null_and_absent_features_get_the_default(call, handler_factory):
    rows = [{"x": [1, 2], "count": None, "tag": "a"}, {"x": [1, 2], "count": [2]}]
    expected = [{"tag": "a", "total": 3}, {"tag": "", "total": 6}]
    assert (
        call("parse_examples", {"instances": rows}, handler=handler_factory()).predictions
        == expected
    )


def test_examples_with_no_features_are_rows_of_defaults(call):
    assert call("optional_text", {"examples": [{}, {}]}).predictions == [0, 0]


@pytest.mark.parametrize("handler_factory", HANDLER_FACTORIES)
def test_text_is_never_read_as_an_empty_example(call, handler_factory):
    body = {"instances": ["bad", "I love it", "\nnew line"]}
    assert call("optional_text", body, handler=handler_factory()).predictions == [3, 9, 9]
    assert call("two_texts", body, handler=handler_factory()).has_error(
        "'bad'", "'title'", "'text'"
    )


def test_a_file_is_wrapped_as_the_encoded_feature(call):
    photo = encode_image(np.zeros((2, 2, 3), "u1"), "JPEG")
    assert call("encoded_image", photo, "image/jpeg").predictions == [len(photo)]


def test_graph_determines_whether_regress_takes_examples(call):
    assert call("regress_of_floats", {"instances": [[1.0]]}).predictions == [[4]]
    body = {"signature_name": "mislabelled", "instances": [{"x": 2}]}
    assert call("regress_of_floats", body).predictions == [[5]]
