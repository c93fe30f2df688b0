"""Converts a request's values to arrays: strictly for the model, or leniently for a script."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from inference_kit.errors import BadRequest, SchemaMismatchError, TooLarge, format_value
from inference_kit.images import Picture, convert_to_pixels, is_image_array
from inference_kit.options import Options
from inference_kit.runtime import budget
from inference_kit.tensors import composites, examples, fields, naming, nested, shapes
from inference_kit.tensors.casting import cast_array
from inference_kit.tensors.dtypes import DTYPES, STRING, Array
from inference_kit.tensors.ndarrays import (
    Arrays,
    count_json_values,
    get_row_count,
    make_object_array,
)
from inference_kit.tensors.payload import Payload, RequestLayout, ResponseLayout
from inference_kit.tensors.shapes import ReshapedArray
from inference_kit.tensors.signature import Signature, TensorSpec

ImageGeometry = dict[str, list[Picture]]


class Converted(NamedTuple):
    arrays: Arrays
    response_layout: ResponseLayout
    request_layout: RequestLayout  # the layout with which `arrays` can be converted again
    pictures: Mapping[str, list[Picture]] = MappingProxyType({})


def convert_to_model_inputs(payload: Payload, signature: Signature, options: Options) -> Converted:
    """Return arrays with the names, shapes and dtypes that `signature` declares."""
    named, form = fields.resolve_input_values(payload, signature, options, strict=True)
    if are_features := naming.are_features(named, form, signature):
        named, form = examples.serialize_features(named, form, signature), RequestLayout.RECORDS
    forms = dict.fromkeys(signature.inputs, form)
    for name, composite in signature.composites.items():
        if name in named and not named.keys() >= set(composite.parts):
            value = named.pop(name)
            named |= composites.convert_to_components(
                [value] if form is RequestLayout.INSTANCE else value, composite, signature
            )
            forms |= dict.fromkeys(composite.parts, RequestLayout.ARRAYS)
    naming.check_names(named, signature)
    reshaped, byte_count = {}, 0
    pictures: ImageGeometry = {}
    for name, value in named.items():
        spec = signature.inputs[name]
        array, array_form = _convert_value(value, spec, forms[name], options, pictures, False)
        byte_count += count_json_values(array.shape) * spec.dtype.numpy.itemsize
        options.check_bytes(byte_count, spec.label)
        budget.check_memory_limit(
            budget.INPUT_COPIES * byte_count, f"{spec.label}, with its copies,"
        )
        array, *reshapes = _reshape_or_pad(array, spec, array_form, options)
        if name == signature.example_input and not are_features:
            array = examples.wrap_in_examples(array, signature.features)
        array = cast_array(array, spec.dtype, spec.label, form is not RequestLayout.ARRAYS)
        reshaped[name] = ReshapedArray(array, *reshapes)  # type: ignore[arg-type]
    return _build_result(reshaped, payload, form, pictures, has_rows=not signature.composites)


def convert_to_script_inputs(payload: Payload, signature: Signature, options: Options) -> Converted:
    """Return writable arrays. Values that do not match `signature` keep their shape and dtype."""
    if options.request_inputs:
        return _convert_to_request_inputs(payload, signature, options)
    named, form = fields.resolve_input_values(payload, signature, options, strict=False)
    are_features = naming.are_features(named, form, signature)
    reshaped = {}
    pictures: ImageGeometry = {}
    for name, value in named.items():
        if are_features or name in signature.composites:
            rows = [value] if form is RequestLayout.INSTANCE else value
            reshaped[name] = ReshapedArray(_convert_ragged_rows(rows, name, options))
            continue
        # A file that belongs to no input is decoded as an image.
        dtype = (
            DTYPES["uint8"]
            if name == naming.DEFAULT_INPUT_NAME and form is RequestLayout.ARRAYS
            else STRING
        )
        spec = signature.inputs.get(name) or TensorSpec(name, dtype, None)
        try:
            array, array_form = _convert_value(value, spec, form, options, pictures, True)
        except BadRequest:
            naming.match_input_names(
                payload, signature, strict=True
            )  # missing names are the likelier cause
            raise
        is_text, shaped = array.dtype.kind in "OSU", None
        if (
            form is not RequestLayout.ARRAYS
            and array.dtype == np.int64
            and spec.dtype.numpy.kind == "f"
        ):
            array = array.astype(np.float64)  # so that "8" and "8.5" have the same dtype
        if name in signature.inputs and is_text == spec.dtype.is_string:
            shaped = shapes.reshape_to_declared(array, spec.shape, array_form)
        is_instance = array_form is RequestLayout.INSTANCE and not (is_text and array.ndim)
        reshaped[name] = shaped or ReshapedArray(array[None] if is_instance else array)
    reshaped = {name: s._replace(array=make_writable(s.array)) for name, s in reshaped.items()}
    return _build_result(reshaped, payload, form, pictures)


def make_writable(array: Array) -> Array:
    """Return `array`, or a copy if it is a read-only or unaligned view of a buffer."""
    if (flags := array.flags).writeable and flags.aligned:
        return array
    budget.reserve_memory(array.nbytes, "The script's copy of an array")
    return array.copy()


def _build_result(
    reshaped: Mapping[str, ReshapedArray],
    payload: Payload,
    form: RequestLayout,
    pictures: ImageGeometry,
    has_rows: bool = True,
) -> Converted:
    arrays = {name: shaped.array for name, shaped in reshaped.items()}
    _, is_squeezed, unbatched_shape = (
        next(iter(reshaped.values())) if len(reshaped) == 1 else (None, False, None)
    )
    count = payload.record_count
    if unbatched_shape is not None:
        count = 1
    elif has_rows and payload.layout is not RequestLayout.RECORDS:
        count = get_row_count({name: array for name, array in arrays.items() if array.ndim})
    json_layout = "columns" if payload.layout is RequestLayout.COLUMNS else "rows"
    layout = ResponseLayout(json_layout, count, is_squeezed, unbatched_shape)
    return Converted(
        arrays, layout, RequestLayout.COLUMNS if form is RequestLayout.INSTANCE else form, pictures
    )


def _convert_to_request_inputs(
    payload: Payload, signature: Signature, options: Options
) -> Converted:
    """Validate the values against `signature`, which was built from `request_inputs`."""
    named, form = fields.resolve_input_values(payload, signature, options, strict=True)
    naming.check_names(named, signature)
    declared = options.request_inputs or {}
    arrays = {}
    pictures: ImageGeometry = {}
    for name, value in named.items():
        spec = signature.inputs[name]
        array, array_form = _convert_value(value, spec, form, options, pictures, True)
        array = _reshape_or_pad(array, spec, array_form, options).array
        validated = cast_array(array, spec.dtype, spec.label, form is not RequestLayout.ARRAYS)
        # Text stays str, because tokenizers do not accept bytes.
        arrays[name] = (array if spec.dtype.is_string else validated).astype(spec.dtype.numpy)
        if declared[name] in (str, str | None) and bytes in map(type, arrays[name]):
            arrays[name] = _decode_utf8(validated, spec)
    columns = {name: a for name, a in arrays.items() if not isinstance(declared[name], tuple)}
    reshaped = {
        name: ReshapedArray(a) for name, a in (arrays | _broadcast_columns(columns)).items()
    }
    return _build_result(reshaped, payload, RequestLayout.ARRAYS, pictures)


def _decode_utf8(values: Array, spec: TensorSpec) -> Array:
    try:
        return make_object_array([value.decode() for value in values.tolist()])
    except UnicodeDecodeError:
        raise BadRequest(f"{spec.label} takes text, and got bytes that are not UTF-8.") from None


def _broadcast_columns(columns: Arrays) -> Arrays:
    """Repeat each single value for all rows, such as one query for several passages."""
    lengths = {len(column) for column in columns.values()} - {1}
    if len(lengths) > 1:
        actual = " and ".join(
            f"{len(column)} of {format_value(name)}" for name, column in columns.items()
        )
        raise BadRequest(f"The request has {actual}. Send as many of each, or one for all rows.")
    count = max(lengths, default=1)
    return {name: column.repeat(count) for name, column in columns.items() if len(column) != count}


def _convert_value(
    value: Any,
    spec: TensorSpec,
    form: RequestLayout,
    options: Options,
    pictures: ImageGeometry,
    is_for_script: bool,
) -> tuple[Array, RequestLayout]:
    """Convert one input's value. Image files for a numeric input are decoded into `pictures`."""
    if spec.composite and not is_for_script:
        raise BadRequest(
            f"{spec.label} is sparse or ragged under one name, which TF Serving cannot feed. "
            "Export a signature that takes its components as dense tensors."
        )
    array = nested.convert_to_array(
        value, spec.label, spec.dtype, _get_pad_value(spec, options), options
    )
    if is_image_array(array, spec, options):
        array, pictures[spec.name] = convert_to_pixels(array, spec, options, is_for_script)
        return array, RequestLayout.ARRAYS
    if array.dtype.kind not in "OS" or not array.size or spec.dtype.is_string:
        return array, form
    files = array.ravel().tolist()
    is_text = not isinstance(files[0], bytes)
    if is_text and len(spec.shape or ()) < 3:  # text is base64 only for an image-shaped input
        return array, form
    try:
        array, pictures[spec.name] = convert_to_pixels(files, spec, options, is_for_script)
    except BadRequest as error:
        if not (is_text and is_for_script) or isinstance(error, TooLarge):
            raise
        return array, form  # the script receives the text
    return array, RequestLayout.ARRAYS


def _convert_ragged_rows(rows: Any, name: str, options: Options) -> Array:
    """Return a dense array if the rows have one shape, or else an object array of the rows."""
    try:
        return nested.convert_to_array(rows, name, None, None, options)
    except TooLarge:
        raise
    except BadRequest:
        return make_object_array(list(rows))


def _reshape_or_pad(
    array: Array, spec: TensorSpec, form: RequestLayout, options: Options
) -> ReshapedArray:
    if shaped := shapes.reshape_to_declared(array, spec.shape, form):
        return shaped
    if (padded := _pad_rows(array, spec, form, options)) is not None:
        return ReshapedArray(padded)
    if options.loose_shapes:
        return ReshapedArray(array[None] if form is RequestLayout.INSTANCE else array)
    raise SchemaMismatchError(
        f"{spec.label} cannot take shape {list(array.shape)}. Send the declared shape, or, if the "
        "graph accepts other shapes, package with --loose-shapes (loose_shapes=True)."
    )


def _get_pad_value(spec: TensorSpec, options: Options) -> Any:
    value = options.pad_value
    return value.get(spec.name) if value is not None and isinstance(value, Mapping) else value


def _pad_rows(
    array: Array, spec: TensorSpec, form: RequestLayout, options: Options
) -> Array | None:
    """Pad rows to the declared length. Return None without `pad_value`, or if they are longer."""
    declared, pad_value = spec.shape or (), _get_pad_value(spec, options)
    if array.ndim == len(declared) - 1:
        array = array[:, None] if form is RequestLayout.RECORDS and array.ndim else array[None]
    if pad_value is None or array.ndim != len(declared) or array.ndim < 2:
        return None
    shape = (len(array), *map(max, array.shape[1:], declared[1:]))
    if not shapes.matches_shape(shape, declared):
        return None
    padded = nested.make_padded_array(shape, array, pad_value, spec.label, options)
    padded[tuple(map(slice, array.shape))] = array
    return padded
