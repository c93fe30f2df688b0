"""Calls a SavedModel in TensorFlow, in a child process that isolates its logs and memory."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from inference_kit.tensors.dtypes import Array
from inference_kit.tools.comparison import to_array
from inference_kit.tools.local.embedded.extra_ops import load_extra_ops

type Tensors = Mapping[str, Array]


def create_worker(should_start: bool) -> ProcessPoolExecutor:
    """Create the pool for `call_model`. With `should_start`, import TensorFlow in it now."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _silence_stderr)
    if should_start and find_spec("tensorflow"):
        pool.submit(_import_tensorflow)
    return pool


def call_model(
    pool: ProcessPoolExecutor, directory: Path, signature_name: str, inputs: Tensors
) -> Tensors | str:
    """Return the outputs, or an error message."""
    if not find_spec("tensorflow"):
        return "TensorFlow is not installed; inference-kit[local] installs it."
    try:
        return pool.submit(_call_in_worker, directory, signature_name, inputs).result()
    except BrokenProcessPool:
        return "The TensorFlow process was terminated, possibly for lack of memory."


@contextmanager
def open_saved_model(directory: Path) -> Iterator[Callable[[str, Tensors], Tensors]]:
    """Load a model in this process, as TF Serving does, and yield `call(signature, inputs)`."""
    import tensorflow as tf

    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], str(directory))

        def call_signature(signature_name: str, inputs: Tensors) -> Tensors:
            signature = meta_graph.signature_def[signature_name]
            outputs = session.run(
                {name: tensor.name for name, tensor in signature.outputs.items()},
                {signature.inputs[name].name: array for name, array in inputs.items()},
            )
            return {name: to_array(value) for name, value in outputs.items()}

        yield call_signature


def _call_in_worker(directory: Path, signature_name: str, inputs: Tensors) -> Tensors | str:
    try:
        _import_tensorflow()
        with open_saved_model(directory) as call_signature:
            return call_signature(signature_name, inputs)
    except Exception as error:  # most of TensorFlow's exceptions cannot be pickled
        return str(getattr(error, "message", error)).strip()[-400:]


def _silence_stderr() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _import_tensorflow() -> None:
    import tensorflow  # noqa: F401

    load_extra_ops()
