"""Sends one request to a running endpoint, and checks the response."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from inference_kit.client import Client, payloads
from inference_kit.codecs import media
from inference_kit.errors import KitError, format_value
from inference_kit.tools.archive.sample import Sample
from inference_kit.tools.archive.script import Script
from inference_kit.tools.check.direct import Tensors
from inference_kit.tools.check.expectation import Expectation
from inference_kit.tools.check.live_types import PredictionResult
from inference_kit.tools.check.model_inputs import compute_model_inputs
from inference_kit.tools.check.output_matching import match_outputs
from inference_kit.tools.comparison import compare_outputs

# Errors that are caused by the script, whatever the request is.
_SCRIPT_ERROR_PATTERN = re.compile(
    r"(Name|Import|ModuleNotFound|FileNotFound|UnboundLocal)Error|read-only on SageMaker"
)
_EXPECT_HINT = "--sample FILE --expect FILE compares the response with your own reference."

# (SavedModel directory, signature name, inputs) -> outputs, or an error message
type ModelCaller = Callable[[Path, str, Tensors], Tensors | str]


def check_prediction(
    url: str,
    samples: list[Sample],
    script: Script,
    expectation: Expectation | None,
    call_model: ModelCaller | None,
) -> PredictionResult:
    """Send `samples`, which are one request in several formats, until one succeeds."""
    client = Client(url, model=samples[0].model if samples[0].needs_model_name else None)
    accept, errors = expectation.accept if expectation else media.JSON, []
    for sample in samples:
        try:
            body, content_type = client.invoke(sample.body, sample.content_type, accept)
        except KitError as error:
            errors.append(f"{sample.content_type}: {error}" if len(samples) > 1 else str(error))
            continue
        result = PredictionResult(sample.model, sample.signature.name)
        if expectation:
            if mismatch := expectation.find_mismatch(body, content_type):
                fix = "Correct the script or the reference, or increase --tolerance."
                return result.add_finding("wrong-answer", mismatch, fix)
            return replace(result, verdict=f"equal to {expectation.path}")
        if call_model:
            return _compare_with_model(result, sample, (body, content_type), script, call_model)
        return result
    return _describe_failed_request(samples[0], script, " ".join(errors))


def _describe_failed_request(sample: Sample, script: Script, error: str) -> PredictionResult:
    result = PredictionResult(sample.model, sample.signature.name, has_response=False)
    if sample.file:
        fix = "Correct the script or the sample."
        return result.add_finding("prediction-failed", f"the request failed. {error}", fix)
    fix = "If the script or model accepts only other requests, pass one as --sample FILE."
    has_custom_handler = bool(script.names) and not script.uses_kit
    if sample.may_be_invalid and not has_custom_handler and not _SCRIPT_ERROR_PATTERN.search(error):
        problem = f"its input format is unknown, and the synthetic request was rejected. {error}"
        return result.add_finding("not-predicted", problem, fix, is_fault=False)
    return result.add_finding("prediction-failed", f"the synthetic request failed. {error}", fix)


def _compare_with_model(
    result: PredictionResult,
    sample: Sample,
    response: tuple[bytes, str],
    script: Script,
    call_model: ModelCaller,
) -> PredictionResult:
    signature_name, inputs = compute_model_inputs(sample, script)
    result = replace(result, signature=signature_name)
    if inputs is None:
        skipped_check = "The response's values: only the script can convert this request to inputs."
        return replace(result, skipped_check=f"{skipped_check} {_EXPECT_HINT}")
    if isinstance(outputs := call_model(sample.version_directory, signature_name, inputs), str):
        problem = f"the local TensorFlow could not run it, so nothing was compared. {outputs}"
        fix = "Pass a real request as --sample FILE."
        return result.add_finding("not-compared", problem, fix, is_fault=False)
    try:
        pairs = match_outputs(payloads.decode_response(*response), outputs)
    except KitError:  # a custom response format
        pairs = {}
    has_hooks = not script.options.keys().isdisjoint({"preprocess", "postprocess"})
    if not pairs and has_hooks:
        skipped_check = "The response's values, which the script restructures."
        return replace(result, skipped_check=f"{skipped_check} {_EXPECT_HINT}")
    if not pairs:
        problem = f"the response contains none of its outputs: {format_value(response[0])}."
        return result.add_finding("not-compared", problem, _EXPECT_HINT, is_fault=False)
    actual, expected = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
    if mismatch := compare_outputs(actual, expected):
        problem = f"compared with a direct call of the model, {mismatch}."
        fix = "Correct the script. If it changes values on purpose, pass --expect or --no-compare."
        return result.add_finding("wrong-answer", problem, fix, is_fault=not has_hooks)
    result = replace(result, compared=tuple(pairs), verdict="equal to the model called directly")
    if description := _describe_unchecked_preprocessing(sample, script, inputs):
        return replace(
            result,
            verdict=f"{result.verdict}; preprocessing was outside the comparison",
            skipped_check=f"Preprocessing: {description}. {_EXPECT_HINT}",
        )
    return result


def _describe_unchecked_preprocessing(
    sample: Sample, script: Script, inputs: Tensors
) -> str | None:
    has_numeric_input = any(array.dtype != object for array in inputs.values())
    if "pixels" in script.options or (has_numeric_input and _contains_image(sample)):
        return "whether images are resized and scaled as in training"
    if "preprocess" in script.options:
        return "whether `preprocess` matches the preprocessing in training"
    if script.options.keys() & {"columns", "pad_value", "missing"}:
        return "whether columns, padding and missing values are handled as in training"
    return None


def _contains_image(sample: Sample) -> bool:
    is_multipart = sample.content_type.startswith(media.MULTIPART)
    return (
        is_multipart
        or media.detect_by_magic_bytes(sample.body) == media.IMAGE
        or b'"b64"' in sample.body
    )
