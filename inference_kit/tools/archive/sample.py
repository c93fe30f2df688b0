"""A valid request for an archive: the one stored by `package --sample`, or a synthetic one."""

import hashlib
import io
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from inference_kit.client.payloads import detect_content_type, dump_json
from inference_kit.codecs import media
from inference_kit.errors import UsageError, format_value
from inference_kit.tensors import synthetic
from inference_kit.tensors.dtypes import STRING, Array
from inference_kit.tensors.signature import (
    DEFAULT_SIGNATURE,
    Signature,
    TensorSpec,
    parse_tensor_specs,
)
from inference_kit.tfs.saved_model.layout import find_models, find_saved_models
from inference_kit.tfs.saved_model.reader import read_operation_names, read_signatures
from inference_kit.tfs.saved_model.records import hash_model_files
from inference_kit.tools.archive.script import Script, collect_string_literals, read_script
from inference_kit.tools.signatures import samples
from inference_kit.tools.targets import MANIFEST, read_manifest

DEFAULT_MODEL_VARIABLE = "SAGEMAKER_TFS_DEFAULT_MODEL_NAME"
STORED_SAMPLE_PREFIX = (
    "code/lib/inference-kit-sample"  # plus the file's suffix, which gives its content type
)
HASH_KEY = "sample_model_hash"  # in the manifest; 0.2.0 did not write it
STALE_SAMPLE_MESSAGE = (
    "The stored sample was recorded for other model files, and was dropped. If it still applies, "
    "pass it to `package --sample` again."
)

_IMAGE_OPERATIONS = {"DecodeImage", "DecodeJpeg", "DecodePng", "DecodeAndCropJpeg"}
_IMAGE_MODULES = {"PIL", "cv2", "imageio", "skimage"}
_AUDIO_MODULES = {"wave", "soundfile", "librosa", "miniaudio"}


@dataclass(frozen=True)
class Sample:
    body: bytes
    content_type: str
    version_directory: Path  # the SavedModel that serves the request
    model: str
    signature: Signature
    needs_model_name: bool = (
        False  # the archive has no default model: send `model` as tfs-model-name
    )
    file: Path | None = None  # None for a synthetic request
    inputs: dict[str, Array] | None = None  # the arrays in a synthetic body
    # The script or the graph parses the input in an unknown way, so a rejection proves nothing.
    may_be_invalid: bool = False


def build_sample_request(
    root: Path, env: Mapping[str, str] | None = None, file: Path | None = None, row_count: int = 2
) -> Sample:
    """Return a request for the archive at `root`: `file`, the stored one, or a synthetic one."""
    return next(build_sample_requests(root, env, file, row_count))


def build_sample_requests(
    root: Path, env: Mapping[str, str] | None = None, file: Path | None = None, row_count: int = 2
) -> Iterator[Sample]:
    """Yield one request for the default model, or one per model if there is no default."""
    models, script = find_models(root), read_script(root)
    default = (script.has_kit_handler and script.options.get("model")) or (env or {}).get(
        DEFAULT_MODEL_VARIABLE
    )
    needs_model_name = len(models) > 1 and not default
    if not models or (default and default not in models):
        raise UsageError(
            f"The archive has no model {format_value(default or 'at all')}. Run `check`."
        )
    if file and needs_model_name:
        raise UsageError(f"Specify the sample's model with --env {DEFAULT_MODEL_VARIABLE}=NAME.")
    file = file or (None if needs_model_name else _find_stored_sample(root))
    for model in [default] if default else models:
        versions = models[model]
        directory = versions.get(script.options.get("version", -1), versions[max(versions)])
        signatures = read_signatures(directory)
        if not signatures:
            raise UsageError(
                f"The model {format_value(model)} has no signature. Export it with one."
            )
        requested_name = script.options.get("signature") or DEFAULT_SIGNATURE
        signature = signatures.get(requested_name) or next(iter(signatures.values()))
        route = directory, model, signature, needs_model_name
        if file:
            body = file.read_bytes()
            yield Sample(body, detect_content_type(file, body), *route, file=file)
            continue
        inputs, is_guess = generate_sample_inputs(directory, signature, script, row_count)
        is_single = len(inputs) == 1 and (
            script.has_custom_request_schema or len(signature.inputs) == 1
        )
        document = {} if signature.name == requested_name else {"signature_name": signature.name}
        body = dump_json(
            {**document, "inputs": next(iter(inputs.values())) if is_single else inputs}
        )
        is_guess |= bool(script.names) and not script.uses_kit
        yield Sample(body, media.JSON, *route, inputs=inputs, may_be_invalid=is_guess)


def hash_models(version_directories: Iterable[Path]) -> str:
    digests = sorted(map(hash_model_files, version_directories))
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def is_sample_stale(code: Path, version_directories: Iterable[Path]) -> bool:
    """Whether the sample stored under `code` was recorded for other models than these."""
    recorded_hash = read_manifest(code / MANIFEST.removeprefix("code/")).get(HASH_KEY)
    return recorded_hash is not None and recorded_hash != hash_models(version_directories)


def _find_stored_sample(root: Path) -> Path | None:
    path = min(root.glob(f"{STORED_SAMPLE_PREFIX}*"), default=None)
    if path and is_sample_stale(root / "code", find_saved_models(root)):
        logging.getLogger(__name__).warning(STALE_SAMPLE_MESSAGE)
        return None
    return path


def convert_to_script_formats(sample: Sample, root: Path) -> Iterator[Sample]:
    """Yield a synthetic `sample` in each content type that a script without the kit mentions."""
    if sample.inputs is None or read_script(root).uses_kit:
        return
    array, *other_arrays = sample.inputs.values() or [np.array([], object)]
    is_single_numeric = not other_arrays and array.dtype != object and array.ndim
    for content_type in sorted(collect_string_literals(root / "code")):
        if content_type in (media.IMAGE, "image/jpeg"):
            yield replace(
                sample, body=samples.read_sample_jpeg(), content_type=content_type, inputs=None
            )
        elif content_type in (media.NPY, media.CSV) and is_single_numeric:
            buffer = io.BytesIO()
            if content_type == media.NPY:
                np.save(buffer, array)
            else:
                np.savetxt(buffer, array.reshape(len(array), -1), "%g", ",")
            yield replace(sample, body=buffer.getvalue(), content_type=content_type)


def generate_sample_inputs(
    version_directory: Path, signature: Signature, script: Script, row_count: int
) -> tuple[dict[str, Array], bool]:
    """Return arrays for `request_inputs` or else `signature`, and the value of Sample.is_guess."""
    if "request_inputs" in script.options:
        return _generate_declared_inputs(script, row_count)
    if script.options.get("separate_pictures"):
        name = next(iter(signature.inputs))
        return {name: np.full((row_count,), samples.read_sample_jpeg(), object)}, False
    image_file = _generate_image_file({**signature.inputs, **signature.features})
    inputs = synthetic.generate_synthetic_inputs(signature, row_count, image_file)
    operation_names = read_operation_names(version_directory)
    string_names = [
        name for name in inputs if inputs[name].dtype == object and name != signature.example_input
    ]
    decodes_image = not operation_names.isdisjoint(_IMAGE_OPERATIONS)
    if len(string_names) == 1 and (decodes_image or "DecodeWav" in operation_names):
        content = samples.read_sample_jpeg() if decodes_image else samples.generate_sample_wav()
        inputs[string_names[0]] = np.full(inputs[string_names[0]].shape, content, object)
    parses_strings = any(re.match("Decode|Parse|StringToNumber", name) for name in operation_names)
    return inputs, bool(string_names) and parses_strings


def get_declared_inputs(script: Script) -> dict[str, TensorSpec] | None:
    """Return the script's `request_inputs`, or None if they are absent or not literal."""
    declarations = script.options.get("request_inputs")
    if not isinstance(declarations, dict) or None in map(_get_dtype, declarations.values()):
        return None
    try:
        return (
            parse_tensor_specs({name: _restore_str(value) for name, value in declarations.items()})
            or None
        )
    except UsageError:
        return None


def _get_dtype(declaration: Any) -> Any:
    return declaration[0] if isinstance(declaration, tuple) and declaration else declaration


def _restore_str(declaration: Any) -> Any:
    """Convert the type names "str" and "bytes", as `Script` stores them, to the type `str`."""
    if _get_dtype(declaration) not in ("str", "bytes"):
        return declaration
    return (str, *declaration[1:]) if isinstance(declaration, tuple) else str


def _generate_declared_inputs(script: Script, row_count: int) -> tuple[dict[str, Array], bool]:
    specs = get_declared_inputs(script)
    if specs is None:
        return {"text": synthetic.generate_values("text", STRING, (row_count,))}, True
    inputs, is_guess, image_file = {}, False, _generate_image_file(specs)
    for name, spec in specs.items():
        shape = synthetic.resolve_shape(spec, row_count)
        inputs[name] = synthetic.generate_values(name, spec.dtype, shape, image_file)
        if _get_dtype(script.options["request_inputs"][name]) == "bytes":
            inputs[name], is_guess = np.full(shape, _generate_file(name, script), object), True
    return inputs, is_guess


def _generate_image_file(specs: Mapping[str, Any]) -> bytes | None:
    """Return a JPEG file if a string input in `specs` is named like an image."""
    string_names = (name for name, spec in specs.items() if spec.dtype.is_string)
    return (
        samples.read_sample_jpeg() if any(map(synthetic.is_image_file_name, string_names)) else None
    )


def _generate_file(input_name: str, script: Script) -> bytes:
    if re.search("audio|wav|sound|speech", input_name, re.I) or script.modules & _AUDIO_MODULES:
        return samples.generate_sample_wav()
    if synthetic.is_image_file_name(input_name) or script.modules & _IMAGE_MODULES:
        return samples.read_sample_jpeg()
    return b"some text"
