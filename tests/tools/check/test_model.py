import pytest

from inference_kit.tools.check.model import check_model
from inference_kit.tools.operations import list_operation_packages, read_operation_table
from tests.packaging_support import copy_with_operation, get_exported_models
from tests.tools.optimize.models import get_model


def list_rules(directory, **options):
    return [(finding.rule, finding.is_fault) for finding in check_model(directory, "1", **options)]


@pytest.mark.parametrize(
    ("name", "expected", "operation"),
    [
        ("augmented", ("random-op", True), "Random"),
        ("stateful_lstm", ("stateful-model", False), "AssignVariableOp"),
        ("printing", ("side-effect", False), "PrintV2"),
    ],
)
def test_effects_are_reported_with_their_operations(name, expected, operation):
    (finding,) = check_model(get_model(name) / "1", "1")
    assert (finding.rule, finding.is_fault) == expected and operation in finding.problem


def test_allow_random_accepts_random_operations():
    assert list_rules(get_model("augmented") / "1", allow_random=True) == []


@pytest.mark.parametrize(
    ("model", "rule"),
    [
        ("xla", "needs-xla"),
        ("python", "python-op"),
        ("keras_unsaved", "unsaved-variables"),
        ("no_signature", "no-signature"),
    ],
)
def test_model_that_loads_but_cannot_predict_is_a_fault(model, rule):
    assert list_rules(get_exported_models() / model / "1") == [(rule, True)]


@pytest.mark.parametrize(
    "model", ["xla_unused", "python_unused", "keras", "bert", "tf1", "parse_loop", "parse_loop_v1"]
)
def test_valid_model_has_no_findings(model):
    assert list_rules(get_exported_models() / model / "1") == []


@pytest.mark.parametrize("model", ["tf1", "keras"])  # in the main graph, and in a function
def test_unknown_operation_is_named(tmp_path, model):
    (finding,) = check_model(copy_with_operation(tmp_path, model, "My>Mul"), "1")
    assert finding.rule == "unknown-op" and "'My>Mul'" in finding.problem


def test_tensorflow_text_operation_is_not_a_fault(tmp_path):
    directory = copy_with_operation(tmp_path, "keras", "RougeL")
    assert (list_rules(directory), list_operation_packages(directory)) == ([], ["tensorflow_text"])
    forest_operations = read_operation_table("packages")["tensorflow_decision_forests"]
    assert "SimpleMLInferenceOpWithHandle" in forest_operations
