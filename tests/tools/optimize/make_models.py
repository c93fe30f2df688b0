"""Exports small models for the tests of freezing and tuning: make_models.py OUTPUT_DIRECTORY"""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

OUTPUT_DIRECTORY = Path(sys.argv[1])
ROWS = tf.TensorSpec([None, 4], name="x")
IMAGES = tf.TensorSpec([None, 8, 8, 3], name="x")
random = np.random.default_rng(0)


def create_variable(*shape):
    return tf.Variable(random.normal(size=shape).astype("f4"))


def save_model(name, function, specs=(ROWS,), **tracked):
    module = tf.Module()
    module.tracked = tracked
    signature = tf.function(function).get_concrete_function(*specs)
    tf.saved_model.save(module, str(OUTPUT_DIRECTORY / name / "1"), signatures=signature)


def export_keras_model(name, input_shape, *layers):
    model = keras.Sequential([keras.Input(batch_shape=input_shape), *layers])
    for weight in model.trainable_weights:
        weight.assign(weight + random.normal(0, 0.1, weight.shape))
    spec = tf.TensorSpec(input_shape, name="x")
    model.export(OUTPUT_DIRECTORY / name / "1", verbose=False, input_signature=[spec])


def export_row_models():
    weights, counter = create_variable(4, 3), tf.Variable(0.0)

    def attend_across_rows(x):
        attended = tf.nn.softmax(x @ tf.transpose(x)) @ x
        return {"logits": tf.concat([attended, x[:, :1] * 0 - 1e9], 1), "small": x * 1e-3}

    def require_large_values(x):
        tf.debugging.assert_greater(x, 5.0)
        return {"y": x}

    def print_input(x):
        tf.print(x)
        return {"y": x}

    save_model("dense", lambda x: {"y": tf.nn.softmax(x @ weights)}, weights=weights)
    save_model("centered", lambda x: {"y": (x - tf.reduce_mean(x, 0)) @ weights}, weights=weights)
    wide = create_variable(4, 2_000_000)
    save_model("wide_dense", lambda x: {"y": tf.reduce_max(x @ wide, 1)}, weights=wide)
    table = create_variable(2_000_000, 4)
    save_model("embedding", lambda x: {"y": tf.gather(table, tf.cast(x, tf.int32))}, table=table)
    save_model("attention", attend_across_rows)
    save_model("counter", lambda x: {"y": x + 0 * counter.assign_add(1.0)}, counter=counter)
    save_model(
        "frozen_layer_norm", lambda x: {"y": tf.math.rsqrt(tf.math.squared_difference(x, 1))}
    )
    save_model("asserting", require_large_values)
    save_model("printing", print_input)


def export_convolutional_models():
    kernel, depthwise = create_variable(3, 3, 3, 4), create_variable(3, 3, 4, 2)
    scale, shift, counter = create_variable(4), create_variable(8), tf.Variable(0.0)
    tracked = {"kernel": kernel, "depthwise": depthwise, "scale": scale, "shift": shift}

    def convolve(x):
        features = tf.nn.conv2d(x, kernel, 1, "SAME")
        return tf.compat.v1.nn.fused_batch_norm(
            features, scale, -scale, scale / 2, scale**2 + 0.5, 0.01, is_training=False
        )[0]

    def convolve_two_inputs(z_image, a_image):
        features = tf.nn.relu((convolve(z_image - 2 * a_image) + scale) * scale + 1)
        features = tf.nn.depthwise_conv2d(features, depthwise, [1] * 4, "SAME")
        return {"scaled": features * shift + shift, "unscaled": features}

    def normalize_layer(x):
        features = tf.tanh(tf.reduce_mean(convolve(x), [1, 2]) / 30)
        mean = tf.reduce_mean(features, [1], keepdims=True)
        variance = tf.reduce_mean(tf.math.squared_difference(features, mean), [1], keepdims=True)
        features = tf.nn.batch_normalization(features, mean, variance, -scale, scale, 1e-12)
        return {"y": features @ tf.reshape(shift, [4, 2])}

    specs = [tf.TensorSpec(IMAGES.shape, name=name) for name in ("z_image", "a_image")]
    save_model("two_inputs", convolve_two_inputs, specs, **tracked)
    save_model("layer_norm", normalize_layer, [IMAGES], **tracked)
    save_model(
        "conv_counter",
        lambda x: {"y": convolve(x) + counter.assign_add(1.0)},
        [IMAGES],
        counter=counter,
        **tracked,
    )

    (labels_path := OUTPUT_DIRECTORY / "labels.txt").write_text("a\nb\nc\nd\n")
    index = tf.lookup.TextFileIndex
    initializer = tf.lookup.TextFileInitializer(
        str(labels_path), tf.int64, index.LINE_NUMBER, tf.string, index.WHOLE_LINE
    )
    mutable_table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.string, "")
    mutable_table.insert(tf.constant([9], tf.int64), ["restored from the checkpoint"])
    tables = {"asset": tf.lookup.StaticHashTable(initializer, ""), "mutable": mutable_table}
    for name, table in tables.items():

        def look_up_labels(x, table=table):
            return {"y": table.lookup(tf.argmax(convolve(x), -1))}

        save_model(f"{name}_table", look_up_labels, [IMAGES], table=table, **tracked)
    labels_path.unlink()


keras.utils.set_random_seed(0)
export_row_models()
export_convolutional_models()
layers = keras.layers
export_keras_model(
    "keras_cnn",
    (None, 40, 40, 3),
    layers.ZeroPadding2D(),
    layers.Conv2D(4, 3),
    layers.BatchNormalization(),
    layers.ReLU(),
    layers.GlobalAveragePooling2D(),
    layers.Dense(3),
)
export_keras_model("augmented", (None, 4, 4, 1), layers.RandomRotation(0.5), layers.Flatten())
export_keras_model("stateful_lstm", (1, 2, 1), layers.LSTM(1, stateful=True))
