"""An invalid record gets an error line and does not affect the other rows."""

import json
from collections import deque
from dataclasses import make_dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import inference_kit as ik
from inference_kit import testing
from inference_kit.pipeline import stages
from tests.fake_models import call_fake_model, make_echo_model, make_positive_model
from tests.handler_factories import HANDLER_FACTORIES

CSV, JSON_LINES, ERROR_LINES = "text/csv", "application/jsonlines", "tfs-error-lines=true"
INVALID_RECORDS = ["[3]", "[true,false]", "[1,2,3]", "[1,null]", "[1,300]", "[0.5,1]", "7", "[1,"]
EXPECTED_BY_RECORD = {
    "[1,2]": [1, 2],
    "[3.0,4]": [3, 4],
    **dict.fromkeys([*INVALID_RECORDS, '["a","b"]', "[[1],[2]]"], "error"),
}


def send_lines(model, lines, content_type=JSON_LINES, **options):
    return call_fake_model(
        model, "\n".join(lines), content_type, JSON_LINES, ERROR_LINES, **options
    )


def predict_lines(*arguments, **options):
    """Return each line's prediction, or "error"."""
    lines = send_lines(*arguments, **options).lines
    return [json.loads(line).get("predictions", ["error"])[0] for line in lines]


def test_preprocess_never_receives_its_own_changes():
    def halve_inputs(inputs):
        inputs["x"] /= 2
        return inputs

    actual = predict_lines("positive", ["8.0"] * 3 + ["-8.0"], CSV, preprocess=halve_inputs)
    assert actual == [4, 4, 4, "error"]
    assert predict_lines("positive", ["8", "-8"], preprocess=halve_inputs) == [4, "error"]


def test_postprocess_runs_once_on_all_valid_rows():
    def rank_outputs(outputs):
        return outputs["y"].argsort().argsort()

    lines = ["40", "30", "-1", "20", "10"]
    assert predict_lines("positive", lines, CSV, postprocess=rank_outputs) == [3, 2, "error", 1, 0]


@pytest.mark.parametrize("create_handler", HANDLER_FACTORIES)
@given(lines=st.lists(st.sampled_from(list(EXPECTED_BY_RECORD)), min_size=1, max_size=20))
def test_each_record_gets_the_result_that_it_gets_alone(create_handler, lines):
    model = make_echo_model("uint8", (-1, 2))
    expected = [EXPECTED_BY_RECORD[line] for line in lines]
    assert predict_lines(model, lines, handler=create_handler()) == expected
    assert len(model.calls) <= 1


@pytest.mark.parametrize("create_handler", HANDLER_FACTORIES)
@given(lines=st.lists(st.sampled_from(["1", "2", "-1", "null"]), min_size=1, max_size=12))
def test_rows_that_the_model_rejects_get_error_lines(create_handler, lines):
    expected = [int(line) if line.isdigit() else "error" for line in lines]
    assert predict_lines("positive", lines, handler=create_handler()) == expected


def test_valid_rows_of_different_lengths_need_pad_value():
    assert send_lines("echo_ids", ["[1]", "[1,2]", "[3,4]"]).has_error("pad_value")
    actual = predict_lines("echo_ids", ["[1]", "[1,2]", "[null]"], pad_value=0)
    assert actual == [[1, 0], [1, 2], "error"]


def test_bisection_call_count_is_bounded():
    model = make_positive_model()
    assert send_lines(model, ["-1"] * 5000, CSV).has_error("too many", "reject")
    assert len(model.calls) <= stages.MAX_BISECTION_CALLS + 1
    model = make_positive_model()
    assert predict_lines(model, ["1"] * 5000 + ["-1"]).count("error") == 1
    assert len(model.calls) < 30


def test_stateful_signature_is_not_bisected():
    model = make_positive_model()
    model.signatures = {n: replace(s, is_stateless=False) for n, s in model.signatures.items()}
    assert send_lines(model, ["10", "20", "30", "-1"], CSV).has_error("x > 0", "safe to call again")
    assert len(model.calls) == 1
    assert predict_lines(model, ["10", "null", "30"]) == [10, "error", 30]


def test_preprocess_rejects_rows():
    def preprocess(inputs):
        ik.request().reject(inputs["x"] > 100, "Too old.")
        return inputs

    actual = predict_lines("positive", ["1", "200", "-1", "2"], preprocess=preprocess)
    assert actual == [1, "error", "error", 2]
    assert call_fake_model("positive", {"instances": [1, 200]}, preprocess=preprocess).has_error(
        "Row 1", "old"
    )


def test_input_with_fixed_shape_is_not_indexed_when_its_length_equals_the_row_count():
    def compute_outputs(x, weights):
        if (x < 0).any():
            raise ValueError("x is negative")
        return {"y": x * weights.sum()}

    def preprocess(inputs):
        ik.request().reject(inputs["x"] > 100, "Too large.")
        return {"x": inputs["x"], "weights": np.array([1, 2, 4])}

    model = testing.Model(compute_outputs, {"x": "float32", "weights": ("float32", (3,))})
    options = {"preprocess": preprocess, "request_inputs": {"x": "float32"}}
    assert predict_lines(model, ["200", "1", "2"], **options) == ["error", 7, 14]
    assert predict_lines(model, ["-1", "1", "2"], **options) == ["error", 7, 14]


@pytest.mark.parametrize("lines", [["1", "200"], ["1", "-1"]])
def test_rows_are_not_dropped_if_preprocess_changes_the_row_count(lines):
    def preprocess(inputs):
        ik.request().reject(inputs["x"] > 100, "Too large.")
        return inputs["x"].repeat(2)

    assert send_lines("positive", lines, preprocess=preprocess).has_error("one entry per row")


class TestState:
    @staticmethod
    def create_label_hooks(attribute):
        def preprocess(inputs):
            getattr(ik.request(), attribute)["labels"] = ["cat", "dog", "fish"]
            ik.request().reject(inputs["x"][:, 0] < 0, "Negative.")
            return inputs

        def postprocess(outputs):
            labels = getattr(ik.request(), attribute)["labels"]
            return [labels[index] for index in outputs["y"].argmax(axis=1)]

        return {"preprocess": preprocess, "postprocess": postprocess}

    @pytest.mark.parametrize("row_count", [2, 3, 4])
    def test_shared_list_in_state_is_an_error_at_any_row_count(self, row_count):
        lines = ["-1,0", "9,0", "0,9", "0,9"][:row_count]
        response = send_lines("echo_float32", lines, CSV, **self.create_label_hooks("state"))
        assert response.has_error("state['labels']", "request().shared", status=500)

    @pytest.mark.parametrize("row_count", [2, 3, 4])
    def test_shared_values_are_never_filtered(self, row_count):
        lines = ["-1,0", "9,0", "0,9", "0,9"][:row_count]
        actual = predict_lines("echo_float32", lines, CSV, **self.create_label_hooks("shared"))
        assert actual == ["error", "cat", "dog", "dog"][:row_count]

    @pytest.mark.parametrize("attribute", ["state", "shared"])
    def test_handler_functions_never_filter_a_shared_array(self, attribute):
        def handler(data, context):
            inputs = ik.input_handler(data, context, error_lines=True)
            stored = getattr(ik.request(), attribute)
            stored["labels"] = np.array(["cat", "dog", "fish"])
            ik.request().reject(inputs["x"][:, 0] < 0, "Negative.")
            indices = ik.predict(inputs, context)["y"].argmax(axis=1)
            return ik.output_handler(stored["labels"][indices], context)

        arguments = "echo_float32", ["-1,0", "9,0", "0,9"], CSV
        if attribute == "shared":
            assert predict_lines(*arguments, handler=handler) == ["error", "cat", "dog"]
        else:
            assert send_lines(*arguments, handler=handler).has_error("state['labels']", "shared")

    @pytest.mark.parametrize("invalid_line", ["200", "-1"])
    @pytest.mark.parametrize(
        "wrap_rows",
        [
            deque,
            iter,
            lambda rows: {"nested": SimpleNamespace(rows=rows)},
            make_dataclass("Record", ["rows"], slots=True),
        ],
    )
    def test_rows_are_not_dropped_if_state_cannot_be_filtered(self, wrap_rows, invalid_line):
        def preprocess(inputs):
            ik.request().state["ids"] = wrap_rows(inputs["x"])
            ik.request().reject(inputs["x"] > 100, "Too large.")
            return inputs

        assert predict_lines("positive", ["1", "2"], preprocess=preprocess) == [1, 2]
        response = send_lines("positive", [invalid_line, "1", "2"], preprocess=preprocess)
        assert response.has_error("state['ids']", "request().shared")

    def test_state_is_unrestricted_without_error_lines(self):
        response = call_fake_model(
            "echo_float32", [[9, 0], [0, 9]], **self.create_label_hooks("state")
        )
        assert response.predictions == ["cat", "dog"]

    @given(values=st.lists(st.sampled_from([1, 2, 3, -1, 200, None]), min_size=1, max_size=8))
    def test_state_and_inputs_stay_aligned_with_the_outputs(self, values):
        def preprocess(inputs):
            names = [f"#{x:g}" for x in inputs["x"]]
            ik.request().state.update(names=names, nested={"double": inputs["x"] * 2}, unit="m")
            ik.request().reject(inputs["x"] > 100, "Too large.")
            return inputs

        def postprocess(outputs):
            state, inputs = ik.request().state, ik.request().inputs
            columns = state["names"], state["nested"]["double"], inputs["x"], outputs["y"]
            rows = zip(*columns, strict=True)
            return [f"{name} {double:g} {x:g} {y:g}{state['unit']}" for name, double, x, y in rows]

        lines = list(map(json.dumps, values))
        actual = predict_lines("positive", lines, preprocess=preprocess, postprocess=postprocess)
        assert actual == [f"#{x} {2 * x} {x} {x}m" if x in (1, 2, 3) else "error" for x in values]

    def test_preprocess_is_called_again_only_until_the_state_is_verified(self):
        row_counts = []

        def preprocess(inputs):
            row_counts.append(len(inputs["x"]))
            ik.request().state["x"] = inputs["x"]
            return inputs

        handler = ik.make_handler(preprocess, lambda outputs: ik.request().state["x"])
        for _ in range(2):
            assert predict_lines("positive", ["-1", "2", "3"], handler=handler) == ["error", 2, 3]
        assert row_counts == [3, 1, 3]


class TestHandlerFunctions:
    @staticmethod
    def respond_with_text(data, context):
        outputs = ik.predict(ik.input_handler(data, context), context)
        if context.accept_header == "application/json":
            return ik.output_handler(outputs, context)
        return "\n".join(map(str, outputs["y"])), "text/plain"

    @pytest.mark.parametrize("lines", [["1", "-2", "3"], ["1", "null", "3"]])
    def test_custom_response_never_lacks_a_row(self, lines):
        assert send_lines("positive", lines, handler=self.respond_with_text).status == 400

    def test_custom_response_may_have_any_content_type(self):
        response = call_fake_model(
            "positive", "1\n3", CSV, "text/plain", handler=self.respond_with_text
        )
        assert response.lines == ["1.0", "3.0"]

    def test_inputs_read_after_predict_have_only_the_valid_rows(self):
        def handler(data, context):
            inputs = ik.input_handler(data, context)
            outputs = ik.predict(inputs, context)
            return ik.output_handler(outputs["y"] + inputs["x"], context)

        assert predict_lines("positive", ["-1", "2"], handler=handler) == ["error", 4]

    @pytest.mark.parametrize("add", [np.add, lambda x, y: list(map(sum, zip(x, y, strict=False)))])
    def test_rows_read_before_a_drop_cannot_be_combined_with_the_outputs(self, add):
        def handler(data, context):
            inputs = ik.input_handler(data, context)
            original = inputs["x"]
            return ik.output_handler(add(original, ik.predict(inputs, context)["y"]), context)

        assert send_lines("positive", ["-1", "2"], CSV, handler=handler).has_error("line up")

    def test_second_model_rejects_a_row(self):
        def handler(data, context):
            first = ik.predict(ik.input_handler(data, context), context, model="a")["y"]
            return ik.output_handler(ik.predict(first - 5, context, model="b"), context)

        endpoint = testing.Endpoint(
            handler, {"a": make_positive_model(), "b": make_positive_model()}
        )
        lines = endpoint.invoke("-1\n3\n7", CSV, CSV, ERROR_LINES).text.splitlines()
        assert ["error" in line for line in lines] == [True, True, False] and lines[2] == "2.0"

    def test_same_inputs_go_to_two_models_with_different_signatures(self):
        def handler(data, context):
            inputs = ik.input_handler(data, context)
            first, second = (ik.predict(inputs, context, model=name)["y"] for name in "ab")
            return ik.output_handler(first + second, context)

        endpoint = testing.Endpoint(
            handler, {"a": make_positive_model(), "b": make_echo_model("int32", (-1,))}
        )
        lines = endpoint.invoke("1\n?\n7", CSV, CSV, ERROR_LINES).text.splitlines()
        assert lines[::2] == ["2.0", "14.0"] and "error" in lines[1]
