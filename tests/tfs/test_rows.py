"""The static proof of row independence."""

import pytest


@pytest.mark.parametrize("model", ["independent", "tabular", "convolutional"])
def test_row_wise_graphs_are_proven(signatures_by_model, model):
    signatures = signatures_by_model(model)
    assert signatures
    assert [name for name in signatures if not signatures[name].has_independent_rows] == []


def test_no_graph_that_combines_rows_is_proven(signatures_by_model):
    signatures = signatures_by_model("dependent")
    assert len(signatures) == 24
    assert [name for name in signatures if signatures[name].has_independent_rows] == []


def test_only_convolutional_graphs_are_compute_bound(signatures_by_model):
    assert signatures_by_model("convolutional")["serving_default"].is_compute_bound
    assert not signatures_by_model("tabular")["serving_default"].is_compute_bound
