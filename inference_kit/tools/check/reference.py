"""Compares an endpoint with the reference pipeline of the Hugging Face model that it serves."""

import base64
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from inference_kit.client import Client
from inference_kit.codecs import media
from inference_kit.errors import BadRequest, KitError, UsageError, format_value
from inference_kit.tools import model_records
from inference_kit.tools.archive.sample import Sample, get_declared_inputs
from inference_kit.tools.archive.script import Script
from inference_kit.tools.check.live_types import PredictionResult
from inference_kit.tools.comparison import compare_outputs
from inference_kit.tools.export import transformers_export
from inference_kit.tools.export.huggingface import configs, tasks

TOLERANCE = 1e-3
_MAX_RANK = 10  # fewer than are recorded, so that near ties of the last rank are known
_MULTI_LABEL_THRESHOLD = 0.5
_REQUEST_INPUTS_BY_TASK: dict[str, set[str]] = {
    tasks.RERANKER: {"query", "passage"},
    tasks.QUESTION_ANSWERING: {"question", "context"},
    **{task: set() for task in tasks.IMAGE_TASKS},
}

# Keys: pipeline, task, cases, and optionally model_hash and multi_label. Each case has instances,
# answers and optionally parameters.
type Reference = dict[str, Any]


def read_reference(directory: Path) -> Reference | None:
    """Return the predictions recorded when the model was exported, unless they are stale."""
    path = directory / model_records.REFERENCE_RECORD
    is_valid = (
        path.is_file()
        and model_records.REFERENCE_RECORD not in model_records.find_stale_records(directory)
    )
    return dict(configs.read_json(path)) if is_valid else None


def compute_reference(directory: Path, sample: Sample, note: Callable[[str], object]) -> Reference:
    """Run the pipeline of the model in `directory`, on `sample` if the user provided it."""
    if (model_configs := configs.find_configs(directory)) is None:
        raise UsageError(
            f"--reference expects a Hugging Face model directory; {directory} has no config.json."
        )
    requests = [_parse_instances(sample)] if sample.file else None
    reference = transformers_export.compute_reference_predictions(model_configs, requests, note)
    return {**reference, model_records.HASH_KEY: None}


def compare_with_reference(
    result: PredictionResult, url: str, sample: Sample, script: Script, reference: Reference
) -> PredictionResult:
    """Send the reference's requests if the script accepts them, and add the verdict to `result`."""
    task, pipeline = reference["task"], reference["pipeline"]
    skipped_check = f"Agreement with {pipeline}: the script implements another task."
    skipped_result = replace(result, skipped_check=skipped_check)
    if set(get_declared_inputs(script) or ()) != _REQUEST_INPUTS_BY_TASK.get(task, {"text"}):
        return skipped_result
    if task in tasks.IMAGE_TASKS and not script.options.keys() & {"pixels", "preprocess"}:
        return skipped_result
    client = Client(url, model=sample.model if sample.needs_model_name else None)
    fix = "Correct the script. If the difference is intended, pass --no-compare."
    # 0.2.0 recorded no hash. It truncated long texts and aggregated entities by token.
    is_legacy = model_records.HASH_KEY not in reference
    row_count = 0
    for case in reference["cases"]:
        request = {key: case[key] for key in ("instances", "parameters") if key in case}
        try:
            response = client.invoke(json.dumps(request).encode(), media.JSON, media.JSON)
        except KitError as error:
            is_optional = is_legacy or "parameters" in case or "'text_pair'" in str(error)
            if isinstance(error, BadRequest) and is_optional:
                continue
            return result.add_finding("prediction-failed", f"a request failed. {error}", fix)
        try:
            predictions = json.loads(response.body)["predictions"]
            is_multi_label = reference.get("multi_label", False)
            mismatch = next(
                find_prediction_mismatches(task, predictions, case, is_multi_label), None
            )
        except (KeyError, TypeError, ValueError):  # a custom response schema
            return skipped_result
        if mismatch:
            is_fault = not (is_legacy and task == tasks.TOKEN_CLASSIFIER)
            fix = fix if is_fault else "The reference is from 0.2.0: export the model again."
            problem = f"it differs from {pipeline}. {mismatch}"
            return result.add_finding("wrong-answer", problem, fix, is_fault)
        row_count += len(case["instances"])
    verdict = f"equal to {pipeline} on {row_count} samples, within {TOLERANCE}"
    return replace(result, verdict=verdict, skipped_check=None) if row_count else skipped_result


def find_prediction_mismatches(
    task: str, predictions: list[Any], case: dict[str, Any], is_multi_label: bool = False
) -> Iterator[str]:
    """Describe each prediction that differs from the reference's."""
    compare = _compare_multi_label if is_multi_label else _COMPARER_BY_TASK[task]
    for row, actual, expected in zip(case["instances"], predictions, case["answers"], strict=True):
        if mismatch := compare(actual, expected):
            is_image = isinstance(row, dict) and "b64" in row
            yield f"For {'an image' if is_image else format_value(row)}, {mismatch}."


def _compare_scores(actual: Any, expected: Any) -> str | None:
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    if actual.shape != expected.shape:
        raise ValueError(f"The prediction has shape {actual.shape}, expected {expected.shape}.")
    return compare_outputs(actual, expected, rtol=0, atol=TOLERANCE)


def _compare_classes(actual: Any, expected: list[dict[str, Any]]) -> str | None:
    """Compare ranked classes. Two whose scores are within the tolerance may be in either order."""
    ranks = zip(actual["labels"], actual["scores"], expected[:_MAX_RANK], strict=False)
    for label, score, expected_class in ranks:
        tied_labels = [row["label"] for row in expected if abs(row["score"] - score) <= TOLERANCE]
        if not (label in tied_labels and expected_class["label"] in tied_labels):
            return (
                f"it returns {format_value(label)} with score {score:.4g}, expected "
                f"{format_value(expected_class['label'])} with {expected_class['score']:.4g}"
            )
    return None


def _compare_multi_label(actual: Any, expected: list[dict[str, Any]]) -> str | None:
    for row in expected:
        if (
            row["score"] > _MULTI_LABEL_THRESHOLD + TOLERANCE
            and row["label"] not in actual["labels"]
        ):
            return f"it omits {format_value(row['label'])}, whose score is {row['score']:.4g}"
    return _compare_classes(actual, expected)


def _compare_spans(actual: list[Any], expected: list[Any], text_key: str) -> str | None:
    actual_spans, expected_spans = (
        [(span[text_key], span["start"], span["end"]) for span in spans]
        for spans in (actual, expected)
    )
    if actual_spans != expected_spans:
        common_spans = {*actual_spans} & {*expected_spans}
        return (
            "it returns "
            f"{format_value([span for span in actual_spans if span not in common_spans])}, "
            "expected "
            f"{format_value([span for span in expected_spans if span not in common_spans])}"
        )
    return _compare_scores(*([span["score"] for span in spans] for spans in (actual, expected)))


_COMPARER_BY_TASK: dict[str, Callable[[Any, Any], str | None]] = {
    tasks.TEXT_CLASSIFIER: _compare_classes,
    tasks.IMAGE_CLASSIFIER: _compare_classes,
    tasks.TOKEN_CLASSIFIER: lambda actual, expected: _compare_spans(
        actual, expected, "entity_group"
    ),
    tasks.QUESTION_ANSWERING: lambda actual, expected: _compare_spans(
        [actual], [expected], "answer"
    ),
    **dict.fromkeys((tasks.EMBEDDINGS, tasks.IMAGE_EMBEDDINGS, tasks.RERANKER), _compare_scores),
}


def _parse_instances(sample: Sample) -> list[Any]:
    if media.detect_by_magic_bytes(sample.body) == media.IMAGE:
        return [{"b64": base64.b64encode(sample.body).decode()}]
    try:
        rows = json.loads(sample.body)["instances"]
    except (KeyError, TypeError, ValueError):
        rows = None
    if not (rows and isinstance(rows, list)):
        raise UsageError('With --reference, the sample must be an image or {"instances": [...]}.')
    return [row["text"] if isinstance(row, dict) and [*row] == ["text"] else row for row in rows]
