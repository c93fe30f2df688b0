"""A Keras model with string and numeric inputs scores a table with missing values as in Python."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from inference_kit.client import payloads
from inference_kit.tools.local.tfs import run_tfs
from tests.calling import call_handler
from tests.tables import CSV, PARQUET

EXPORT = """
import sys, keras, numpy as np, tensorflow as tf

keras.utils.set_random_seed(0)
age, port = keras.Input((1,), name="age"), keras.Input((1,), name="port", dtype="string")
ports = keras.layers.StringLookup(vocabulary=["", "Q", "S"], output_mode="multi_hot")(port)
parts = [keras.ops.nan_to_num(age, nan=30.0) / 50, keras.ops.cast(ports, "float32")]
score = keras.layers.Dense(1)(keras.layers.Concatenate()(parts))
model = keras.Model({"age": age, "port": port}, score)
model.export(f"{sys.argv[1]}/titanic/1")
table = {"age": tf.constant([[22], [np.nan], [35]]), "port": tf.constant([["S"], ["Q"], [""]])}
np.save(f"{sys.argv[1]}/scores.npy", model(table))
"""


@pytest.mark.slow
def test_csv_parquet_and_a_frame_agree_with_keras(tmp_path):
    subprocess.run([sys.executable, "-c", EXPORT, tmp_path], check=True, capture_output=True)
    frame = pd.DataFrame({"name": list("abc"), "age": [22, None, 35], "port": ["S", "Q", None]})
    with run_tfs({"titanic": tmp_path / "titanic"}) as tfs:
        for request in (
            (frame.to_csv(), CSV),
            (frame.to_parquet(), PARQUET),
            payloads.encode_request(frame),
        ):
            scores = call_handler(tfs, "titanic", *request, missing="nan").predictions
            np.testing.assert_allclose(
                np.ravel(scores), np.load(tmp_path / "scores.npy").ravel(), 1e-5
            )
