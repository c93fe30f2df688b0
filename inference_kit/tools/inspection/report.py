"""The `inspect` report of a signature: an example request, and warnings about the export."""

import json
import math
import re
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from inference_kit.errors import UsageError, format_names, format_value
from inference_kit.tensors import synthetic
from inference_kit.tensors.signature import DEFAULT_SIGNATURE, Signature, TensorSpec
from inference_kit.tools.archive.sample import get_declared_inputs
from inference_kit.tools.archive.script import Script, read_script
from inference_kit.tools.archive.sources import CODE, Source
from inference_kit.tools.codegen.render import SCRIPT_NAME, render_script
from inference_kit.tools.codegen.settings import ScriptSettings
from inference_kit.tools.codegen.tokens import get_token_field
from inference_kit.tools.signatures.describe import has_float_image_input

_URL = "http://127.0.0.1:8080"
_MAX_INLINE_VALUES = 64
_MIN_PLAUSIBLE_TOKENS = 16


def find_script(source: Source) -> Script:
    """Return the model's own script, or else the one that `generate` would write."""
    if source.code:
        return read_script(source.code.parent)
    with (
        tempfile.TemporaryDirectory(prefix="inference-kit-") as temporary_directory,
        suppress(UsageError),
    ):
        script = render_script(source.models, ScriptSettings(), source.root).files[SCRIPT_NAME]
        Path(temporary_directory, CODE).mkdir()
        Path(temporary_directory, CODE, SCRIPT_NAME).write_bytes(script)
        return read_script(Path(temporary_directory))
    return Script()


def build_signature_report(
    signature: Signature, client_options: Mapping[str, str], script: Script
) -> dict[str, Any]:
    """Return the tensors, a request and warnings. `client_options` select the signature."""
    declared = get_declared_inputs(script)  # request_inputs overrides the signature
    return {
        "method": signature.method,
        "inputs": {name: _describe_tensor(spec) for name, spec in signature.inputs.items()},
        "outputs": {name: _describe_tensor(spec) for name, spec in signature.outputs.items()},
        "example_input": signature.example_input,
        "features": {
            name: {"dtype": f.dtype.name, "shape": f.shape, "default": f.default}
            | {"required": f.required}
            for name, f in signature.features.items()
        },
        "composites": {
            name: {"kind": composite.kind, "parts": composite.parts, "shape": composite.shape}
            for name, composite in signature.composites.items()
        },
        "request": _build_file_request(script, client_options)
        or _build_example_request(
            Signature(signature.name, declared, {}) if declared else signature, client_options
        ),
        "warnings": list(_iter_signature_warnings(signature, script)),
    }


def iter_model_warnings(signatures: Mapping[str, Signature]) -> Iterator[str]:
    if not signatures:
        yield (
            "The model has no signature, so nothing can call it. Export it with "
            "model.export(PATH), or give tf.saved_model.save its signatures=."
        )
    elif len(signatures) > 1 and DEFAULT_SIGNATURE not in signatures:
        yield f"No signature is named {DEFAULT_SIGNATURE}: choose one with --signature."


def _describe_tensor(spec: TensorSpec) -> dict[str, Any]:
    return {"dtype": spec.dtype.name, "shape": spec.shape, "optional": spec.optional}


def _build_file_request(script: Script, client_options: Mapping[str, str]) -> dict[str, Any] | None:
    """Return a file request if the script takes only images or only audio, else None."""
    takes_audio = script.options.get("request_inputs") == {"audio": "bytes"}
    if not takes_audio and not script.options.get("separate_pictures"):
        return None
    return _build_python_request(
        f"open({'clip.wav' if takes_audio else 'photo.jpg'!r}, 'rb').read()", client_options
    )


def _build_python_request(data: str, client_options: Mapping[str, str]) -> dict[str, Any]:
    keywords = "".join(f", {key}={value!r}" for key, value in client_options.items())
    lines = ["import numpy as np"] * ("np." in data) + ["from inference_kit import Client"]
    return {"python": "\n".join([*lines, f"Client({_URL!r}{keywords}).predict({data})"])}


def _build_example_request(
    signature: Signature, client_options: Mapping[str, str]
) -> dict[str, Any] | None:
    """Return a curl command if the JSON body is short, else a Python call."""
    if any(spec.composite or not spec.dtype.is_supported for spec in signature.inputs.values()):
        return None
    derived_inputs = {
        *(part for composite in signature.composites.values() for part in composite.parts)
    }
    derived_inputs |= {signature.example_input or ""} if signature.features else set()
    dense_inputs = [
        s for s in signature.inputs.values() if s.name not in derived_inputs and not s.optional
    ]
    shapes = {spec.name: synthetic.resolve_shape(spec) for spec in dense_inputs}
    inputs = {name: [value] for name, value in synthetic.generate_features(signature).items()}
    inputs |= {
        name: synthetic.generate_nested_lists(composite, signature)
        for name, composite in signature.composites.items()
    }
    images = any(
        spec.dtype.is_string and synthetic.is_image_file_name(spec.name) for spec in dense_inputs
    )
    if not inputs and (images or sum(map(math.prod, shapes.values())) > _MAX_INLINE_VALUES):
        values = {spec.name: _format_expression(spec, shapes[spec.name]) for spec in dense_inputs}
        data = "{" + ", ".join(f"{name!r}: {value}" for name, value in values.items()) + "}"
        return _build_python_request(data, client_options)
    for spec in dense_inputs:
        inputs[spec.name] = synthetic.generate_values(
            spec.name, spec.dtype, shapes[spec.name]
        ).tolist()
    named = {"signature_name": client_options["signature"]} if "signature" in client_options else {}
    body = json.dumps(named | {"inputs": inputs}, default=_to_json_placeholder)
    argv = ["curl", f"{_URL}/invocations", "-H", "Content-Type: application/json"]
    if "model" in client_options:
        argv += [
            "-H",
            f"X-Amzn-SageMaker-Custom-Attributes: tfs-model-name={client_options['model']}",
        ]
    return {"curl": shlex.join([*argv, "-d", body]), "json": json.loads(body)}


def _to_json_placeholder(value: bytes | complex) -> Any:
    return {"b64": "YOUR IMAGE IN BASE64"} if isinstance(value, bytes) else value.real


def _format_expression(spec: TensorSpec, shape: tuple[int, ...]) -> str:
    if not spec.dtype.is_string:
        return f"np.ones({shape}, {spec.dtype.numpy.name!r})"
    value = (
        "open('photo.jpg', 'rb').read()" if synthetic.is_image_file_name(spec.name) else "'text'"
    )
    return f"np.array([{value}] * {math.prod(shape)}, object).reshape({shape})"


def _iter_signature_warnings(signature: Signature, script: Script) -> Iterator[str]:
    inputs = list(signature.inputs.values())
    for spec in inputs:
        tokens = spec.shape[1] if spec.shape and len(spec.shape) == 2 else -1
        if get_token_field(spec.name) == "ids" and 0 < tokens < _MIN_PLAUSIBLE_TOKENS:
            alone = ", and has no attention mask" if len(inputs) == 1 else ""
            yield (
                f"{spec} is frozen at {tokens} tokens{alone}: the export traced a dummy input. "
                "Export again with a tf.TensorSpec([None, None], tf.int32) for each input."
            )
    if fixed := [s for s in inputs if s.shape and len(s.shape) > 1 and s.shape[0] == 1]:
        yield f"{fixed[0]} takes one row a call. For several, export with None as its first size."
    if has_float_image_input(signature) and "pixels" not in script.options:
        yield "To send image files, say how pixels are scaled: generate or package with --pixels."
    for spec in inputs:
        if (
            spec.shape
            and len(spec.shape) == 4
            and spec.shape[1] == 3
            and not synthetic.is_image_tensor(spec)
        ):
            yield f"{spec} has its channels first, which many CPU kernels of TF Serving lack."
    for spec in (*inputs, *signature.outputs.values()):
        if spec.composite:
            yield (
                f"{format_value(spec.name)} is sparse or ragged under one name, which TF Serving "
                "can neither feed nor fetch. Export its parts (values with row splits, or "
                "indices, values and dense shape) as plain tensors, and send those."
            )
        elif not spec.dtype.is_supported:
            yield f"{spec} has a dtype that Predict does not support. Export it as numbers or text."
    if signature.example_input and not signature.features:
        yield (
            "The graph does not show the features of its Examples. Send serialized ones as "
            "application/x-tfexample, or features in the dtype that the model expects (1.0 or 1)."
        )
    yield from _warn_of_undeclared_composites(signature)


def _warn_of_undeclared_composites(signature: Signature) -> Iterator[str]:
    """Warn of inputs x, x_1, x_2... that look like the parts of a ragged or sparse tensor."""
    known = {part for composite in signature.composites.values() for part in composite.parts}
    for name in sorted(signature.inputs.keys() - known):
        parts = [p for p in signature.inputs if re.fullmatch(rf"{re.escape(name)}(_\d+)?", p)]
        last = signature.inputs[parts[-1]]
        is_index = last.dtype.name == "int64" and len(last.shape or ()) == 1
        if len(parts) > 1 and is_index and known.isdisjoint(parts):
            yield (
                f"{format_names(parts)} look like the parts of a ragged or sparse argument whose "
                "structure the export does not show. Send each by name: for ragged [[1, 2], [3]], "
                "values [1, 2, 3] then row splits [0, 2, 3]; for sparse, indices, values, then "
                "dense shape. Exporting the function as an attribute of the module shows it."
            )
