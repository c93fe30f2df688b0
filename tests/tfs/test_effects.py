"""The analysis of state, side effects and random operations."""

import pytest

from inference_kit.tfs.saved_model.effects import Effects

EXPECTED_EFFECTS = {
    "assign": Effects(state=("AssignAddVariableOp",)),
    "unused_assign": Effects(state=("AssignVariableOp",)),
    "insert": Effects(state=("LookupTableInsertV2",)),
    "print": Effects(side_effects=("PrintV2",)),
    "write_file": Effects(side_effects=("WriteFile",)),
    "timestamp": Effects(side_effects=("Timestamp",)),
    "uniform": Effects(random=("RandomUniform",)),
    "shuffle": Effects(random=("RandomShuffle",)),
    **dict.fromkeys(
        ("read", "lookup", "assert", "constant_seed", "scatter_nd", "map_fn"), Effects()
    ),
}


@pytest.mark.parametrize("prefix", ["", "nested_"])
@pytest.mark.parametrize("name", EXPECTED_EFFECTS)
def test_effects_are_named_at_any_depth(signatures_by_model, prefix, name):
    signature = signatures_by_model("effects")[prefix + name]
    assert signature.effects == EXPECTED_EFFECTS[name]
    assert signature.is_stateless == (EXPECTED_EFFECTS[name] == Effects())


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("tabular", Effects()),
        ("lstm", Effects()),
        ("stateful_lstm", Effects(state=("AssignVariableOp",))),
        (
            "augmentation",
            Effects(random=("StatelessRandomGetKeyCounter", "StatelessRandomUniformV2")),
        ),
    ],
)
def test_keras_exports_are_classified(signatures_by_model, model, expected):
    assert signatures_by_model(model)["serving_default"].effects == expected


@pytest.mark.parametrize("model", ["learning_phase_if", "learning_phase_switch"])
def test_tf1_dropout_is_random_only_if_a_request_can_enable_it(signatures_by_model, model):
    signatures = signatures_by_model(model)
    assert signatures["default"].effects == Effects()
    assert signatures["fed"].effects == Effects(random=("RandomUniform",))
