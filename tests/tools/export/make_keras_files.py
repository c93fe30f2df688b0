"""Saves small Keras models, with inputs and expected outputs: make_keras_files.py DIRECTORY

DIRECTORY/2 gets files of Keras 2 and DIRECTORY/3 files of Keras 3. The script runs itself in the
exporter's environment once for each.
"""

import subprocess
import sys
from importlib import import_module
from pathlib import Path

if len(sys.argv) == 2:
    from inference_kit.tools.export import environments

    python = environments.ensure_environment(environments.TENSORFLOW, print)
    for version, package in (("2", "tf_keras"), ("3", "keras")):
        subprocess.run([python, __file__, Path(sys.argv[1], version), package], check=True)
    sys.exit()

import numpy as np
import tensorflow as tf

OUTPUT_DIRECTORY, keras = Path(sys.argv[1]), import_module(sys.argv[2])
layers, random = keras.layers, np.random.default_rng(0)
K, SCALE = tf, 3.0  # globals of the Lambda layers
ROW = np.float32([[1, -2]])
keras.utils.set_random_seed(0)
OUTPUT_DIRECTORY.mkdir()


def save_model(name, model, inputs):
    model.save(OUTPUT_DIRECTORY / name)
    outputs = tf.nest.flatten(model(tf.nest.map_structure(tf.constant, inputs), training=False))
    named_inputs = inputs if isinstance(inputs, dict) else {"x": inputs}
    np.savez(OUTPUT_DIRECTORY / f"{name}.npz", expected=outputs[0], **named_inputs)


def build_sequential(shape, *stack, dtype="float32"):
    return keras.Sequential([keras.Input(shape, dtype=dtype, name="x"), *stack])


def build_table_model():
    city = keras.Input((1,), dtype="string", name="city")
    year = keras.Input((1,), name="year")
    one_hot = layers.StringLookup(vocabulary=["Oslo", "Zürich"], output_mode="one_hot")(city)
    ops = getattr(keras, "ops", None)
    is_missing = ops.isnan(year) if ops else tf.math.is_nan(year)
    imputed = (ops or tf).where(is_missing, 0.5, year)
    price = layers.Dense(1, name="price")(layers.Concatenate()([one_hot, imputed]))
    return keras.Model({"city": city, "Model Year": year}, {"price": price})


def build_mixed_precision_model(output_type):
    """Three outputs that scale the input by 1, 2 and 3. Their names are not in sorted order."""
    x = keras.Input((1,), name="x")
    outputs = {
        name: layers.Dense(
            1, kernel_initializer=keras.initializers.Constant(scale), name=name, dtype=policy
        )(x)
        for name, scale, policy in (
            ("low", 1, "mixed_float16"),
            ("mid", 2, "mixed_bfloat16"),
            ("high", 3, "float32"),
        )
    }
    return keras.Model(x, outputs if output_type is dict else list(outputs.values()))


def build_doubling_layer(index):
    """An instance of Twice0, Twice1..., as defined in a module `my_layers`."""
    attributes = {"call": lambda self, x: 2 * x, "__module__": "my_layers"}
    return type(f"Twice{index}", (layers.Layer,), attributes)()


table = {
    "city": np.array([["Oslo"], [""], ["Zürich"]]),
    "Model Year": np.float32([[1], [2], [np.nan]]),
}
save_model("table.keras", build_table_model(), table)
recurrent = layers.Embedding(9, 4, mask_zero=True), layers.LSTM(3), layers.Dense(2)
lstm = build_sequential((None,), *recurrent, dtype="int32")
save_model("lstm.h5", lstm, random.integers(0, 9, (4, 7), "int32"))
lstm.save_weights(OUTPUT_DIRECTORY / "only.weights.h5")
(OUTPUT_DIRECTORY / "only.weights.h5").rename(OUTPUT_DIRECTORY / "weights.h5")
grouped = layers.Conv2D(4, 3, groups=2), layers.Conv2D(8, 3, 2, "same", groups=4)
head = layers.Dropout(0.5), layers.GlobalAveragePooling2D(), layers.Dense(3, "softmax")
convolutional = build_sequential((8, 8, 4), layers.RandomRotation(0.5), *grouped, *head)
save_model("grouped.keras", convolutional, random.random((2, 8, 8, 4), "float32"))
lambdas = [
    layers.Lambda(lambda x: K.abs(x)),
    layers.Lambda(lambda x: tf.negative(x)),
    layers.Lambda(lambda x: x * SCALE),
]
custom = build_sequential((2,), *lambdas, *map(build_doubling_layer, range(6)))
save_model("lambda.h5" if keras.__name__ == "tf_keras" else "lambda.keras", custom, ROW)
save_model("increment.h5", build_sequential((2,), layers.Lambda(lambda x: x + 1)), ROW)
save_model("custom.keras", build_sequential((2,), build_doubling_layer(0)), ROW)
x = keras.Input((2,), name="x")
save_model("divided.h5", keras.Model(x, layers.Dense(1)(x / 255)), ROW)
build_mixed_precision_model(list).save(OUTPUT_DIRECTORY / "output_list.keras")
build_mixed_precision_model(dict).save(OUTPUT_DIRECTORY / "output_dict.h5")
