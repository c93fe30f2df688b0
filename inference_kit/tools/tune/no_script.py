"""Measures the samples on TF Serving's REST API, as the container sends them with no script."""

from dataclasses import replace
from urllib.parse import quote

from inference_kit.codecs import media
from inference_kit.errors import KitError
from inference_kit.tfs.saved_model.reader import read_signatures
from inference_kit.tools.bench.timing import RawRequest
from inference_kit.tools.local.host.conversion import convert_to_rest_body
from inference_kit.tools.tune.harness import Harness, Measurement
from inference_kit.tools.tuning import ServingSettings, list_version_directories

# TF Serving rejects a request with more rows than max_batch_size. With this value no batch is
# ever full, and each is dispatched after the container's 1 ms timeout.
_UNLIMITED_BATCH_SIZE = 100_000_000


def measure_without_script(harness: Harness, choices: ServingSettings) -> Measurement:
    """Return the best measurement with and without TF Serving's batching."""
    if not harness.is_deterministic:
        return Measurement(choices, rejection_reason="the responses are not deterministic")
    if harness.is_lower_precision(choices):  # its responses are not compared, so test the original
        original = _measure_rest_api(harness, replace(harness.initial_choices, max_batch_size=None))
        if original.rejection_reason:
            return original
    choices = replace(choices, max_batch_size=None, workers_per_vcpu=None, calls_per_vcpu=None)
    unbatched = _measure_rest_api(harness, choices)
    if unbatched.load and _supports_server_batching(harness):
        batched = _measure_rest_api(harness, replace(choices, max_batch_size=_UNLIMITED_BATCH_SIZE))
        return batched if harness.objective.is_improvement(batched, unbatched) else unbatched
    return unbatched


def _supports_server_batching(harness: Harness) -> bool:
    """TF Serving batches every signature, and fails a batch whose rows differ in shape."""
    return all(
        signature.has_independent_rows
        and all(spec.shape and -1 not in spec.shape[1:] for spec in signature.inputs.values())
        for directory in list_version_directories(harness.roots[harness.initial_choices.graph])
        for signature in read_signatures(directory).values()
    )


def _measure_rest_api(harness: Harness, choices: ServingSettings) -> Measurement:
    bodies = [
        convert_to_rest_body(media.parse_media_type(sample.content_type).name, sample.body)
        for sample in harness.samples
    ]
    if None in bodies:
        return Measurement(choices, rejection_reason="the container accepts only JSON and CSV")
    path = f"/v1/models/{quote(harness.samples[0].model, safe='')}:predict"
    try:
        port = harness.get_server(choices, has_script=False).rest_port
        requests = [RawRequest(port, body or b"", media.JSON, path=path) for body in bodies]
        for request in requests:
            request.send()
        return harness.verify_responses(harness.measure_requests(choices, requests))
    except KitError:
        return Measurement(choices, rejection_reason="TF Serving's REST API rejects the sample")
