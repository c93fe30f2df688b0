"""Exports the models that the heavy requests go to. Usage: python models.py OUT_DIR"""

import sys

import tensorflow as tf


def predict_label(x):
    return {"label": tf.where(x[:, :1] > 5, "versicolor", "setosa")}


def predict_classes(x):
    return {"probabilities": tf.nn.softmax(x[:, :3])}


def classify_image(x):
    return {"probabilities": tf.reduce_mean(x, [1, 2, 3])[:, None] * tf.linspace(0.0, 1.0, 1000)}


def detect_objects(x):
    return {"scores": tf.reduce_mean(x, [1, 2, 3])[:, None] * tf.linspace(0.0, 1.0, 100)}


def encode_tokens(x):
    return {"vectors": tf.cast(x, tf.float32)[..., None] * tf.linspace(0.0, 1.0, 768)}


def parse_examples(x):
    features = {name: tf.io.FixedLenFeature([], tf.float32, 0.0) for name in "abcd"}
    features["tag"] = tf.io.FixedLenFeature([], tf.string, "")
    return {"y": tf.io.parse_example(x, features)["a"]}


def return_input(x):
    return {"y": tf.identity(x)}


MODELS = {
    "label": (predict_label, tf.float32, [None, 4]),
    "classes": (predict_classes, tf.float32, [None, 4]),
    "classifier": (classify_image, tf.float32, [None, 224, 224, 3]),
    "detector": (detect_objects, tf.float32, [None, None, None, 3]),
    "encoder": (encode_tokens, tf.int32, [None, None]),
    "examples": (parse_examples, tf.string, [None]),
    "numbers": (return_input, tf.float32, [None]),
    "pairs": (return_input, tf.float32, [None, 2]),
    "ids": (return_input, tf.int32, [None, None]),
    "text": (return_input, tf.string, [None]),
}

if __name__ == "__main__":
    for name, (function, dtype, shape) in MODELS.items():
        traced = tf.function(function, input_signature=[tf.TensorSpec(shape, dtype, "x")])
        tf.saved_model.save(tf.Module(), f"{sys.argv[1]}/{name}/1", traced.get_concrete_function())
