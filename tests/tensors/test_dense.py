"""The fast paths return what the general path returns."""

import json
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import inference_kit as ik
from inference_kit import testing
from inference_kit.tensors import dense
from tests.fake_models import make_echo_model

NUMBERS = st.sampled_from([0, 1, -7, 0.1, 2.0, 2**24 + 1, 2**31 - 1])
SCALARS = NUMBERS | st.sampled_from([2**31, 2**63, 10**400, 1e39, np.nan, True, None, "1", {}, []])
VALUES = NUMBERS | SCALARS | st.lists(NUMBERS, max_size=2) | st.lists(SCALARS, max_size=2)
SPECS = st.tuples(
    st.sampled_from(["float32", "float64", "int32", "int64"]),
    st.sampled_from([(-1,), (-1, 1), (-1, 2), (-1, -1), (1,), (1, 2)]),
)


@settings(max_examples=100)
@given(
    specs=st.lists(SPECS, min_size=1, max_size=2),
    values=st.tuples(VALUES, VALUES),
    accept=st.sampled_from(["application/json", "text/csv", "application/x-npz"]),
)
def test_fast_paths_equal_the_general_path(specs, values, accept):
    first, second = values
    rows = [first, {"a": first}, {"b": second, "a": first}]
    requests = [(json.dumps({"instances": [row]}), None) for row in rows]
    requests += [(json.dumps({"instances": first}), None), (str(first).strip("[]"), "text/csv")]
    if type(first) is list and set(map(type, first)) == {float}:
        requests.append((np.array([first]), None))
    model = testing.Model(lambda **inputs: inputs, dict(zip("ab", specs, strict=False)))

    def send_requests():
        endpoint = testing.Endpoint(ik.make_handler(), model)
        responses = [endpoint.invoke(*request, accept) for request in requests]
        return [r.error or (repr(r.arrays) if "npz" in accept else r.body) for r in responses]

    actual = send_requests()
    with mock.patch.object(dense, "is_supported", return_value=False):
        assert actual == send_requests()


@pytest.mark.parametrize("row", [[1, 0.5], {"x": [1, 0.5]}])
def test_one_json_row_skips_the_general_decoder(row):
    endpoint = testing.Endpoint(ik.make_handler(), make_echo_model("float32", (-1, 2)))
    with mock.patch("inference_kit.pipeline.stages.read_rows", side_effect=AssertionError):
        assert endpoint.invoke({"instances": [row]}).json == {"predictions": [[1, 0.5]]}
