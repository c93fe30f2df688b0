"""Registers the ops that official builds of TF Serving have beyond TensorFlow's own."""

import sys
from importlib import import_module
from importlib.util import find_spec

# ydf_tf succeeds Decision Forests and has the same ops, so only one of the two may be loaded.
_ALTERNATIVES = (("tensorflow_text",), ("ydf_tf", "tensorflow_decision_forests"))


def load_extra_ops() -> None:
    """Import TensorFlow Text and Decision Forests if they are installed."""
    for alternatives in _ALTERNATIVES:
        for name in filter(find_spec, alternatives):
            try:
                import_module(name)
                break
            except Exception as error:  # each release supports one TensorFlow version
                sys.stderr.write(f"{name} is installed and cannot be imported: {error}\n")
