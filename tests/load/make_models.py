"""Exports the models of the load tests. Usage: python make_models.py DIRECTORY"""

import sys
from pathlib import Path

import tensorflow as tf

TOKEN_SPECS = [tf.TensorSpec([None, None], tf.int32, name) for name in ("ids", "mask")]


def save_functions(directory, specs, functions, module=None):
    signatures = {
        name: tf.function(function, input_signature=specs) for name, function in functions.items()
    }
    tf.saved_model.save(module or tf.Module(), str(directory / "1"), signatures)


def save_gated(directory):
    """Doubles `x` and numbers its calls, after opening the file `gate`. A FIFO blocks the call."""
    module = tf.Module()
    module.call_count = tf.Variable(0, dtype=tf.int64)

    def predict(x, gate):
        with tf.control_dependencies([tf.io.write_file(gate[0], "")]):
            # assign_add reads in a second step, so two concurrent calls could get one number.
            call_index = tf.raw_ops.ResourceCountUpTo(
                resource=module.call_count.handle, limit=2**62, T=tf.int64
            )
        return {"y": 2 * x, "call": tf.fill(tf.shape(x), call_index)}

    specs = [tf.TensorSpec([None], tf.int64, "x"), tf.TensorSpec([None], tf.string, "gate")]
    save_functions(directory, specs, {"serving_default": predict}, module)


def save_masked(directory):
    """Only the signature `encoder` is independent of padding."""
    table = tf.random.stateless_normal([50, 4], [1, 2]).numpy()

    def encode(ids, mask):
        weights = tf.cast(mask, tf.float32)[..., None]
        vectors = tf.gather(table, ids) * weights
        pooled = tf.reduce_sum(vectors, 1) / tf.reduce_sum(weights, 1)
        return {"pooled": pooled, "tokens": (vectors + pooled[:, None]) * weights}

    def compute_masked_logits(ids, mask):
        mean = tf.reduce_mean(tf.cast(ids, tf.float32), 1)
        length = tf.cast(tf.reduce_sum(mask, 1), tf.float32)
        return {"logits": tf.stack([mean, 0 * mean - 1e9], 1), "length": length}

    def compute_maximum(ids, mask):
        return {"y": tf.reduce_max(tf.gather([0.0, 1.0, 2.0, -1.0], ids), 1)}

    functions = {"encoder": encode, "logits": compute_masked_logits, "maximum": compute_maximum}
    save_functions(directory, TOKEN_SPECS, functions)


def save_edge_cases(directory):
    module = tf.Module()
    module.total = tf.Variable(0, dtype=tf.int64)

    def count_calls(x):
        return tf.cond(x[0] >= 0, lambda: module.total.assign_add(1) + 0 * x, lambda: x)

    def reject_below_2(x):
        with tf.control_dependencies([tf.debugging.assert_greater(x, tf.ones_like(x))]):
            return 2 * x

    def loop_forever_below_2(x):
        return tf.while_loop(lambda x: x[0] < 2, lambda x: [tf.minimum(x, 1)], [x])[0]

    def print_input(x):
        tf.print(x)
        return x

    functions = (count_calls, reject_below_2, loop_forever_below_2, print_input)
    specs = [tf.TensorSpec([None], tf.int64, "x")]
    save_functions(
        directory, specs, {function.__name__: function for function in functions}, module
    )


if __name__ == "__main__":
    root = Path(sys.argv[1])
    save_gated(root / "gated")
    save_masked(root / "masked")
    save_edge_cases(root / "edge_cases")
    integers, floats = (
        tf.TensorSpec([None], tf.int64, "x"),
        tf.TensorSpec([None], "float32", "value"),
    )
    save_functions(root / "double", [integers], {"serving_default": lambda x: {"y": 2 * x}})
    save_functions(root / "halve", [floats], {"serving_default": lambda x: {"y": 0.5 * x}})
