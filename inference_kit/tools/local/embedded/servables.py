"""Loaded SavedModels, each run in a session as TF Serving runs it."""

from collections.abc import Collection, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from grpc import StatusCode
from tensorflow.python.framework.c_api_util import tf_buffer

from inference_kit.tools.local.embedded.batching import Batching
from inference_kit.tools.local.embedded.status import StatusError
from inference_kit.tools.local.embedded.tensors import Array, format_dtype, to_array

DEFAULT_SIGNATURE = "serving_default"
# The time until the caller's deadline, at which the graph is cancelled. 0 means no deadline.
timeout_ms = ContextVar("timeout_ms", default=0)
_CODES = {code.value[0]: code for code in StatusCode}


class Servable:
    """One version of one model."""

    def __init__(
        self, name: str, version_directory: Path, config: Any, batching: Batching | None
    ) -> None:
        self.name, self.version = name, int(version_directory.name)
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        with self._session.graph.as_default():
            loaded = tf.compat.v1.saved_model.load(self._session, ["serve"], str(version_directory))
        self.signatures = {key: _copy_message(value) for key, value in loaded.signature_def.items()}
        self._batching = batching

    def predict(
        self, signature_name: str, inputs: Mapping[str, Array], output_filter: Sequence[str] = ()
    ) -> dict[str, Array]:
        signature = self.signatures.get(signature_name)
        if signature is None:
            raise StatusError(
                f'Serving signature key "{signature_name}" not found.',
                StatusCode.FAILED_PRECONDITION,
            )
        feeds = _build_feeds(signature, inputs)
        for index, alias in enumerate(output_filter):
            if alias not in signature.outputs:
                raise StatusError(
                    f"output tensor alias not found in signature: {alias} "
                    f"Outputs expected to be in the set {_format_set(signature.outputs)}."
                )
            if alias in output_filter[:index]:
                raise StatusError(f"duplicate output tensor alias: {alias}")
        aliases = list(output_filter or sorted(signature.outputs))
        fetched = self._run_graph(feeds, {signature.outputs[alias].name for alias in aliases})
        return {alias: fetched[signature.outputs[alias].name] for alias in aliases}

    def _run_graph(self, feeds: Mapping[str, Array], fetch_names: set[str]) -> dict[str, Array]:
        feed_names, fetches = tuple(sorted(feeds)), tuple(sorted(fetch_names))
        inputs = [feeds[name] for name in feed_names]
        try:
            call = partial(self._run_session, feed_names, fetches)
            self._check_dtypes(feed_names, inputs)
            outputs = self._batching.run_call(call, inputs) if self._batching else call(*inputs)
        except tf.errors.OpError as error:
            raise StatusError(error.message, _CODES[error.error_code]) from None
        except UnicodeDecodeError as error:
            # TensorFlow's Python loses the status of a message that quotes an input's bytes.
            raise StatusError(error.object.decode(errors="replace")) from None
        return dict(zip(fetches, outputs, strict=True))

    def _check_dtypes(self, feed_names: Sequence[str], inputs: Sequence[Array]) -> None:
        for index, (name, array) in enumerate(zip(feed_names, inputs, strict=True)):
            dtypes = self._session.graph.as_graph_element(name).dtype.base_dtype, array.dtype
            expected, actual = (format_dtype(tf.as_dtype(dtype).name) for dtype in dtypes)
            if expected != actual:
                raise StatusError(f"Expects arg[{index}] to be {expected} but {actual} is provided")

    def _run_session(
        self, feed_names: Sequence[str], fetches: Sequence[str], *inputs: Array
    ) -> list[Array]:
        """Session.run would check shapes and convert dtypes in Python; the server does not."""
        find = self._session.graph.as_graph_element
        feeds = {
            find(name)._as_tf_output(): array
            for name, array in zip(feed_names, inputs, strict=True)
        }
        fetch_tensors = [find(name)._as_tf_output() for name in fetches]
        timeout = tf.compat.v1.RunOptions(timeout_in_ms=timeout_ms.get())
        with tf_buffer(timeout.SerializeToString()) as options:
            outputs = self._session._call_tf_sessionrun(options, feeds, fetch_tensors, [], None)
        return list(map(_to_array, outputs))


class Servables:
    def __init__(self) -> None:
        self._models: dict[str, dict[int, Servable]] = {}

    def add_servable(self, servable: Servable) -> None:
        self._models.setdefault(servable.name, {})[servable.version] = servable

    def get_versions(self, name: str) -> Mapping[int, Servable]:
        return self._models.get(name, {})

    def find_servable(self, spec: Any) -> Servable:
        """Return the servable that the ModelSpec `spec` selects."""
        if not spec.name:
            raise StatusError("ModelSpec has no name specified.")
        if spec.HasField("version_label"):
            raise StatusError(f"Unrecognized servable version label: {spec.version_label}")
        versions = self.get_versions(spec.name)
        if spec.HasField("version"):
            version, description = (
                spec.version.value,
                f"Specific({spec.name}, {spec.version.value})",
            )
        else:
            version, description = max(versions, default=0), f"Latest({spec.name})"
        if version not in versions:
            raise StatusError(
                f"Servable not found for request: {description}", StatusCode.NOT_FOUND
            )
        return versions[version]


def _build_feeds(signature: Any, inputs: Mapping[str, Array]) -> dict[str, Array]:
    sent, declared = set(inputs), set(signature.inputs)
    if len(sent) > len(declared) or (len(sent) < len(declared) and not signature.defaults):
        raise StatusError(
            f"input size does not match signature: {len(sent)}!={len(declared)} "
            f"len({_format_set(sent)}) != len({_format_set(declared)}). "
            f"Sent extra: {_format_set(sent - declared)}. "
            f"Missing but required: {_format_set(declared - sent)}."
        )
    feeds = {}
    for alias, info in signature.inputs.items():
        if alias in inputs:
            feeds[info.name] = inputs[alias]
        elif alias in signature.defaults:
            feeds[info.name] = to_array(alias, signature.defaults[alias])
        else:
            raise StatusError(
                f"Signature input alias: {alias}(feed name: {info.name}) not found in request and "
                f"no default value provided. Inputs expected to be in the request "
                f"{_format_set(sent)}, or default input alias set: "
                f"{','.join(sorted(signature.defaults))}"
            )
    if sent - declared:
        raise StatusError(
            f"Inputs contains invalid name. Used request inputs: "
            f"{','.join(sorted(sent & declared))}, request input: {','.join(sorted(sent))}"
        )
    return feeds


def _to_array(value: Any) -> Array:
    return np.asarray(value, object if isinstance(value, bytes) else None)


def _copy_message(message: Any) -> Any:
    """Copy `message`, because a submessage keeps its parent graph in memory."""
    return type(message).FromString(message.SerializeToString())


def _format_set(names: Collection[str]) -> str:
    return "{" + ",".join(sorted(names)) + "}"
