"""Padded token sequences, through gunicorn and TF Serving."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from inference_kit.tfs.saved_model.records import TokenLayout, write_independence_record
from tests.load.test_load import COUNTING_SCRIPT
from tests.serving import invoke_endpoint


def invoke_signature(host, signature_name, ids):
    body = {"inputs": {"ids": ids.tolist(), "mask": (ids != 0).astype(int).tolist()}}
    return invoke_endpoint(host.url, body, f"tfs-signature={signature_name}")


def make_padded_ids(long_row_id, short_row_id):
    ids = np.zeros((64, 200), int)
    ids[0], ids[1:, 0] = long_row_id, short_row_id
    return ids


def test_padding_is_unchanged_for_a_graph_without_a_record(start_host):
    host = start_host("masked", INFERENCE_KIT_WARM_UP="false")
    logits = invoke_signature(host, "logits", make_padded_ids(10, 10)).json()["outputs"]["logits"]
    np.testing.assert_allclose(np.array(logits)[1:, 0], 0.05)
    assert invoke_signature(host, "maximum", make_padded_ids(2, 1)).ok
    assert invoke_signature(host, "maximum", make_padded_ids(3, 3)).json() == {
        "outputs": [-1] + [0] * 63
    }


def test_recorded_graph_batches_mixed_lengths_by_default(start_host, load_models, tmp_path):
    directory = shutil.copytree(load_models / "masked", tmp_path / "model/masked")
    layouts = {"encoder": TokenLayout(("mask", "ids"), ("tokens",))}
    write_independence_record(directory / "1", layouts)
    script = COUNTING_SCRIPT.replace("DELAY_SECONDS = 0", "DELAY_SECONDS = 0.05")
    host = start_host("masked", script=script, INFERENCE_KIT_WARM_UP="false")
    generator = np.random.default_rng(0)
    requests = [generator.integers(1, 50, (1, 1 + index % 40)) for index in range(80)]
    requests[50][0, 0] = 1050
    # The rows of the embedding table: with one token, `pooled` is that token's vector.
    response = invoke_signature(host, "encoder", np.arange(1, 50)[:, None])
    table = np.array([[0] * 4, *response.json()["outputs"]["pooled"]])

    with ThreadPoolExecutor(24) as pool:
        responses = list(pool.map(lambda ids: invoke_signature(host, "encoder", ids), requests))

    for index, (ids, response) in enumerate(zip(requests, responses, strict=True)):
        if index == 50:
            assert response.status_code == 400 and "1050" in response.text
        else:
            expected = table[ids] + table[ids].mean(1, keepdims=True)
            np.testing.assert_allclose(response.json()["outputs"]["tokens"], expected, atol=1e-5)
    assert host.read_logs().count("<call>") < len(requests)
