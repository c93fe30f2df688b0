"""The benchmarks' models: for each name, a function that exports it to a directory."""

from functools import partial

import keras
import numpy as np
import tensorflow as tf

from tests.conformance.make_models import MODELS, Spec, echo

# These do almost no arithmetic, so that the time around the model shows.
SIGNATURES = {
    **{
        name: MODELS[name]
        for name in ["classifier", "detector_f32", "echo_ids", "echo_pixels", "encoder"]
    },
    **{name: MODELS[name] for name in ["four_inputs", "parse_examples", "segmenter", "tabular"]},
    "echo_halves": echo(tf.float16, [None, None]),
    "echo_text": echo(tf.string, [None]),
}


def export_signature(function, directory: str) -> None:
    tf.saved_model.save(tf.Module(), directory, signatures=function)


def export_dense(widths: list[int], directory: str) -> None:
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(width, "relu") for width in widths]
    model = keras.Sequential([keras.Input((30,)), *layers, keras.layers.Dense(1)])
    model.export(directory, input_signature=[Spec([None, 30], name="features")], verbose=False)


def export_application(build, directory: str) -> None:
    """One of keras.applications, with batch statistics under which its outputs depend on its input.

    With the initial statistics, MobileNetV2 gives every image the same output, and comparing
    outputs would prove nothing.
    """
    keras.utils.set_random_seed(0)
    model = build(weights=None)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
            layer.beta.assign(np.full(layer.beta.shape, 2))  # else a grey level changes everything
    coarse = np.random.default_rng(0).random((8, 7, 7, 3), "f4")
    model(tf.image.resize(coarse, (224, 224)), training=True)
    spec = Spec([None, 224, 224, 3], name="image")
    model.export(directory, input_signature=[spec], verbose=False)


def export_bert(depth: int, width: int, directory: str) -> None:
    """A BERT encoder with DistilBERT's head for two classes."""
    keras.utils.set_random_seed(0)
    layers = keras.layers
    ids, mask = (keras.Input((None,), dtype="int32") for _ in range(2))
    positions = keras.ops.cumsum(keras.ops.ones_like(ids), axis=1) - 1
    x = layers.Embedding(30_522, width)(ids) + layers.Embedding(512, width)(positions)
    x = layers.LayerNormalization(epsilon=1e-12)(x)
    attention_bias = (1 - keras.ops.cast(mask, "float32"))[:, None, None, :] * -1e9
    for _ in range(depth):
        heads = layers.Reshape((-1, 12, width // 12))
        q, k, v = (keras.ops.swapaxes(heads(layers.Dense(width)(x)), 1, 2) for _ in range(3))
        scores = keras.ops.matmul(q, keras.ops.swapaxes(k, 2, 3)) / (width // 12) ** 0.5
        context = keras.ops.swapaxes(
            keras.ops.matmul(layers.Softmax()(scores + attention_bias), v), 1, 2
        )
        attended = layers.Dense(width)(layers.Reshape((-1, width))(context))
        x = layers.LayerNormalization(epsilon=1e-12)(x + attended)
        intermediate = layers.Dense(4 * width, "gelu")(x)
        x = layers.LayerNormalization(epsilon=1e-12)(x + layers.Dense(width)(intermediate))
    model = keras.Model([ids, mask], layers.Dense(2)(layers.Dense(width, "relu")(x[:, 0])))
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint(
        "serve",
        lambda input_ids, attention_mask: {"logits": model([input_ids, attention_mask])},
        [Spec([None, None], tf.int32, name) for name in ("input_ids", "attention_mask")],
    )
    archive.write_out(directory, verbose=False)


EXPORTS = {
    **{name: partial(export_signature, function) for name, function in SIGNATURES.items()},
    "dense": partial(export_dense, [2048] * 4),  # three layers of 2048 x 2048
    "small_dense": partial(export_dense, [128, 64]),
    "resnet50": partial(export_application, keras.applications.ResNet50),
    "mobilenet": partial(export_application, keras.applications.MobileNetV2),
    "distilbert": partial(export_bert, 6, 768),
}
