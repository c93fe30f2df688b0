"""Times the client against the `sagemaker` SDK's serializers, through the local runtime API.

Usage: python -m benchmarks.client MODELS    (from benchmarks.models)

The SDK lives in an environment of its own, where this file runs again as the caller.
"""

import io
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

SECONDS = 3  # for each workload


def build_workloads():
    rng = np.random.default_rng(0)
    ids = rng.integers(0, 30_000, (8, 128), np.int32)
    return {
        "1x30": ("tabular", rng.random((1, 30), np.float32)),
        "1x224x224x3": ("classifier", rng.random((1, 224, 224, 3), np.float32)),
        "1x633x1333x3 float16": ("detector_f32", rng.random((1, 633, 1333, 3)).astype("f2")),
        "1x512x512x3 uint8, 3 MB response": (
            "segmenter",
            rng.integers(0, 256, (1, 512, 512, 3), "u1"),
        ),
        "dict of 3 x 8x128, 3 MB response": (
            "encoder",
            {"input_ids": ids, "attention_mask": ids % 2, "token_type_ids": ids % 2},
        ),
    }


def build_arms(model, data):
    """Name -> (the whole call, and the same call's work on the caller's side alone)."""
    from sagemaker.deserializers import JSONDeserializer, NumpyDeserializer
    from sagemaker.serializers import JSONSerializer, NumpySerializer
    from sagemaker.tensorflow import TensorFlowPredictor

    from inference_kit import Client, sdk
    from inference_kit.client.runtime import API_REFERENCE_MAX_BYTES

    def build_arm(serializer, deserializer, sent, finish):
        predictor = TensorFlowPredictor("local", None, serializer, deserializer, model_name=model)
        body = serializer.serialize(sent)
        if len(body) > API_REFERENCE_MAX_BYTES:
            return None
        response = client.invoke(body, serializer.CONTENT_TYPE, "".join(deserializer.ACCEPT))

        def run_codecs():
            serializer.serialize(sent)
            return finish(
                deserializer.deserialize(io.BytesIO(response.body), response.content_type)
            )

        return (lambda: finish(predictor.predict(sent))), run_codecs

    def parse_json(document):
        outputs = document["outputs"]
        named = outputs if isinstance(outputs, dict) else {"": outputs}
        return {name: np.array(value, np.float32) for name, value in named.items()}

    client = Client("local", model=model)
    kit_arm = build_arm(sdk.Serializer(), sdk.Deserializer(), data, lambda result: result)
    calls_by_arm = {"Client": (lambda: client.predict(data), kit_arm[1]), "SDK + kit": kit_arm}
    if isinstance(data, dict):  # which NumpySerializer would pickle
        as_json = {"inputs": {name: array.tolist() for name, array in data.items()}}
    else:
        as_json = {"inputs": data}
        calls_by_arm["SDK numpy"] = build_arm(
            NumpySerializer(), NumpyDeserializer(accept="application/x-npz"), data, dict
        )
    calls_by_arm["SDK JSON"] = build_arm(JSONSerializer(), JSONDeserializer(), as_json, parse_json)
    return {name: calls for name, calls in calls_by_arm.items() if calls}


def sort_outputs(result):
    return [result[name] for name in sorted(result)] if isinstance(result, dict) else [result]


def measure_median_ms(calls):
    """Interleaved and shuffled, so that each call meets the same noise."""
    times = [[] for _ in calls]
    deadline = time.perf_counter() + SECONDS
    while len(times[0]) < 5 or time.perf_counter() < deadline:
        for call, durations in random.sample(list(zip(calls, times, strict=True)), len(calls)):
            start = time.perf_counter()
            call()
            durations.append(time.perf_counter() - start)
    return [statistics.median(durations) * 1000 for durations in times]


def run_client():
    names = ["Client", "SDK + kit", "SDK numpy", "SDK JSON"]
    print("Median ms of a whole call; in brackets, of encoding and decoding alone.")
    print("A dash: the request would be a pickle, or above 6 MB.\n")
    print("| Request |", " | ".join(names), "|\n|---" + "|---" * len(names) + "|")
    for label, (model, data) in build_workloads().items():
        calls_by_arm = build_arms(model, data)
        expected = sort_outputs(calls_by_arm["Client"][0]())
        for full_call, _ in calls_by_arm.values():
            for actual, expected_array in zip(sort_outputs(full_call()), expected, strict=True):
                np.testing.assert_allclose(actual, expected_array, rtol=1e-3)
        full_ms, codecs = (
            measure_median_ms(calls) for calls in zip(*calls_by_arm.values(), strict=True)
        )
        cells = {
            n: f"{w:.1f} ({c:.2f})" for n, w, c in zip(calls_by_arm, full_ms, codecs, strict=True)
        }
        print(f"| {label} |", " | ".join(cells.get(name, "-") for name in names), "|", flush=True)


def serve_and_call(models):
    from inference_kit.tools.archive.staging import stage_model
    from inference_kit.tools.environment import build_local_environment
    from inference_kit.tools.local.endpoint import run_endpoint
    from tests.sdk_environments import prepare_sdk_environment

    settings = build_local_environment({"INFERENCE_KIT_LOG": "off"})
    with stage_model(models) as root, run_endpoint(root, env=settings) as endpoint:
        python, env = prepare_sdk_environment("v2", endpoint.url)
        subprocess.run([python, "-m", "benchmarks.client", "--call"], env=env, check=True)


if __name__ == "__main__":
    run_client() if sys.argv[1] == "--call" else serve_and_call(Path(sys.argv[1]))
