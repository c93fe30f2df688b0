import numpy as np
import pytest

from tests.handler_factories import HANDLER_FACTORIES


@pytest.mark.parametrize(
    ("model", "body", "expected"),
    [
        ("echo_one_per_row", np.array([1.0, 2.0]), {"predictions": [[1], [2]]}),
        ("echo_one_per_row", {"inputs": [1, 2]}, {"outputs": [1, 2]}),
        ("echo_one_per_row", [5], {"predictions": [[5]]}),
        ("echo_one_per_row", [1, 2], {"predictions": [[1, 2]]}),
        ("echo_one_per_row", 5, {"predictions": [5]}),
        ("echo_vector", [1, 2], {"predictions": [[1, 2]]}),
        ("echo_vector", 5, {"predictions": [5]}),
        ("echo_any_rank", {"x": [1, 2]}, {"predictions": [[1, 2]]}),
        ("echo_scalar", {"instances": [5]}, {"predictions": [5]}),
        ("echo_scalar", 5, {"predictions": [5]}),
        ("echo_scalar", np.array(5.0), {"outputs": 5}),
        ("echo_float32", np.zeros((0, 2)), {"predictions": []}),
        ("echo_bool", np.array([[0, 1]]), {"predictions": [[False, True]]}),
        (
            "one_input_per_column",
            {"instances": [{"height": 1, "weight": 2}]},
            {"predictions": [[21]]},
        ),
        ("scaled", {"inputs": {"x": [1, 2], "scale": 3}}, {"outputs": [3, 6]}),
        ("scaled", [{"x": 1, "scale": 3}, {"x": 2, "scale": 3}], {"predictions": [3, 6]}),
        ("scaled", {"x": 1, "scale": 3}, {"predictions": [3]}),
        ("optional", {"instances": [1, 2]}, {"predictions": [10, 20]}),
        ("optional", {"inputs": {"x": [1], "scale": 2}}, {"outputs": [2]}),
        ("ragged", {"instances": [[1, 2], [], [4]]}, {"predictions": [3, 0, 4]}),
        ("ragged", {"instances": [[], []]}, {"predictions": [0, 0]}),
        ("sparse", {"instances": [[1, 2], [], [4]]}, {"predictions": [3, 0, 4]}),
    ],
)
def test_values_are_converted_to_the_signature(call, model, body, expected):
    assert call(model, body).json == expected


@pytest.mark.parametrize(
    ("model", "body", "mentions"),
    [
        ("echo_float16", np.array([[1.0, 7e4]]), ["float16", "70000.0", "[0, 1]"]),
        ("echo_float16", np.array([[1, 70000]]), ["float16", "70000"]),
        ("echo_bfloat16", np.array([[1, 3.4e38]], "f4"), ["bfloat16"]),
        ("echo_int64", np.array([[1, 2.0**63]]), ["int64"]),
        ("echo_uint64", np.array([[1, -1]]), ["uint64", "-1"]),
        ("echo_bool", np.array([[1, 2]]), ["bool"]),
        ("echo_float32", np.array([[1, 2j]]), ["complex"]),
        ("echo_float32", np.array([["1", "2"]]), ["not a number"]),
        ("echo_text", {"instances": [7]}, ["quotes"]),
        ("echo_float32", np.zeros((2, 3)), ["[-1, 2]", "[2, 3]", "--loose-shapes"]),
        ("echo_float32", [{"x": 1}, {"x": 2}], ["[-1, 2]"]),
        ("mixed", [{"name": "a", "age": 1}, {"name": "b"}], ["Row 1"]),
        ("scaled", [{"x": 1, "scale": 3}, {"x": 2, "scale": 4}], ["'scale'"]),
        ("ragged", {"instances": [[[1]]]}, ["2 deep"]),
    ],
)
def test_mismatched_values_are_rejected(call, model, body, mentions):
    assert call(model, body).has_error(*mentions)


def test_loose_shapes_skips_shape_validation(call):
    assert call("echo_float32", [[1, 2, 3]], loose_shapes=True).predictions == [[1, 2, 3]]
    assert call("echo_float32", "1,2,3", "text/csv", loose_shapes=True).predictions == [[1, 2, 3]]


def test_rows_are_padded_to_the_longest_or_declared_length(call):
    rows = [[2**53 + 1], [2, 3]]
    assert call("echo_ids", rows, pad_value=-1).predictions == [[2**53 + 1, -1], [2, 3]]
    assert call("echo_four_ids", [[1], [2, 3]], pad_value={"x": 0}).predictions == [
        [1, 0, 0, 0],
        [2, 3, 0, 0],
    ]
    assert call("echo_four_ids", np.array([7], "u8"), pad_value=-1).predictions == [[7, -1, -1, -1]]
    assert call("echo_string", [["a"], ["b", "c"]], pad_value="").predictions == [
        ["a", ""],
        ["b", "c"],
    ]
    assert call("echo_four_ids", [[1] * 5], pad_value=0).has_error("[1, 5]")


@pytest.mark.parametrize("create_handler", HANDLER_FACTORIES)
@pytest.mark.parametrize("model", ["ragged", "sparse"])
def test_ragged_rows_pass_through_any_script(call, model, create_handler):
    assert call(model, {"instances": [[1, 2], [4]]}, handler=create_handler()).predictions == [3, 4]


def test_numbered_outputs_are_in_numeric_order(call):
    assert call("twelve_outputs", "0", "text/csv", "text/csv").lines == [
        ",".join(f"{n}.0" for n in range(12))
    ]


def test_an_empty_dict_of_pad_values_pads_nothing(call):
    assert call("echo_ids", "[[1], [2, 3]]", pad_value={}).has_error("is ragged")
