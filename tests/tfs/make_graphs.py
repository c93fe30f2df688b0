"""Exports the graphs for the static analysis tests. Usage: python make_graphs.py DIRECTORY"""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

v1 = tf.compat.v1
SPEC = tf.TensorSpec([None, 4], "float32", "x")
MATRIX = np.arange(16, dtype="f4").reshape(4, 4)


def split_rows(x):
    return tf.reshape(x, [-1, 2, 2])


INDEPENDENT = {
    "matmul": lambda x: tf.nn.softmax(x @ MATRIX + MATRIX[0]),
    "row_sum": lambda x: x / tf.reduce_sum(x, -1, keepdims=True),
    "reshape": lambda x: tf.argmax(tf.reshape(x, [tf.shape(x)[0], 2, 2]), 2),
    "squeeze": lambda x: tf.squeeze(tf.expand_dims(tf.concat([x, x], 1), 1), 1),
    "embedding": lambda x: tf.gather(MATRIX, tf.cast(x, tf.int32)),
    "columns": lambda x: tf.stack([x[:, 0], x[..., 1], tf.gather(x, 2, axis=1)], 1),
    "split": lambda x: tf.split(x, 2, 1)[1] + tf.split(x, [1, 3], 1)[0],
    "unstack": lambda x: tf.one_hot(tf.cast(tf.unstack(x, axis=1)[2], tf.int32), 3),
    "pad": lambda x: tf.cumsum(tf.pad(x, [[0, 0], [1, 2]]), 1),
    "attention": lambda x: tf.nn.softmax(split_rows(x) @ tf.transpose(split_rows(x), [0, 2, 1])),
    "top_k": lambda x: tf.math.top_k(x, 2).indices,
    "large_constant": lambda x: tf.reduce_max(x[:, :1] + np.arange(300_000, dtype="f4"), 1),
}
DEPENDENT = {
    "batch_mean": lambda x: x - tf.reduce_mean(x, 0),
    "negative_axis": lambda x: x - tf.reduce_max(x, -2, keepdims=True),
    "total": lambda x: x / tf.reduce_sum(x),
    "attention": lambda x: tf.matmul(x, x, transpose_b=True) @ x,
    "softmax_of_vector": lambda x: tf.nn.softmax(tf.reduce_sum(x, 1)),
    "softmax_on_axis_0": lambda x: tf.nn.softmax(x, 0),
    "broadcast_rows": lambda x: tf.reduce_sum(x, 1) - tf.reduce_sum(x, 1, keepdims=True),
    "batch_size": lambda x: x * tf.cast(tf.shape(x)[0], tf.float32),
    "concat_rows": lambda x: tf.concat([x, x], 0),
    "reshape_rows": lambda x: tf.reshape(x, [-1, 2]),
    "reverse": lambda x: x[::-1],
    "reverse_after_ellipsis": lambda x: x[..., ::-1, :],
    "slice_rows": lambda x: x[1:],
    "pad_rows": lambda x: tf.pad(x, [[0, 1], [0, 0]]),
    "split_rows": lambda x: tf.split(x, 2)[0],
    "transpose": lambda x: tf.transpose(tf.nn.softmax(tf.transpose(x))),
    "cumsum": lambda x: tf.cumsum(x),
    "gather_rows": lambda x: tf.gather(x, tf.cast(x[:, 0], tf.int32)),
    "gather_first_row": lambda x: x + tf.gather(x, [0]),
    "random": lambda x: x + tf.random.uniform([4]),
    "random_by_position": lambda x: x + tf.random.stateless_uniform(tf.shape(x), [1, 2]),
    "branch": lambda x: tf.cond(tf.reduce_max(x) > 1, lambda: x / 2, lambda: x),
    "assert_on_batch": lambda x: (tf.Assert(tf.reduce_any(x > 0), [x]), x)[1],
    "training_norm": lambda x: v1.nn.fused_batch_norm(
        tf.reshape(x, [-1, 1, 1, 4]), MATRIX[1], MATRIX[0]
    )[0],
}


def save_functions(directory, functions, module=None):
    signatures = {
        name: tf.function(function, autograph=False).get_concrete_function(SPEC)
        for name, function in functions.items()
    }
    tf.saved_model.save(module or tf.Module(), str(directory), signatures)


def save_effects(directory):
    module = tf.Module()
    module.total = total = tf.Variable(0.0)
    module.static_table = tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer(["1"], [2.0]), 0.0
    )
    module.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 0.0)

    def nest_function(function):
        """Call `function` in a tf.function, in a branch, in a loop."""

        def run_step(index, x):
            y = tf.cond(x[0, 0] > 0, lambda: tf.function(function)(x), lambda: x)
            return index + 1, tf.ensure_shape(y, x.shape)

        return lambda x: tf.while_loop(lambda index, _: index < 2, run_step, [0, x])[1]

    functions = {
        "assign": lambda x: x + total.assign_add(1.0),
        "unused_assign": lambda x: (total.assign(1.0), x)[1],
        "insert": lambda x: (module.table.insert(["a"], [1.0]), x)[1],
        "print": lambda x: (tf.print(x), x)[1],
        "write_file": lambda x: (tf.io.write_file("/dev/null", ""), x)[1],
        "timestamp": lambda x: x + tf.cast(tf.timestamp(), tf.float32),
        "uniform": lambda x: x + tf.random.uniform([]),
        "shuffle": lambda x: tf.random.shuffle(x),
        "read": lambda x: x + total,
        "lookup": lambda x: module.static_table[tf.as_string(x)] + module.table[tf.as_string(x)],
        "assert": lambda x: (tf.debugging.assert_positive(x), x)[1],
        "constant_seed": lambda x: x + tf.random.stateless_uniform([], [1, 2]),
        "scatter_nd": lambda x: x + tf.scatter_nd([[0]], [1.0], [4]),
        "map_fn": lambda x: tf.map_fn(tf.square, x),
    }
    nested = {f"nested_{name}": nest_function(function) for name, function in functions.items()}
    save_functions(directory, functions | nested, module)


def save_learning_phase(directory, uses_switch):
    """A TF1 graph whose dropout depends on a placeholder, as in Keras 2."""
    (v1.disable_control_flow_v2 if uses_switch else v1.enable_control_flow_v2)()
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 4])
        is_training = v1.placeholder_with_default(False, ())
        y = v1.cond(is_training, lambda: tf.nn.dropout(x, 0.5), lambda: tf.identity(x))
        signatures = {
            name: v1.saved_model.predict_signature_def(inputs, {"y": y})
            for name, inputs in {"default": {"x": x}, "fed": {"x": x, "flag": is_training}}.items()
        }
        builder = v1.saved_model.Builder(str(directory))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()


def build_tabular_model():
    numbers = keras.Input((4,), name="numbers")
    category = keras.Input((1,), dtype="int32", name="category")
    scaled = layers.Normalization(mean=[1.0] * 4, variance=[2.0] * 4)(numbers)
    x = layers.Concatenate()([scaled, layers.Flatten()(layers.Embedding(5, 3)(category))])
    x = layers.Dropout(0.5)(layers.BatchNormalization()(layers.Dense(8, "gelu")(x)))
    x = layers.Dense(3, "softmax")(layers.LayerNormalization()(x))
    return keras.Model([numbers, category], x)


def build_convolutional_model():
    image = keras.Input((8, 8, 3))
    x = layers.Conv2D(4, 3)(layers.ZeroPadding2D()(layers.Rescaling(1 / 255)(image)))
    x = layers.ReLU(6)(layers.BatchNormalization()(x))
    x = layers.Add()([x, layers.DepthwiseConv2D(3, padding="same", activation="hard_silu")(x)])
    x = layers.Multiply()([x, layers.GlobalAveragePooling2D(keepdims=True)(x)])
    x = layers.Conv2DTranspose(2, 2, 2)(layers.MaxPool2D()(x))
    x = layers.UpSampling2D(interpolation="bilinear")(layers.AveragePooling2D(2)(x))
    return keras.Model(image, layers.Dense(1, "sigmoid")(layers.Flatten()(x)))


if __name__ == "__main__":
    root = Path(sys.argv[1])
    save_functions(root / "independent", INDEPENDENT)
    save_functions(root / "dependent", DEPENDENT)
    save_effects(root / "effects")
    for name, model in {
        "tabular": build_tabular_model(),
        "convolutional": build_convolutional_model(),
        "augmentation": keras.Sequential([keras.Input((4, 4, 1)), layers.RandomRotation(0.5)]),
        "lstm": keras.Sequential([keras.Input((2, 1)), layers.LSTM(1, dropout=0.5)]),
    }.items():
        model.export(str(root / name), verbose=False)
    model = keras.Sequential([keras.Input(batch_shape=(1, 2, 1)), layers.LSTM(1, stateful=True)])
    model.export(
        str(root / "stateful_lstm"), verbose=False, input_signature=[tf.TensorSpec([1, 2, 1])]
    )
    save_learning_phase(root / "learning_phase_if", uses_switch=False)
    save_learning_phase(root / "learning_phase_switch", uses_switch=True)
