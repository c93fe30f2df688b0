"""Models for tests beyond the conformance cases. Usage: python more_models.py OUT_DIR"""

import sys
from pathlib import Path

import tensorflow as tf
from make_models import Spec, echo


@tf.function(input_signature=[Spec([None], tf.float32, "x"), Spec([], tf.float32, "scale")])
def scaled(x, scale):
    return {"y": x * scale}


@tf.function(input_signature=[Spec([None], tf.float32, "x"), Spec([], tf.float32, "scale")])
def optional(x, scale=tf.constant(10.0)):  # noqa: B008
    return {"y": x * scale}


@tf.function(input_signature=[Spec([None], tf.float32, "x")])
def positive(x):
    tf.debugging.assert_positive(x)
    return {"y": x}


@tf.function(input_signature=[Spec([None], tf.int64, "x")])
def greedy(x):
    return {"y": tf.reduce_sum(tf.random.uniform(x))}


@tf.function(
    input_signature=[Spec([None, 2, 3, 3], tf.uint8, "photo"), Spec([None], tf.float32, "weight")]
)
def photo_and_weight(photo, weight):
    return {"y": tf.reduce_sum(tf.cast(photo, tf.float32), [1, 2, 3]) * weight}


def save_composite(path, spec, total):
    module = tf.Module()
    module.serve = tf.function(lambda rows: {"total": total(rows)}, input_signature=[spec])
    tf.saved_model.save(module, str(path), signatures=module.serve)


def save_half_plus_three(path):
    """Like the container's own test model: a TF1 graph whose signature states no shapes."""
    v1 = tf.compat.v1
    with v1.Session(graph=tf.Graph()) as session:
        x = v1.placeholder(tf.float32)
        signature = v1.saved_model.predict_signature_def({"x": x}, {"y": 0.5 * x + 3})
        signature.inputs["x"].ClearField("tensor_shape")
        builder = v1.saved_model.Builder(str(path))
        builder.add_meta_graph_and_variables(session, ["serve"], {"serving_default": signature})
        builder.save()


def save_regress_of_floats(path):
    """Like upstream's regress_x2_to_y3, and a regress over Examples whose dtype is mislabelled."""
    v1 = tf.compat.v1
    with v1.Session(graph=tf.Graph()) as session:
        x, examples = v1.placeholder(tf.float32, [None, 1]), v1.placeholder(tf.string)
        parsed = tf.io.parse_example(examples, {"x": tf.io.FixedLenFeature([1], tf.float32)})["x"]
        signatures = {}
        for name, input_tensor, value in (
            ("serving_default", x, x),
            ("mislabelled", examples, parsed),
        ):
            signature = v1.saved_model.predict_signature_def(
                {"inputs": input_tensor}, {"outputs": value + 3}
            )
            signature.method_name = "tensorflow/serving/regress"
            signature.inputs["inputs"].dtype = tf.float32.as_datatype_enum
            signatures[name] = signature
        builder = v1.saved_model.Builder(str(path))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()


def make_length_function(**features):
    @tf.function(input_signature=[Spec([None], tf.string, "examples")])
    def serve(examples):
        parsed = tf.io.parse_example(examples, features)
        return {"length": tf.strings.length(next(parsed[name] for name in features))}

    return serve


@tf.function(input_signature=[Spec([None], tf.float32, "x")])
def twelve_outputs(x):
    return {f"output_{n}": x + n for n in range(12)}


TEXT = tf.io.FixedLenFeature([], tf.string, "")
MODELS = {
    "optional_text": make_length_function(text=TEXT),
    "two_texts": make_length_function(title=TEXT, text=TEXT),
    "encoded_image": make_length_function(**{"image/encoded": TEXT, "image/format": TEXT}),
    "twelve_outputs": twelve_outputs,
    **{
        f"echo_{name}": echo(tf.as_dtype(name), [None, 2])
        for name in ("bfloat16", "uint16", "complex64", "complex128")
    },
    "echo_text": echo(tf.string, [None]),
    "echo_four_ids": echo(tf.int64, [None, 4]),
    "echo_square": echo(tf.float32, [None, 2, 2]),
    "echo_float_pixels": echo(tf.float32, [None, None, None, 3]),
    "scaled": scaled,
    "optional": optional,
    "positive": positive,
    "greedy": greedy,
    "photo_and_weight": photo_and_weight,
}

if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    for name, function in MODELS.items():
        tf.saved_model.save(tf.Module(), str(output_directory / name / "1"), signatures=function)
    for version in ("123", "124"):
        save_half_plus_three(output_directory / "half_plus_three" / version)
    save_regress_of_floats(output_directory / "regress_of_floats/1")
    save_composite(
        output_directory / "ragged/1",
        tf.RaggedTensorSpec([None, None], tf.float32),
        lambda rows: tf.reduce_sum(rows, 1),
    )
    save_composite(
        output_directory / "sparse/1",
        tf.SparseTensorSpec([None, None], tf.float32),
        lambda rows: tf.reduce_sum(tf.sparse.to_dense(rows), 1),
    )
