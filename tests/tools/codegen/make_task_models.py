"""Exports the graphs that the templates are generated for: make_task_models.py DIRECTORY"""

import sys
from pathlib import Path

import keras
import tensorflow as tf

OUTPUT_DIRECTORY, v1 = Path(sys.argv[1]), tf.compat.v1
WEIGHTS = [[1.0, 2.0, 3.0], [0.0, 1.0, -1.0]]


def save_graph(name, function, shape, dtype="float32", input_names=("x",)):
    specs = [tf.TensorSpec(shape, dtype, input_name) for input_name in input_names]
    module = tf.Module()
    module.serve = tf.function(function, input_signature=specs, autograph=False)
    tf.saved_model.save(module, str(OUTPUT_DIRECTORY / name / "1"), signatures=module.serve)


# Classifiers, by their last operations.
HEADS = {
    "linear": lambda z: z + 1,
    "log_softmax": tf.nn.log_softmax,
    "temperature": lambda z: z / 2,
    "softmax": tf.nn.softmax,
    "sigmoid": tf.sigmoid,
    "nested": tf.function(lambda z: tf.reshape(tf.function(tf.nn.softmax)(z), [-1, 3])),
    "ensemble": lambda z: 0.5 * (tf.nn.softmax(z) + tf.nn.softmax(2 * z)),
    "manual_softmax": lambda z: tf.exp(z) / tf.reduce_sum(tf.exp(z), 1, keepdims=True),
    "one_logit": lambda z: z[:, :1],
}
for name, head in HEADS.items():
    save_graph(name, lambda x: {"y": head(x @ WEIGHTS)}, [None, 2])  # noqa: B023, traced at once
save_graph("misnamed", lambda x: {"logits": tf.nn.softmax(x @ WEIGHTS)}, [None, 2])
save_graph("two_classes", lambda x: {"y": tf.nn.softmax(x)}, [None, 2])
save_graph("multi_label", lambda x: {"y": tf.sigmoid(x)}, [None, 8])
for activation in ("linear", "softmax"):
    layers = [keras.Input((2,), name="x"), keras.layers.Dense(4, "sigmoid")]
    model = keras.Sequential([*layers, keras.layers.Dense(3, activation)])
    model.export(OUTPUT_DIRECTORY / f"keras_{activation}/1", verbose=False)
with v1.Session(graph=tf.Graph()) as session:
    x = v1.placeholder(tf.float32, [None, 2])
    y = x @ v1.get_variable("w", initializer=WEIGHTS) + v1.get_variable("b", [3])
    session.run(v1.global_variables_initializer())
    v1.saved_model.simple_save(session, str(OUTPUT_DIRECTORY / "tf1/1"), {"x": x}, {"y": y})


def save_text_graph(name, head, length=None):
    def serve(input_ids, attention_mask):
        return head(tf.one_hot(input_ids, 2) @ WEIGHTS)

    save_graph(name, serve, [None, length], "int64", ("input_ids", "attention_mask"))


save_text_graph("encoder", lambda z: {"last_hidden_state": z, "pooler_output": z[:, 0]})
save_text_graph("five_tokens", lambda z: {"last_hidden_state": z}, length=5)
save_text_graph("token_classifier", lambda z: {"logits": z})
save_text_graph("text_classifier", lambda z: {"logits": z[:, 0]})
save_text_graph("reranker", lambda z: {"logits": z[:, 0, :1]})
save_text_graph("span_extractor", lambda z: {"start_logits": z[..., 0], "end_logits": z[..., 1]})


def detect_objects(x):
    shapes = {
        "detection_boxes": [1, 3, 4],
        "detection_scores": [1, 3],
        "detection_classes": [1, 3],
        "num_detections": [1],
        "raw_detection_boxes": [1, 50, 4],
        "detection_multiclass_scores": [1, 3, 3],
    }
    return {name: tf.zeros(shape) for name, shape in shapes.items()}


def compute_logits(x):
    return tf.cast(x[..., :1], tf.float32) - 127


VARIABLE, FIXED = [1, None, None, 3], [None, 96, 128, 3]
save_graph("detector", detect_objects, VARIABLE, "uint8")
save_graph("fixed_detector", detect_objects, FIXED, "uint8")
save_graph("float_detector", detect_objects, FIXED)
save_graph("unnamed", lambda x: {"a": tf.zeros([1, 1]), "b": tf.zeros([1, 1, 4])}, FIXED, "uint8")
save_graph("image_encoder", lambda x: {"embeddings": x[:, 0, 0]}, [None, 8, 8, 3])
SEGMENTERS = {
    "class_scores": (lambda x: tf.concat([-compute_logits(x), compute_logits(x)], -1), VARIABLE),
    "class_ids": (lambda x: tf.cast(x[..., 0] > 127, tf.int32), FIXED),
    "probability": (lambda x: tf.sigmoid(compute_logits(x)), FIXED),
    "unbatched_logit": (compute_logits, [None, None, 3]),
    "channels_first": (lambda x: x[:, :2, ::2, ::2], [None, 3, 240, 240]),
}
for name, (head, shape) in SEGMENTERS.items():
    save_graph(name, lambda x: {"y": head(x)}, shape, "uint8")  # noqa: B023, traced at once

WAVEFORMS = {
    "samples": [None],
    "rows_samples": [None, None],
    "samples_channel": [None, 1],
    "row_samples_channel": [1, None, 1],
    "spectrogram": [None, 80, 300],
}
for name, shape in WAVEFORMS.items():
    save_graph(name, lambda x: {"count": tf.size(x), "peak": tf.reduce_max(x)}, shape)
save_graph("fixed_samples", lambda x: {"y": x}, [None, 8000])
save_graph(
    "frames",
    lambda x: {"scores": tf.nn.softmax(tf.reshape(x, [-1, 2])), "embeddings": tf.zeros([4, 8])},
    [None],
)
