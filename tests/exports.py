"""Exports the models of the packaging tests, with TensorFlow's outputs: exports.py DIRECTORY"""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

v1, Spec, OUTPUT_DIRECTORY = tf.compat.v1, tf.TensorSpec, Path(sys.argv[1])
random = np.random.default_rng(0)
keras.utils.set_random_seed(0)
FEATURES = {
    "age": tf.io.FixedLenFeature([], tf.float32),
    "grid": tf.io.FixedLenFeature([2, 2], tf.int64, [[1, 2], [3, 3]]),
    "rates": tf.io.FixedLenFeature([3], tf.float32, [0.5, 0.5, 0.5]),
    "city": tf.io.FixedLenFeature([], tf.string, "Zürich"),
    "tags": tf.io.VarLenFeature(tf.string),
}


def save_function(name, function, *specs, module=None, attach=True):
    module = module or tf.Module()
    traced = tf.function(function, input_signature=specs)
    if attach:
        module.serve = traced
    tf.saved_model.save(module, str(OUTPUT_DIRECTORY / name / "1"), signatures=traced)


def save_v1(name, build, tags=("serve",)):
    with v1.Session(graph=tf.Graph()) as session:
        inputs, outputs = build()
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(OUTPUT_DIRECTORY / name / "1"))
        signature = v1.saved_model.predict_signature_def(inputs, outputs)
        builder.add_meta_graph_and_variables(session, list(tags), {"serving_default": signature})
        builder.save()
        if name == "tf1":
            x = random.random((3, 4), "float32")
            record_outputs(name, {"x": x}, session.run(outputs, {inputs["x"]: x}))


def record_outputs(name, inputs, outputs):
    np.savez(OUTPUT_DIRECTORY / f"{name}-in.npz", **inputs)
    np.savez(OUTPUT_DIRECTORY / f"{name}-out.npz", **outputs)


def save_image_model():
    layers = keras.layers
    pixels = keras.Input((8, 8, 3), name="image")
    hidden = layers.Flatten()(layers.Conv2D(2, 3)(pixels))
    model = keras.Model(pixels, layers.Dense(4, activation="softmax")(hidden))
    model.export(OUTPUT_DIRECTORY / "keras/1", verbose=False)
    images = (random.integers(0, 256, (2, 8, 8, 3)) / 255).astype("float32")
    record_outputs("keras", {"image": images}, {"output_0": model(images).numpy()})


def save_bert_like_model():
    module = tf.Module()
    module.table = tf.Variable(random.random((10, 4), "float32"))

    def encode(input_ids, attention_mask, token_type_ids):
        hidden = tf.gather(module.table, input_ids + token_type_ids)
        hidden *= tf.cast(attention_mask, tf.float32)[..., None]
        return {"hidden": hidden, "pooled": tf.reduce_sum(hidden, 1)}

    inputs = {
        "input_ids": np.array([[2, 3, 4], [3, 0, 0]], "int32"),  # "good film here", "film"
        "attention_mask": np.array([[1, 1, 1], [1, 0, 0]], "int32"),
        "token_type_ids": np.zeros((2, 3), "int32"),
    }
    save_function(
        "bert", encode, *(Spec([None, None], tf.int32, name) for name in inputs), module=module
    )
    record_outputs("bert", inputs, encode(**inputs))


def build_dense_v1():
    x = v1.placeholder(tf.float32, [None, 4])
    weights = v1.get_variable("w", initializer=random.random((4, 2), "float32"))
    return {"x": x}, {"y": tf.tanh(x @ weights)}


def make_v1_parser(parse):
    def build():
        examples, unrelated = v1.placeholder(tf.string, [None]), v1.placeholder(tf.string, [None])
        tf.io.parse_example(unrelated, {"decoy": FEATURES["age"]})
        return {"examples": examples}, {"age": parse(examples)}

    return build


def parse_with_old_op(examples):
    return tf.raw_ops.ParseExample(
        serialized=examples,
        names=[],
        sparse_keys=["tags"],
        dense_keys=["age", "n"],
        dense_defaults=[tf.constant([], tf.float32), tf.constant(7, tf.int64)],
        sparse_types=[tf.string],
        dense_shapes=[[], []],
    ).dense_values[0]


def parse_with_single_op(examples):
    return tf.raw_ops.ParseSingleExample(
        serialized=examples[0],
        dense_defaults=[tf.constant([], tf.float32), tf.constant(7, tf.int64)],
        num_sparse=1,
        sparse_keys=["tags"],
        dense_keys=["age", "n"],
        sparse_types=[tf.string],
        dense_shapes=[[], []],
    ).dense_values[0]


def parse_in_loop(examples):
    def parse_one(example):
        return tf.io.parse_single_example(example, FEATURES)["age"]

    return tf.map_fn(parse_one, examples, fn_output_signature=tf.float32)


def save_v2_parsers():
    module = tf.Module()
    module.fallback, captured = tf.Variable(2.0), tf.constant(3.0)
    features = FEATURES | {
        "clicks": tf.io.RaggedFeature(tf.int64),
        "held": tf.io.FixedLenFeature([], tf.float32, module.fallback),
        "captured": tf.io.FixedLenFeature([], tf.float32, captured),
    }
    inner = tf.function(lambda examples: tf.io.parse_example(examples, features)["age"])
    specs = Spec([None], tf.string, "key"), Spec([None], tf.string, "examples")
    save_function(
        "parse_v2", lambda key, examples: {"k": key, "age": inner(examples)}, *specs, module=module
    )
    save_function("parse_loop", lambda examples: {"age": parse_in_loop(examples)}, specs[1])


def save_composite_models():
    def compute_total(words, extra):
        sums = tf.reduce_sum(words, [1, 2]) + tf.sparse.reduce_sum(extra["counts"], 1)
        return {"total": sums + extra["bias"]}

    extra = {"counts": tf.SparseTensorSpec([None, 3]), "bias": Spec([None], name="bias")}
    save_function("composite", compute_total, tf.RaggedTensorSpec([None, None, None]), extra)
    ragged = tf.RaggedTensorSpec([None, None])
    save_function("unshown", lambda r: {"y": tf.reduce_sum(r, 1)}, ragged, attach=False)


def save_unservable_models():
    """Graphs that TensorFlow runs and TF Serving does not, also with the function unused."""
    spec = Spec([None, 4], name="x")
    parts = {
        "xla": tf.function(lambda x: x * 2, input_signature=[spec], jit_compile=True),
        "python": tf.function(
            lambda x: tf.py_function(abs, [x], tf.float32), input_signature=[spec]
        ),
    }

    def wrap_function(part):
        return lambda x: part(x)

    for name, part in parts.items():
        save_function(name, wrap_function(part), spec)
        module = tf.Module()
        module.unused = part
        save_function(f"{name}_unused", lambda x: x + 1, spec, module=module)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    tf.saved_model.save(model, str(OUTPUT_DIRECTORY / "keras_unsaved/1"))
    tf.saved_model.save(tf.Module(), str(OUTPUT_DIRECTORY / "no_signature/1"))


save_image_model()
save_unservable_models()
save_bert_like_model()
save_v2_parsers()
save_composite_models()
save_function(
    "five_tokens", lambda input_ids: {"y": input_ids}, Spec([None, 5], tf.int32, "input_ids")
)
save_v1("tf1", build_dense_v1)
save_v1("train_only", build_dense_v1, tags=["train"])
save_v1("parse_v1", make_v1_parser(lambda examples: tf.io.parse_example(examples, FEATURES)["age"]))
save_v1("parse_old", make_v1_parser(parse_with_old_op))
save_v1("parse_single", make_v1_parser(parse_with_single_op))
v1.disable_control_flow_v2()
save_v1("parse_loop_v1", make_v1_parser(parse_in_loop))
