"""Exports models that need more of a server than a graph. Usage: python make_models.py OUT_DIR"""

import sys
from pathlib import Path

import tensorflow as tf

v1 = tf.compat.v1


def build_table(words):
    index = tf.lookup.TextFileIndex
    lines = tf.lookup.TextFileInitializer(
        str(words), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
    )
    return tf.lookup.StaticHashTable(lines, -1)


def save_tf2(directory, words):
    module = tf.Module()
    module.table, module.offset = build_table(words), tf.Variable(10, dtype=tf.int64)
    serve = tf.function(
        lambda word: {"id": module.table.lookup(word) + module.offset},
        input_signature=[tf.TensorSpec([None], tf.string, "word")],
    )
    tf.saved_model.save(module, str(directory), signatures=serve)


def save_tf1(directory, words):
    """Its `offset` is optional."""
    with v1.Session(graph=tf.Graph()) as session:
        word, offset = v1.placeholder(tf.string, [None]), v1.placeholder(tf.int64, [])
        ids = build_table(words).lookup(word) * v1.get_variable(
            "one", initializer=tf.ones([], tf.int64)
        )
        session.run(v1.global_variables_initializer())
        signature = v1.saved_model.predict_signature_def(
            {"word": word, "offset": offset}, {"id": ids + offset}
        )
        signature.defaults["offset"].CopyFrom(tf.make_tensor_proto(10, tf.int64))
        builder = v1.saved_model.Builder(str(directory))
        builder.add_meta_graph_and_variables(
            session,
            ["serve"],
            {"serving_default": signature},
            assets_collection=v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
            main_op=v1.tables_initializer(),
        )
        builder.save()


@tf.function(input_signature=[tf.TensorSpec([], tf.string, "path")])
def touch_file(path):
    tf.io.write_file(path, "")
    return {"path": tf.identity(path)}


if __name__ == "__main__":
    out = Path(sys.argv[1])
    words = out / "words.txt"
    words.write_text("zero\none\ntwo\n")
    save_tf2(out / "lookup_tf2/1", words)
    save_tf1(out / "lookup_tf1/007", words)
    words.unlink()
    for name in ("bfloat16", "uint16", "complex64", "complex128"):
        spec = tf.TensorSpec([None], tf.as_dtype(name), "x")
        echo = tf.function(lambda x: {"y": tf.identity(x)}, input_signature=[spec])
        tf.saved_model.save(tf.Module(), str(out / f"echo_{name}/1"), signatures=echo)
    tf.saved_model.save(tf.Module(), str(out / "touch/1"), signatures=touch_file)
