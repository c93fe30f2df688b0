"""Unit tests for an inference.py: runs it in this process, with a function as the model.

    model = Model(lambda x: {"y": 2 * x}, inputs={"x": ("float32", (-1, 2))})
    response = Endpoint("code/inference.py", model).invoke({"instances": [[1, 2]]})
    assert response.json == {"predictions": [[2, 4]]}

It needs no server and no TensorFlow.
"""

import io
import json
import re
import runpy
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import copy_context
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from inference_kit.client import payloads
from inference_kit.codecs import media
from inference_kit.container import session
from inference_kit.errors import (
    BadRequest,
    KitError,
    NotFound,
    UsageError,
    format_names,
    format_value,
)
from inference_kit.options import load_options
from inference_kit.runtime.scope import current_scope
from inference_kit.tensors.casting import cast_array
from inference_kit.tensors.dtypes import STRING, Array
from inference_kit.tensors.signature import (
    DEFAULT_SIGNATURE,
    Signature,
    get_natural_sort_key,
    parse_tensor_specs,
)
from inference_kit.tfs.saved_model.layout import GRAPH_FILE
from inference_kit.tfs.saved_model.reader import read_signatures

__all__ = ["Endpoint", "Model", "Reply"]

Handler = Callable[[Any, Any], tuple[Any, str]]


class Model:
    """A fake model: `function` takes each input as a keyword and returns the outputs by name.

    The signature comes from the export in `saved_model`, or from `inputs` and `outputs`, which
    have the format of `request_inputs`. A ValueError simulates a graph that rejects its inputs.
    """

    def __init__(
        self,
        function: Callable[..., Mapping[str, Any]],
        inputs: Mapping[str, Any] | None = None,
        outputs: Mapping[str, Any] | None = None,
        *,
        saved_model: str | PathLike[str] | None = None,
    ) -> None:
        self.function = function
        self.calls: list[dict[str, Array]] = []  # the inputs of each call
        self.signatures: Mapping[str, Signature]
        if saved_model is not None:
            versions = [path.parent for path in Path(saved_model).rglob(GRAPH_FILE)]
            if len({directory.parent for directory in versions}) != 1:
                raise UsageError(f"{saved_model} must hold one SavedModel, or versions of one.")
            latest_version = max(
                versions, key=lambda directory: get_natural_sort_key(directory.name)
            )
            self.signatures = read_signatures(latest_version)
        elif inputs is not None:
            specs = parse_tensor_specs(inputs), parse_tensor_specs(outputs or {})
            self.signatures = {
                DEFAULT_SIGNATURE: Signature(DEFAULT_SIGNATURE, *specs, is_stateless=True)
            }
        else:
            raise UsageError("Model needs a signature. Pass inputs= or saved_model=.")

    def _predict(self, signature: Signature, arrays: Mapping[str, Array]) -> dict[str, Array]:
        inputs = {name: a.astype(signature.inputs[name].dtype.numpy) for name, a in arrays.items()}
        self.calls.append(inputs)
        try:
            result = self.function(**{name: array.copy() for name, array in inputs.items()})
        except ValueError as error:
            raise BadRequest(f"The model rejected the request: {error}") from None
        if not isinstance(result, Mapping) or signature.outputs.keys() - result.keys():
            names = format_names(signature.outputs) if signature.outputs else "outputs by name"
            raise UsageError(f"The model's function must return a dict of {names}.")
        outputs = {
            name: np.asarray(result[name]) for name in sorted(result, key=get_natural_sort_key)
        }
        for name, array in outputs.items():
            if array.dtype.kind in "OSU":  # TF Serving returns bytes
                outputs[name] = cast_array(array, STRING, f"Output {format_value(name)}", False)
            elif name in signature.outputs:
                outputs[name] = array.astype(signature.outputs[name].dtype.numpy)
        return outputs


@dataclass(frozen=True)
class Reply:
    """The endpoint's response."""

    status: int
    body: bytes
    content_type: str = media.JSON

    @property
    def text(self) -> str:
        """The decoded body. Like `json` and `arrays`, it fails the test unless `status` is 200."""
        return self._get_successful_body().decode()

    @property
    def json(self) -> Any:
        return json.loads(self.text)

    @property
    def arrays(self) -> Any:
        """An array, or arrays by name, as `Client.predict` returns them."""
        return payloads.decode_response(self._get_successful_body(), self.content_type)

    @property
    def error(self) -> str | None:
        return None if self.status == 200 else str(json.loads(self.body)["error"])

    def _get_successful_body(self) -> bytes:
        if self.status != 200:
            raise AssertionError(f"The endpoint returned status {self.status}: {self.error}")
        return self.body


class Endpoint:
    """A script, as a path or as its `handler`, that calls one `Model` or several by name."""

    def __init__(
        self, script: str | PathLike[str] | Handler, model: Model | Mapping[str, Model]
    ) -> None:
        load_options.cache_clear()  # like a new container, read the environment again
        self._server = _FakeServer(model)
        self._isolate_imports: Callable[[], AbstractContextManager[None]] = nullcontext
        if callable(script):
            self._handler = script
            return
        path = Path(script, "inference.py") if Path(script).is_dir() else Path(script)
        self._isolate_imports = _ScriptImports(path.resolve().parent).activate
        with self._isolate_imports():
            namespace = runpy.run_path(str(path), run_name="inference")
        if "handler" not in namespace:
            raise UsageError(
                f"{path} defines no handler. The container joins input_handler and output_handler "
                "over REST, so test such a script with `inference-kit serve`."
            )
        self._handler = namespace["handler"]

    def invoke(
        self,
        body: Any,
        content_type: str | None = None,
        accept: str = media.JSON,
        attributes: str = "",
    ) -> Reply:
        """Send bytes or text unchanged, JSON values as JSON, and other values as `Client` does."""
        if not isinstance(body, bytes | str):
            try:
                body = json.dumps(body)
            except TypeError:  # it contains arrays or files
                body, default_content_type = payloads.encode_request(body)
                content_type = content_type or default_content_type
        data = body.encode() if isinstance(body, str) else body
        tfs_attributes = dict(re.findall(r"tfs-([a-z-]+)=([^,]+)", attributes))
        context = SimpleNamespace(
            model_name=tfs_attributes.get("model-name"),
            model_version=tfs_attributes.get("model-version"),
            method=tfs_attributes.get("method"),
            rest_uri=f"/v1/models/{self._server.model_names[0]}:predict",
            grpc_port=0,
            custom_attributes=attributes or None,
            request_content_type=content_type or media.JSON,
            accept_header=accept,
            content_length=len(data),
            server_override=self._server,
        )
        with self._isolate_imports():
            return copy_context().run(_call_handler, self._handler, io.BytesIO(data), context)


def _call_handler(handler: Handler, data: io.BytesIO, context: Any) -> Reply:
    current_scope.set(session.SUPERVISED)
    try:
        body, content_type = handler(data, context)
        session.finish_request(200, len(body))
    except KitError as error:
        return Reply(error.http_status, json.dumps({"error": error.message}).encode())
    return Reply(200, body.encode() if isinstance(body, str) else body, content_type)


class _FakeServer:
    """Replaces `tfs.server.Server`. A single model is served under any name."""

    def __init__(self, model: Model | Mapping[str, Model]) -> None:
        self._single_model = model if isinstance(model, Model) else None
        self._models = {"model": model} if isinstance(model, Model) else dict(model)
        self.model_names = list(self._models)

    def get_cached_model(self, name: str, version: int | None) -> Model:
        if model := self._single_model or self._models.get(name):
            return model
        raise NotFound(
            f"No model {format_value(name)} is loaded; the models are {format_names(self._models)}."
        )

    def predict(self, call: Any, inputs: Mapping[str, Array]) -> dict[str, Array]:
        outputs = call.model._predict(call.signature, inputs)
        return {name: outputs[name] for name in call.outputs or outputs}


class _ScriptImports:
    """The modules in one script's directory, whose names another script may use too."""

    _lock = threading.RLock()

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        paths = [path for path in directory.iterdir() if path.suffix == ".py" or path.is_dir()]
        self._names = {path.stem for path in paths} - {"inference_kit", *sys.stdlib_module_names}
        # A directory without __init__.py does not shadow an installed package.
        self._names -= {
            path.name
            for path in paths
            if path.is_dir() and path.name in sys.modules and not (path / "__init__.py").exists()
        }
        # Share the modules that the test has imported from this directory, so it can patch them.
        self._modules = {
            name: module
            for name, module in self._get_loaded_modules().items()
            if Path(getattr(module, "__file__", None) or "/").resolve().is_relative_to(directory)
        }

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Put the directory on `sys.path`, and its modules in `sys.modules`, temporarily."""
        with self._lock:
            shadowed = self._swap_modules(self._modules)
            sys.path.insert(0, str(self._directory))
            try:
                yield
            finally:
                sys.path.remove(str(self._directory))
                self._modules = self._swap_modules(shadowed)

    def _swap_modules(self, modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        removed = {name: sys.modules.pop(name) for name in self._get_loaded_modules()}
        sys.modules.update(modules)
        return removed

    def _get_loaded_modules(self) -> dict[str, ModuleType]:
        modules = list(sys.modules.items())
        return {name: module for name, module in modules if name.partition(".")[0] in self._names}
