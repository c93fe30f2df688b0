import json
from types import SimpleNamespace

import pytest

from inference_kit.tools import model_records
from inference_kit.tools.archive.script import Script
from inference_kit.tools.check import reference
from inference_kit.tools.check.live_types import PredictionResult
from tests.packaging_support import create_files
from tests.tools.optimize.models import get_model

ANSWER = {"answer": "Oslo", "score": 0.8, "start": 3, "end": 7}
ENTITY = {"entity_group": "LOC", "score": 0.9, "start": 0, "end": 12}
CLASSES = [{"label": "a", "score": 0.9}, {"label": "b", "score": 0.7}, {"label": "c", "score": 0.2}]


@pytest.mark.parametrize(
    ("task", "actual", "expected", "message"),
    [
        ("question-answering", ANSWER | {"score": 0.8005}, ANSWER, None),
        ("question-answering", ANSWER | {"score": 0.81}, ANSWER, "0.81"),
        ("question-answering", ANSWER | {"start": 13, "end": 17}, ANSWER, "13"),
        ("token-classifier", [], [], None),
        ("token-classifier", [ENTITY], [ENTITY], None),
        ("token-classifier", [ENTITY | {"end": 1}, ENTITY | {"start": 1}], [ENTITY], "0, 12"),
        ("token-classifier", [ENTITY], [ENTITY, ENTITY | {"start": 2100, "end": 2106}], "2100"),
        ("image-embeddings", [0.1, -1e9], [0.2, -1e9], "1 of 2"),
        ("text-classifier", {"labels": ["a"], "scores": [0.9]}, CLASSES, None),
        ("text-classifier", {"labels": ["b"], "scores": [0.9]}, CLASSES, "expected 'a'"),
        ("multi-label", {"labels": ["a", "b"], "scores": [0.9, 0.7]}, CLASSES, None),
        ("multi-label", {"labels": ["a"], "scores": [0.9]}, CLASSES, "omits 'b'"),
        ("multi-label", {"labels": [], "scores": []}, CLASSES[2:], None),
    ],
)
def test_prediction_is_compared_by_task(task, actual, expected, message):
    case = {"instances": ["text"], "answers": [expected]}
    mismatches = list(
        reference.find_prediction_mismatches(task, [actual], case, task == "multi-label")
    )
    assert [message in mismatch for mismatch in mismatches] == [True] * bool(message)


@pytest.mark.parametrize(("hash_entry", "is_fault"), [({"model_hash": "0"}, True), ({}, False)])
def test_entity_mismatch_with_a_0_2_0_reference_is_a_warning(monkeypatch, hash_entry, is_fault):
    requests = []

    def invoke(client, body, *content_types):
        requests.append(json.loads(body))
        return SimpleNamespace(body=b'{"predictions": [[]]}')

    monkeypatch.setattr(reference.Client, "invoke", invoke)
    request = {"instances": ["Bloemfontein"], "parameters": {"top_k": 1}}
    record = {"task": "token-classifier", "pipeline": "p", **hash_entry}
    result = reference.compare_with_reference(
        PredictionResult("model", "serving_default"),
        "http://127.0.0.1:1",
        SimpleNamespace(needs_model_name=False),
        Script(options={"request_inputs": {"text": "str"}}),
        record | {"cases": [request | {"answers": [[ENTITY]]}]},
    )
    assert (result.finding.rule, result.finding.is_fault) == ("wrong-answer", is_fault)
    assert requests == [request]


def test_reference_is_ignored_after_the_model_changes(tmp_path):
    directory = create_files(tmp_path, {".": get_model("dense") / "1"})
    model_records.write_record(directory, model_records.REFERENCE_RECORD, {"cases": []})
    assert reference.read_reference(directory)["cases"] == []
    assert (
        reference.read_reference(create_files(tmp_path, {".": get_model("centered") / "1"})) is None
    )
