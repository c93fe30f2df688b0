"""Activations, ranking, request parameters and --labels of generated classifiers."""

import numpy as np
import pytest

import inference_kit as ik
from tests.tools.codegen.generation import create_endpoint, run_generate

LOGITS = np.float32([[2, 0, -1]])
LOGIT_GRAPHS = ("linear", "log_softmax", "temperature", "keras_linear", "tf1")
OTHER_GRAPHS = ("softmax", "sigmoid", "nested", "ensemble", "misnamed", "keras_softmax")


@pytest.mark.parametrize("graph", [*LOGIT_GRAPHS, *OTHER_GRAPHS, "manual_softmax"])
def test_softmax_is_applied_only_to_logits(tmp_path, capsys, graph):
    outputs = dict.fromkeys(("y", "logits", "output_0"), LOGITS)
    endpoint = create_endpoint(tmp_path, graph, lambda x: outputs, "--top-k", 3)
    expected = np.exp(LOGITS) / np.exp(LOGITS).sum() if graph in LOGIT_GRAPHS else LOGITS
    (prediction,) = endpoint.invoke([[0, 0]]).json["predictions"]
    np.testing.assert_allclose(prediction["scores"], expected[0], rtol=1e-6)
    assert ("--activation" in capsys.readouterr().err) == (graph == "manual_softmax")


def test_second_softmax_is_rejected(tmp_path, capsys):
    assert run_generate(tmp_path, "softmax", "--top-k", 1, "--activation", "softmax") == 1
    assert "probabilities already" in capsys.readouterr().err


def test_single_logit_scores_two_labels(tmp_path):
    outputs = {"y": np.log([[3.0]])}
    endpoint = create_endpoint(tmp_path, "one_logit", lambda x: outputs, labels="no\nyes")
    (prediction,) = endpoint.invoke([[0, 0]]).json["predictions"]
    assert prediction == {"labels": ["yes", "no"], "scores": pytest.approx([0.75, 0.25])}


def create_multi_label_endpoint(directory, *flags):
    labels = "\n".join("abcdefgh")
    return create_endpoint(
        directory, "multi_label", lambda x: {"y": ik.sigmoid(x)}, *flags, labels=labels
    )


@pytest.mark.parametrize(
    ("flags", "parameters", "expected"),
    [
        ((), {}, ["abcdefg", "", "h"]),
        ((), {"top_k": 8}, ["abcdefgh", "abcdefgh", "habcdefg"]),
        ((), {"threshold": 0.999}, ["abc", "", ""]),
        ((), {"top_k": 2, "threshold": 0.5}, ["ab", "", "h"]),
        (("--top-k", 1), {}, ["a", "a", "h"]),
        (("--threshold", 0.99), {}, ["abcde", "", ""]),
    ],
)
def test_multi_label_model_returns_labels_above_threshold(tmp_path, flags, parameters, expected):
    instances = [[9, 8, 7, 6, 5, 4, 3, -9], [-9] * 8, [-9] * 7 + [1]]
    response = create_multi_label_endpoint(tmp_path, *flags).invoke(
        {"instances": instances, "parameters": parameters}
    )
    predictions = response.json["predictions"]
    assert ["".join(row["labels"]) for row in predictions] == expected
    assert [len(row["scores"]) for row in predictions] == list(map(len, expected))


def test_multi_label_predictions_need_a_format_with_variable_length_rows(tmp_path):
    endpoint = create_multi_label_endpoint(tmp_path)
    body = "99,99" + ",-99" * 6 + "\n-9" + ",-9" * 7
    first, second = endpoint.invoke(body, "text/csv", "application/jsonlines").text.splitlines()
    assert '["a","b"]' in first and "[]" in second
    assert "application/jsonlines" in endpoint.invoke(body, "text/csv", "text/csv").error


@pytest.mark.parametrize(
    "parameters",
    [{"top_k": 0}, {"top_k": "1"}, {"threshold": "high"}, {"function_to_apply": "none"}],
)
def test_invalid_parameter_is_rejected_by_name(tmp_path, parameters):
    body = {"instances": [[0] * 8], "parameters": parameters}
    response = create_multi_label_endpoint(tmp_path).invoke(body)
    assert response.status == 400 and next(iter(parameters)) in response.error


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("cat,1\ndog,0", ["dog", "cat"]),
        ("0 cat\n1 dog", ["cat", "dog"]),
        ('["cat",\n "dog"]', ["cat", "dog"]),
        ("\ufeffcat\r\n\r\ndog\r\n", ["cat", "dog"]),
        ('["a\\nb", "\'$x\\""]', ["a\nb", "'$x\""]),
    ],
)
def test_labels_follow_their_stated_index(tmp_path, labels, expected):
    endpoint = create_endpoint(tmp_path, "two_classes", lambda x: {"y": x}, labels=labels)
    assert endpoint.invoke([[9, 0]]).json["predictions"][0]["labels"] == expected


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("a\nb", "2 labels"),
        ("a\n\nc", "Line 2"),
        ("a\nb\nc".encode("utf-16"), "UTF-8"),
        ("1 a\n2 b\n3 c", "from 1 to 3; expected 0 to 2"),
        ("0 a\n1 b", "2 labels"),
    ],
)
def test_labels_that_do_not_match_the_classes_are_rejected(tmp_path, capsys, labels, message):
    assert run_generate(tmp_path, "softmax", labels=labels) == 1
    assert message in capsys.readouterr().err
