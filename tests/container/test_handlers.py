"""`make_handler` and the handler functions, as scripts call them."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import inference_kit as ik
from inference_kit import testing
from inference_kit.tfs.channels import ConnectionLost
from inference_kit.tools.local.processes import find_free_port
from tests.calling import call_handler
from tests.fake_models import make_positive_model

ROWS = [[1, 2]]
CSV, JSON_LINES = "text/csv", "application/jsonlines"


def negate_outputs(data, context):
    outputs = ik.predict(ik.input_handler(data, context), context)
    return ik.output_handler({name: -array for name, array in outputs.items()}, context)


class TestHooks:
    @staticmethod
    def tokenize_text(inputs):
        return {"x": [[len(word) for word in text.split()] for text in inputs["text"].tolist()]}

    @pytest.mark.parametrize(
        "body", [{"instances": [{"text": "a bb"}]}, {"text": "a bb"}, {"text": ["a bb"]}]
    )
    def test_lists_are_converted_to_the_declared_dtype(self, call, body):
        assert call("echo_ids", body, preprocess=self.tokenize_text).predictions == ROWS

    @pytest.mark.parametrize(
        ("body", "content_type"), [({"instances": ["7 07"]}, None), ("Text\n7 07", CSV)]
    )
    def test_request_inputs_define_the_request_schema(self, call, body, content_type):
        options = {"preprocess": self.tokenize_text, "request_inputs": {"text": str}}
        assert call("echo_ids", body, content_type, **options).predictions == ROWS
        assert call("echo_ids", {"words": "a"}, **options).has_error("'text'", "'words'")

    def test_text_is_not_reshaped_for_a_numeric_input(self, call):
        def get_lengths(inputs):
            return [[len(text)] for text in inputs["x"].tolist()]

        response = call("echo_ids", {"instances": ["a", "bb"]}, preprocess=get_lengths)
        assert response.predictions == [[1], [2]]

    def test_hooks_may_modify_their_arrays(self, call_tfs):
        def double_arrays(arrays):
            for array in arrays.values():
                array *= 2
            return arrays

        hooks = {"preprocess": double_arrays, "postprocess": double_arrays}
        assert call_tfs("echo_float32", np.array([1.0, 2.0]), **hooks).predictions == [[4, 8]]

    def test_postprocess_may_return_top_k(self, call):
        response = call(
            "echo_any_rank",
            [[0.1, 0.7, 0.7]],
            postprocess=lambda outputs: ik.top_k(outputs["y"], 2, ["a", "b", "c"]),
        )
        assert response.predictions == [{"labels": ["b", "c"], "scores": [0.7, 0.7]}]
        assert ik.top_k(np.array([0, 9, 3], "u1"), 9)["classes"].tolist() == [1, 2, 0]
        with pytest.raises(ik.KitError, match="labels"):
            ik.top_k(ROWS, labels=["a"])

    @pytest.mark.parametrize(
        ("result", "expected"),
        [
            ([{"a": np.float32(0.1), "b": None}], '{"predictions":[{"a":0.1,"b":null}]}'),
            ([[float("nan")], []], '{"predictions":[[NaN],[]]}'),
            ([[1, 0.5], [2**53 + 1, 0.5]], '{"predictions":[[1,0.5],[9007199254740993,0.5]]}'),
            ({"label": "cat", "box": [1, 2]}, '{"outputs":{"label":"cat","box":[1,2]}}'),
        ],
    )
    def test_postprocess_may_return_any_json_value(self, call, result, expected):
        assert call("echo_float32", ROWS, postprocess=lambda _: result).body.decode() == expected

    def test_traceback_is_logged_but_not_returned(self, call, caplog):
        response = call("echo_float32", ROWS, postprocess=lambda outputs: outputs["z"])
        assert response.has_error("postprocess", "KeyError", status=500)
        assert b"Traceback" not in response.body and "Traceback" in caplog.text

    def test_bad_request_from_a_hook_is_truncated_in_the_middle(self, call):
        def preprocess(inputs):
            raise ik.BadRequest("No. " + "é" * 9000 + " Do this.")

        response = call("echo_float32", ROWS, preprocess=preprocess)
        assert response.has_error("No.", "Do this.")
        assert len(json.dumps({"error": response.body.decode()})) < 2048


class TestHandlerFunctions:
    def test_response_has_the_layout_of_the_request(self, call):
        response = call("echo_int32", {"inputs": ROWS}, handler=negate_outputs)
        assert response.json == {"outputs": [[-1, -2]]}
        assert call("echo_int32", ROWS, handler=negate_outputs).json == {"predictions": [[-1, -2]]}

    def test_layout_is_preserved_if_the_script_replaces_an_input(self, call):
        def handler(data, context):
            inputs = ik.input_handler(data, context)
            inputs["x"] = inputs["x"] + 1
            return ik.output_handler(ik.predict(inputs, context), context)

        assert call("echo_int32", {"inputs": ROWS}, handler=handler).json == {"outputs": [[2, 3]]}

    def test_batch_job_keeps_header_and_blank_lines(self, call, monkeypatch):
        monkeypatch.setenv("SAGEMAKER_BATCH", "true")
        response = call("echo_int32", "a,b\n1,2\n\n3,4\n", CSV, CSV, handler=negate_outputs)
        assert response.lines == ["y_0,y_1", "-1,-2", "", "-3,-4"]
        assert call("echo_int32", "a,b\n", CSV, CSV, handler=negate_outputs).lines == ["y_0,y_1"]

    @pytest.mark.parametrize(
        "rows", [["1", "-2", "3", "4", "?", "6"], ["-1", "-2"], ["1", "2"], ["x", "-1", "2"]]
    )
    def test_error_lines_equal_those_of_make_handler(self, call, monkeypatch, rows):
        def handler(data, context):
            outputs = ik.predict(ik.input_handler(data, context), context)
            return ik.output_handler(dict(outputs), context)

        monkeypatch.setenv("SAGEMAKER_BATCH", "true")
        request = ("positive", "\n".join(rows), CSV, JSON_LINES, "tfs-error-lines=true")
        lines = call(*request, handler=handler).lines
        assert len(lines) == len(rows) and lines == call(*request).lines

    def test_no_fallback_to_a_format_without_error_lines(self, call):
        def postprocess(outputs):
            return ["a\nb"] * len(outputs["y"])

        def handler(data, context):
            outputs = ik.predict(ik.input_handler(data, context), context)
            return ik.output_handler(postprocess(outputs), context)

        headers = (CSV, f"{CSV}, application/json", "tfs-error-lines=true")
        for script in ({"handler": handler}, {"postprocess": postprocess}):
            assert call("positive", "1\n-2", *headers, **script).has_error(JSON_LINES, status=406)
            assert call("positive", "1\n2", *headers, **script).predictions == ["a\nb"] * 2

    def test_two_models_are_chained(self, call_tfs):
        def handler(data, context):
            first = ik.predict(ik.input_handler(data, context), context, model="mixed")["months"]
            return ik.output_handler(ik.predict(first, context, model="echo_vector"), context)

        assert call_tfs(None, "name,age\n007,2", CSV, handler=handler).predictions == [24]

    def test_inputs_may_be_read_after_an_unrelated_call(self, call):
        def handler(data, context):
            inputs = ik.input_handler(data, context)
            offset = ik.predict([[10, 20]], context)["y"]
            return ik.output_handler(ik.predict(inputs["x"] + offset, context), context)

        assert call("echo_int32", ROWS, handler=handler).predictions == [[11, 22]]

    def test_predict_works_on_another_thread(self, call):
        def handler(data, context):
            with ThreadPoolExecutor(1) as pool:
                future = pool.submit(ik.predict, ik.input_handler(data, context), context)
            return ik.output_handler(future.result(), context)

        assert call("echo_int32", {"inputs": ROWS}, handler=handler).json == {"outputs": ROWS}


class TestErrors:
    def test_invalid_argument_from_the_graph_is_a_400(self, call_tfs):
        assert call_tfs("positive", {"instances": [-1]}).has_error("model", "x > 0")

    def test_out_of_memory_is_a_500(self, call_tfs):
        response = call_tfs("greedy", {"inputs": [10**7, 10**7]}, timeout=20)
        assert response.has_error("out of memory", status=500)

    def test_max_queue_bytes_applies_while_tf_serving_starts(self):
        stopped_server = SimpleNamespace(grpc_port=find_free_port(), rest_port=0)

        def send_request(_):
            return call_handler(stopped_server, "m", ROWS, timeout=2, max_queue_bytes=1).status

        with ThreadPoolExecutor(2) as pool:
            assert sorted(pool.map(send_request, range(2))) == [503, 504]

    @pytest.mark.parametrize(("is_stateless", "status", "count"), [(True, 200, 2), (False, 503, 1)])
    def test_lost_connection_is_retried_only_if_stateless(self, is_stateless, status, count):
        def compute_outputs(x):
            if len(model.calls) == 1:
                raise ConnectionLost("reset")
            return {"y": x}

        def preprocess(inputs):
            inputs["x"] /= 2
            return inputs

        model = make_positive_model()
        model.function = compute_outputs
        model.signatures = {
            name: replace(signature, is_stateless=is_stateless)
            for name, signature in model.signatures.items()
        }
        response = testing.Endpoint(ik.make_handler(preprocess), model).invoke({"instances": [8.0]})
        assert response.status == status
        assert [inputs["x"].tolist() for inputs in model.calls] == [[4]] * count


class TestLogging:
    @pytest.mark.parametrize("handler", [ik.handler, negate_outputs])
    @pytest.mark.parametrize(
        ("body", "accept", "status"),
        [(ROWS, None, 200), ("[", None, 400), ([[1]], None, 400), (ROWS, "image/png", 406)],
    )
    def test_each_request_logs_one_line(self, call, caplog, handler, body, accept, status):
        caplog.set_level(logging.INFO, "inference_kit")
        assert call("echo_float32", body, accept=accept, handler=handler).status == status
        (line,) = [line for line in caplog.messages if "status=" in line]
        assert f"status={status} " in line and "request_bytes=0" not in line

    def test_log_line_omits_the_payload(self, call_tfs, caplog):
        caplog.set_level(logging.INFO, "inference_kit")
        call_tfs("echo_text", ["secret"])
        call_tfs("echo_float32", ["secret"])
        call_tfs("echo_text", ["secret"], log="off")
        success, failure = caplog.messages
        assert success.startswith('model="echo_text" status=200 request_bytes=10 ')
        assert "status=400" in failure and "tfs_ms=" in success and "secret" not in caplog.text

    def test_embedded_metric_format(self, call, capsys, monkeypatch):
        monkeypatch.setenv("INFERENCE_KIT_LOG", "emf")
        call("echo_int32", ROWS)
        record = json.loads(capsys.readouterr().out)
        (directive,) = record["_aws"]["CloudWatchMetrics"]
        assert all(record[metric["Name"]] >= 0 for metric in directive["Metrics"])
        assert [record[name] for name in directive["Dimensions"][0]] == ["unnamed", "model"]
