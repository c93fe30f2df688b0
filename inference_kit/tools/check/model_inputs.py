"""Computes the model inputs for a sample without running the archive's script."""

import json
from contextlib import suppress
from typing import Any

import inference_kit
from inference_kit import testing
from inference_kit.errors import KitError
from inference_kit.tensors.dtypes import Array
from inference_kit.tools.archive.sample import Sample
from inference_kit.tools.archive.script import Script

_IGNORED_OPTIONS = (
    *("preprocess", "postprocess", "parameters"),
    *("model", "version", "outputs", "timeout", "log"),
)


def compute_model_inputs(sample: Sample, script: Script) -> tuple[str, dict[str, Array] | None]:
    """Return the signature name and the inputs, or None if only the script can decode `sample`."""
    signature_name = sample.signature.name
    with suppress(ValueError, TypeError, LookupError):
        signature_name = json.loads(sample.body)["signature_name"] or signature_name
    if script.has_custom_request_schema:
        return signature_name, None
    if sample.file is None:
        return signature_name, sample.inputs
    options = {key: value for key, value in script.options.items() if key not in _IGNORED_OPTIONS}
    if None in options.values():  # not a literal
        return signature_name, None
    model = testing.Model(_abort_request, saved_model=sample.version_directory)
    with suppress(KitError):  # an option of another version of the kit
        handler = inference_kit.make_handler(log="off", **options)
        testing.Endpoint(handler, model).invoke(sample.body, sample.content_type)
    return signature_name, next(iter(model.calls), None)


def _abort_request(**inputs: Array) -> Any:
    raise KitError("The inputs were recorded.")
