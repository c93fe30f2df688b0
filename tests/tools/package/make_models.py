"""Exports models with newer operations, effects or batch normalization: make_models.py DIRECTORY"""

import sys
from pathlib import Path

import keras
import tensorflow as tf

OUTPUT_DIRECTORY = Path(sys.argv[1])
layers = keras.layers
keras.utils.set_random_seed(0)


def save_function(name, function, dtype, shape):
    module = tf.Module()
    module.serve = tf.function(lambda x: {"y": function(x)})
    signature = module.serve.get_concrete_function(tf.TensorSpec(shape, dtype, "x"))
    tf.saved_model.save(module, str(OUTPUT_DIRECTORY / name / "1"), signature)


def save_keras_model(name, *stack):
    path, specs = OUTPUT_DIRECTORY / name / "1", [tf.TensorSpec(stack[0].shape)]
    keras.Sequential(stack).export(path, verbose=False, input_signature=specs)


def call_batch_function(x, **attributes):
    function = tf.function(lambda x: x + 1).get_concrete_function(tf.TensorSpec([None]))
    function.add_to_graph()
    sizes = {"num_batch_threads": 1, "max_batch_size": 2, "batch_timeout_micros": 1}
    return tf.raw_ops.BatchFunction(
        in_tensors=[x], captured_tensors=[], f=function, Tout=[tf.float32], **sizes, **attributes
    )[0]


def get_list_item(x):
    handle = tf.raw_ops.TensorListFromTensor(tensor=x, element_shape=tf.constant([2]))
    return tf.raw_ops.TensorListGetItem(
        input_handle=handle,
        index=0,
        element_shape=tf.constant([2], tf.int64),
        element_dtype=tf.float32,
    )


save_function("webp", lambda x: tf.raw_ops.DecodeWebP(contents=x), tf.string, [])
save_function("jxl", lambda x: tf.raw_ops.DecodeJxl(contents=x), tf.string, [])
save_function("int64_list_shape", get_list_item, tf.float32, [None, 2])
save_function("default_attribute", call_batch_function, tf.float32, [None])
save_function(
    "new_attribute",
    lambda x: call_batch_function(x, num_warmup_batch_threads=2),
    tf.float32,
    [None],
)
save_function("weighted_sum", lambda x: x[:, 0] + 100 * x[:, 1], tf.float32, [None, 2])
save_function("reversed_sum", lambda x: x[:, 1] + 100 * x[:, 0], tf.float32, [None, 2])
save_keras_model("augmented", keras.Input((4, 4, 1)), layers.RandomRotation(0.5), layers.Flatten())
save_keras_model("stateful", keras.Input(batch_shape=(1, 2, 1)), layers.LSTM(1, stateful=True))
save_keras_model(
    "convolutional", keras.Input((4, 4, 1)), layers.Conv2D(2, 3), layers.BatchNormalization()
)
