"""Loads a .keras or .h5 file with the major version of Keras that saved it."""

import json
import os
import re
import sys
import zipfile
from collections.abc import Collection, Iterator
from importlib import import_module
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import h5py
import numpy as np
import tensorflow as tf

from inference_kit.errors import UsageError, format_value
from inference_kit.tools.export.programs.keras_lambdas import wrap_function_loader

_TRUSTED_PACKAGES = ("keras", "tf_keras", "tensorflow", "builtins")
_CODE_CLASSES = ("Lambda", "__lambda__", "TorchModuleWrapper", "TFSMLayer")
_KERAS_2_IMPORT_NAMES = ("keras", "tensorflow.keras", "tensorflow.python.keras")


def load_model(path: str, trust_code: bool, custom_objects: str | None) -> Any:
    """Load the model at `path`, in float32 if it was saved with mixed precision."""
    version, config = _read_model_config(path)
    if match := re.search(r'"module": "(keras_hub|keras_nlp|keras_cv)', json.dumps(config)):
        raise UsageError(
            f"{path} is a model of {match[1]}, whose preprocessing is outside the graph. "
            'Export it with model.export("export/1"), and package that directory.'
        )
    is_keras_2 = version.startswith(("1.", "2."))
    keras = _import_keras_2() if is_keras_2 else import_module("keras")
    variables = _run_custom_objects_file(custom_objects) if custom_objects else {}
    callables = {name: value for name, value in variables.items() if callable(value)}
    if not trust_code and (description := next(_find_embedded_code(config, callables), None)):
        raise UsageError(
            f"{path} contains {description}, and loading it would run that code. If you trust the "
            "file, pass --trust-code to `package` or `export`."
        )
    utils: Any = import_module(
        "tf_keras.src.utils.generic_utils" if is_keras_2 else "keras.src.utils.python_utils"
    )
    lambda_globals = {"keras": keras, "np": np, "tf": tf} | variables
    utils.func_load = wrap_function_loader(utils.func_load, lambda_globals)
    _disable_mixed_precision(keras.mixed_precision.Policy)
    try:
        return keras.models.load_model(path, callables, compile=False, safe_mode=not trust_code)
    except Exception as error:  # Keras raises many types, and wraps the cause
        cause: BaseException = error
        while not isinstance(cause, UsageError) and (inner := cause.__cause__ or cause.__context__):
            cause = inner
        if isinstance(cause, UsageError):
            raise cause from None
        reason = (str(cause) or str(error)).split("Full object config")[0].strip()[:500]
        hint = (
            "If the model has custom layers or functions, pass the file that defines them to "
            "`package` or `export`: --custom-objects layers.py"
        )
        if not is_keras_2 and h5py.is_hdf5(path):
            hint += (
                "\nKeras 3 cannot load an .h5 file with operations outside layers, such as x / 255 "
                'or a mask. Save such a model with model.save("model.keras").'
            )
        raise UsageError(
            f"Keras {keras.__version__} cannot load {path}: {reason}\n{hint}"
        ) from None


def _read_model_config(path: str) -> tuple[str, Any]:
    """Return the Keras version and the model's config, without building the model."""
    try:
        if h5py.is_hdf5(path):  # Keras before 2.12 also wrote HDF5 under the suffix .keras
            with h5py.File(path, "r") as file:
                version, config = (file.attrs.get(key) for key in ("keras_version", "model_config"))
            if config is None:
                raise UsageError(
                    f"{path} contains weights and no model. Build the model, load the weights, "
                    'and save both with model.save("model.keras").'
                )
            version = version.decode() if isinstance(version, bytes) else str(version)
            return version, json.loads(config)
        with zipfile.ZipFile(path) as archive:
            metadata = json.loads(archive.read("metadata.json"))
            return metadata["keras_version"], json.loads(archive.read("config.json"))
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"{path} is corrupt or is not a Keras model ({error}). Save it again."
        ) from None


def _import_keras_2() -> Any:
    """Import tf_keras, and register its modules under every name that Keras 2 has had."""
    os.environ["TF_USE_LEGACY_KERAS"] = "1"  # for tf.compat.v1.keras and tf.initializers
    tf.keras = keras = import_module("tf_keras")
    for name in [name for name in sys.modules if name.startswith("keras.")]:
        del sys.modules[name]
    modules = dict(sys.modules)
    for package in ("tf_keras.src", "tf_keras"):  # public modules replace internal ones
        for name, module in modules.items():
            if f"{name}.".startswith(f"{package}."):
                suffix = name.removeprefix(package)
                sys.modules.update({alias + suffix: module for alias in _KERAS_2_IMPORT_NAMES})
    return keras


def _run_custom_objects_file(path: str) -> dict[str, Any]:
    """Import the file as a module, and return its global variables."""
    sys.path.insert(0, str(Path(path).parent))
    sys.modules["_custom_objects"] = module = ModuleType("_custom_objects")
    module.__file__, sys.dont_write_bytecode = path, True
    try:
        SourceFileLoader(module.__name__, path).exec_module(module)
    except Exception as error:
        raise UsageError(
            f"Cannot import --custom-objects {path}: {type(error).__name__}: {error}\nThe file can "
            "import TensorFlow, Keras, numpy and the modules in its directory."
        ) from None
    return vars(module)


def _find_embedded_code(config: Any, custom_names: Collection[str]) -> Iterator[str]:
    """Describe each object that would run code. Keras's safe mode does not cover .h5 files."""
    if isinstance(config, dict):
        class_name, module = config.get("class_name"), config.get("module")
        inner = config.get("config")
        if class_name in _CODE_CLASSES:
            name = inner.get("name", "") if isinstance(inner, dict) else ""
            yield f"the {class_name} layer {format_value(name)}"
        # Keras imports `module` only if neither a custom object nor a registered one matches.
        lookup_name = str(inner if class_name == "function" else config.get("registered_name"))
        is_custom = module == "__main__" or ">" in lookup_name or lookup_name in custom_names
        is_trusted = not module or str(module).split(".")[0] in _TRUSTED_PACKAGES
        if class_name and not (is_custom or is_trusted):
            yield f"{format_value(class_name)} from the module {format_value(module)}"
    if isinstance(config, dict | list):
        for value in config.values() if isinstance(config, dict) else config:
            yield from _find_embedded_code(value, custom_names)


def _disable_mixed_precision(policy_class: Any) -> None:
    """Make mixed_float16 and mixed_bfloat16 mean float32: most CPUs emulate 16-bit arithmetic."""
    parse_name = policy_class._parse_name
    policy_class._parse_name = lambda policy, name: parse_name(
        policy, "float32" if name.startswith("mixed_") else name
    )
