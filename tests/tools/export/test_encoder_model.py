"""Direct encoder graphs, on a server, against a plain numpy encoder. They need no PyTorch."""

import json
import math

import numpy as np
import pytest
import requests

from inference_kit.errors import UsageError
from inference_kit.tfs.saved_model.reader import read_signatures
from inference_kit.tfs.saved_model.records import TokenLayout, read_independence_record
from inference_kit.tools.export.huggingface.configs import ModelConfigs
from inference_kit.tools.local.tfs import run_tfs

SIZE, HEAD_COUNT, LAYER_COUNT, EPSILON = 8, 2, 2, 1e-12
CLASS_NAMES = {
    "classifier": "BertForSequenceClassification",
    "answers": "RobertaForQuestionAnswering",
    "embeddings": "BertModel",
    "images": "ViTForImageClassification",
}
TEXT_MODELS = ["classifier", "answers", "embeddings"]
TEXT_SPECS = dict.fromkeys(("input_ids", "attention_mask"), ([None, None], "int32"))
MASKS = {
    "one token": [[1]],
    "right padding": [[1, 1, 1, 1, 0, 0], [1, 0, 0, 0, 0, 0], [1, 1, 0, 0, 0, 0]],
    "left padding": [[0, 0, 1, 1], [0, 0, 0, 1], [1, 1, 1, 1]],
    "holes": [[1, 0, 1, 0, 1], [0, 1, 0, 0, 0]],
    "one empty row": [[1, 1, 1], [0, 0, 0], [1, 1, 0]],
    "all zeros": [[0, 0], [0, 0]],
}


def generate_weights():
    """Return weights for all four models, under BERT's and ViT's names."""
    dense_names = ["pooler.dense", "classifier"]
    norm_names = ["embeddings.LayerNorm", "layernorm"]
    for index in range(LAYER_COUNT):
        prefix = f"encoder.layer.{index}."
        for module in ("attention.self", "attention.attention"):
            dense_names += [f"{prefix}{module}.{name}" for name in ("query", "key", "value")]
        dense_names += [
            f"{prefix}{name}.dense" for name in ("attention.output", "intermediate", "output")
        ]
        norm_names += [f"{prefix}{name}.LayerNorm" for name in ("attention.output", "output")]
        norm_names += [f"{prefix}layernorm_{name}" for name in ("before", "after")]
    projection = "embeddings.patch_embeddings.projection"
    shapes = {f"{name}.weight": (SIZE, SIZE) for name in dense_names}
    shapes |= {f"{name}.weight": SIZE for name in norm_names}
    shapes |= {f"{name}.bias": SIZE for name in [*dense_names, *norm_names, projection]}
    shapes |= {"qa_outputs.weight": (2, SIZE), "qa_outputs.bias": 2}
    shapes |= {f"{projection}.weight": (SIZE, 3, 2, 2), "embeddings.cls_token": (1, 1, SIZE)}
    shapes |= {"embeddings.position_embeddings": (1, 7, SIZE)}
    generator = np.random.default_rng(0)
    weights = {name: generator.normal(0, 0.5, shape) for name, shape in shapes.items()}
    # A small variance, so that an incorrect LayerNorm epsilon changes the output.
    for name in ("word", "position", "token_type"):
        weights[f"embeddings.{name}_embeddings.weight"] = generator.normal(0, 0.01, (12, SIZE))
    return weights


WEIGHTS = generate_weights()


def apply_dense(values, name):
    return values @ WEIGHTS[f"{name}.weight"].T + WEIGHTS[f"{name}.bias"]


def apply_layer_norm(values, name):
    centered = values - values.mean(-1, keepdims=True)
    normalized = centered / np.sqrt(values.var(-1, keepdims=True) + EPSILON)
    return normalized * WEIGHTS[f"{name}.weight"] + WEIGHTS[f"{name}.bias"]


def apply_attention(states, mask, prefix, module):
    query, key, value = (
        np.split(apply_dense(states, f"{prefix}attention.{module}.{name}"), HEAD_COUNT, 1)
        for name in ("query", "key", "value")
    )
    heads = []
    for index in range(HEAD_COUNT):
        scores = np.exp(query[index] @ key[index].T / math.sqrt(SIZE / HEAD_COUNT)) * mask
        heads.append(scores @ value[index] / (scores.sum(1, keepdims=True) if mask.any() else 1))
    return apply_dense(np.hstack(heads), f"{prefix}attention.output.dense")


def apply_feed_forward(states, prefix):
    values = apply_dense(states, f"{prefix}intermediate.dense")
    values = values * (1 + np.vectorize(math.erf)(values / math.sqrt(2))) / 2
    return apply_dense(values, f"{prefix}output.dense")


def compute_text_outputs(model, ids, mask):
    """Return the outputs for one row, computed at every position."""
    positions = np.cumsum(ids != 1) * (ids != 1) + 1 if model == "answers" else np.arange(len(ids))
    indices = {"word": ids, "position": positions, "token_type": 0}
    states = sum(WEIGHTS[f"embeddings.{name}_embeddings.weight"][indices[name]] for name in indices)
    states = apply_layer_norm(states, "embeddings.LayerNorm")
    for prefix in (f"encoder.layer.{index}." for index in range(LAYER_COUNT)):
        states = states + apply_attention(states, mask, prefix, "self")
        states = apply_layer_norm(states, f"{prefix}attention.output.LayerNorm")
        states = states + apply_feed_forward(states, prefix)
        states = apply_layer_norm(states, f"{prefix}output.LayerNorm")
    if model == "classifier":
        return apply_dense(np.tanh(apply_dense(states[0], "pooler.dense")), "classifier")
    if model == "answers":
        return apply_dense(states, "qa_outputs") * mask[:, None]
    return mask @ states / max(mask.sum(), 1)


def compute_image_logits(pixels):
    projection = "embeddings.patch_embeddings.projection"
    patches = np.einsum(
        "yixjc,ocij->yxo", pixels.reshape(2, 2, 3, 2, 3), WEIGHTS[f"{projection}.weight"]
    )
    patches = patches.reshape(-1, SIZE) + WEIGHTS[f"{projection}.bias"]
    states = np.vstack([WEIGHTS["embeddings.cls_token"][0], patches])
    states = states + WEIGHTS["embeddings.position_embeddings"][0]
    for prefix in (f"encoder.layer.{index}." for index in range(LAYER_COUNT)):
        values = apply_layer_norm(states, f"{prefix}layernorm_before")
        states = states + apply_attention(values, np.ones(len(states)), prefix, "attention")
        values = apply_layer_norm(states, f"{prefix}layernorm_after")
        states = states + apply_feed_forward(values, prefix)
    return apply_dense(apply_layer_norm(states[0], "layernorm"), "classifier")


def export_model(directory, model, weights):
    from inference_kit.tools.export.programs.encoder_model import save_model

    model_type = {"answers": "roberta", "images": "vit"}.get(model, "bert")
    config = {"model_type": model_type, "architectures": [CLASS_NAMES[model]]}
    config |= {"num_hidden_layers": LAYER_COUNT, "num_attention_heads": HEAD_COUNT}
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    specs = {"pixel_values": ([None, 4, 6, 3], "float32")} if model == "images" else TEXT_SPECS
    save_model(ModelConfigs(directory), weights, specs, str(directory / "1"))


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    legacy_weights = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): array
        for name, array in WEIGHTS.items()
    }
    for model in CLASS_NAMES:
        export_model(root / model, model, legacy_weights if model == "classifier" else WEIGHTS)
    return root


@pytest.fixture(scope="module", params=["0", "1"], ids=["eigen", "onednn"])
def post_inputs(exports, request):
    """`post_inputs(model, **inputs)` returns the JSON response of the server's REST API."""
    directories = {model: exports / model for model in CLASS_NAMES}
    with run_tfs(directories, {"TF_ENABLE_ONEDNN_OPTS": request.param}) as server:

        def post_request(model, **inputs):
            url = f"http://127.0.0.1:{server.rest_port}/v1/models/{model}:predict"
            body = {"inputs": {name: np.asarray(array).tolist() for name, array in inputs.items()}}
            return requests.post(url, json=body, timeout=60).json()

        yield post_request


def test_text_outputs_match_numpy_for_any_mask(post_inputs):
    for model in TEXT_MODELS:
        for description, rows in MASKS.items():
            mask = np.array(rows)
            ids = np.random.default_rng(0).integers(0, 6, mask.shape)
            actual = post_inputs(model, input_ids=ids, attention_mask=mask)["outputs"]
            if model == "answers":
                actual = np.stack([actual["start_logits"], actual["end_logits"]], -1)
            expected = [compute_text_outputs(model, *row) for row in zip(ids, mask, strict=True)]
            np.testing.assert_allclose(
                actual, expected, atol=2e-5, err_msg=f"{model}, {description}"
            )


def test_image_logits_match_numpy(post_inputs):
    pixels = np.random.default_rng(0).normal(size=(3, 4, 6, 3))
    actual = post_inputs("images", pixel_values=pixels)["outputs"]
    np.testing.assert_allclose(actual, list(map(compute_image_logits, pixels)), atol=2e-5)


def test_a_row_of_nan_does_not_affect_other_rows(post_inputs):
    pixels = np.ones((3, 4, 6, 3)) * np.reshape([1, 1e38, 1], (3, 1, 1, 1))
    actual = np.array(post_inputs("images", pixel_values=pixels)["outputs"])
    assert np.isnan(actual[1]).all()
    np.testing.assert_allclose(actual[::2], [compute_image_logits(pixels[0])] * 2, atol=2e-5)


def test_only_unmasked_ids_and_positions_must_be_in_range(post_inputs):
    ids, mask = np.array([[2, 3] + [99] * 20]), np.array([[1, 1] + [0] * 20])
    actual = post_inputs("classifier", input_ids=ids, attention_mask=mask)["outputs"]
    expected = compute_text_outputs("classifier", ids[0, :2], mask[0, :2])
    np.testing.assert_allclose(actual, [expected], atol=2e-5)
    for invalid_ids in ([[2, 99]], [[2] * 13]):
        mask = np.ones_like(invalid_ids)
        response = post_inputs("classifier", input_ids=invalid_ids, attention_mask=mask)
        assert "is not in [0, 12)" in response["error"]


def test_signatures_and_independence_records(exports):
    token_inputs = ("attention_mask", "input_ids")
    for model, output_shapes, layout in [
        ("classifier", {"logits": (-1, SIZE)}, TokenLayout(token_inputs)),
        ("embeddings", {"embeddings": (-1, SIZE)}, TokenLayout(token_inputs)),
        ("images", {"logits": (-1, SIZE)}, TokenLayout()),
        (
            "answers",
            {"start_logits": (-1, -1), "end_logits": (-1, -1)},
            TokenLayout(token_inputs, ("start_logits", "end_logits")),
        ),
    ]:
        signature = read_signatures(exports / model / "1")["serving_default"]
        assert {name: spec.shape for name, spec in signature.outputs.items()} == output_shapes
        assert signature.has_independent_rows
        assert read_independence_record(exports / model / "1") == {"serving_default": layout}


def test_matrices_are_stored_outside_the_graph_file(tmp_path):
    """Protobuf limits saved_model.pb to 2 GiB, so its size must not follow the weights'."""
    size = 50_000
    weights = WEIGHTS | {"embeddings.word_embeddings.weight": np.ones((size, SIZE))}
    weights |= {"encoder.layer.0.intermediate.dense.weight": np.ones((size, SIZE))}
    weights |= {"encoder.layer.0.output.dense.weight": np.ones((SIZE, size))}
    del weights["encoder.layer.0.intermediate.dense.bias"]
    export_model(tmp_path, "embeddings", weights)
    assert (tmp_path / "1/saved_model.pb").stat().st_size < size * SIZE * 4


def test_a_missing_weight_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"no weight 'embeddings\.word_embeddings\.weight'"):
        export_model(tmp_path, "embeddings", {})
