"""TF Serving's REST format, for a script that has `input_handler` and `output_handler` only."""

import json
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from inference_kit.codecs.json import writing
from inference_kit.codecs.json.documents import (
    encode_json,
    encode_json_request,
    parse_json_response,
)
from inference_kit.errors import BadRequest, InternalError, UsageError, format_value
from inference_kit.options import get_cached_options
from inference_kit.pipeline import costs
from inference_kit.pipeline.batch import Batch
from inference_kit.pipeline.plan import Plan, get_model
from inference_kit.pipeline.response import convert_to_outputs, restore_request_axes
from inference_kit.runtime import budget
from inference_kit.runtime.log_lines import log
from inference_kit.tensors import nested
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.ndarrays import Arrays, get_row_count, make_object_array
from inference_kit.tensors.payload import ResponseLayout
from inference_kit.tensors.protos.messages import pb
from inference_kit.tensors.signature import Signature, TensorSpec

GRPC_IMPORT = "from inference_kit import handler"
_REST_DTYPES = {"float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint32"}
_REST_DTYPES |= {"uint64", "bool", "string"}


def encode_request(batch: Batch, plan: Plan, allows_row_format: bool) -> bytes:
    """Return the JSON for `batch.model_inputs`.

    TF Serving responds to "instances" with "predictions", which a script's own `output_handler`
    expects unless the caller sent "inputs".
    """
    _recommend_grpc()
    headers, signature, arrays = plan.route.headers, plan.signature, batch.model_inputs or {}
    if plan.call.model is not get_model(plan.route, headers.rest_model, headers.version):
        raise _make_unsupported_error("a model or version selected in the script")
    for spec in (*signature.inputs.values(), *signature.outputs.values()):
        if spec.dtype.name not in _REST_DTYPES:
            raise _make_unsupported_error(
                f"{spec.dtype.name} tensors, such as {format_value(spec.name)}"
            )
    byte_count = 3 * costs.estimate_predict_bytes(plan, arrays)
    budget.reserve_memory(byte_count, "The inputs and outputs, as JSON,")
    if headers.method != "predict":
        examples = [_parse_features(example) for example in arrays["inputs"].tolist()]
        document = {"signature_name": signature.name, "examples": examples}
        return json.dumps(document, default=writing.encode_b64_object).encode()
    if not arrays or not all(array.size for array in arrays.values()):
        raise _make_unsupported_error("empty inputs")
    arrays = {name: a.astype(signature.inputs[name].dtype.numpy) for name, a in arrays.items()}
    is_columnar = batch.rows.layout and batch.rows.layout.json_layout == "columns"
    if is_columnar or not allows_row_format or not _supports_row_format(arrays, signature):
        return encode_json_request(arrays, signature.name)
    prefix = b'{"signature_name":%b,"instances":[' % json.dumps(signature.name).encode()
    return budget.join_chunks(
        chain([prefix], writing.iterate_rows(arrays, b","), [b"]}"]), "The JSON request"
    )


def decode_response(response: Any, plan: Plan | None) -> tuple[Arrays, ResponseLayout | None]:
    """Return the outputs, and their layout if the script posted its own JSON (`plan` is None)."""
    if response.status_code != 200:  # images before 2.20 pass errors to output_handler
        error_type = BadRequest if response.status_code < 500 else InternalError
        raise error_type(f"TF Serving returned status {response.status_code}: {response.text}")
    # TF Serving writes the bytes of a string unescaped, even if they are not UTF-8.
    ((key, value),) = json.loads(response.content.decode(errors="surrogateescape")).items()
    if key == "results":
        return _decode_results(value), None
    if plan is None:
        layout = ResponseLayout("columns" if key == "outputs" else "rows")
        return convert_to_outputs(parse_json_response(response.content)), layout
    specs = plan.signature.outputs
    if len(specs) == 1:
        value = dict.fromkeys(specs, value)
    elif key == "predictions":
        value = {name: [row[name] for row in value] for name in specs}
    names = plan.call.outputs or specs
    return {name: _convert_output(value[name], specs[name]) for name in names}, None


def restore_response_axes(response: Any, plan: Plan, batch: Batch) -> None:
    """Rewrite `response` to what TF Serving returns for the inputs before they were reshaped."""
    layout = batch.rows.layout or ResponseLayout()
    is_reshaped = layout.squeeze_last_axis or layout.unbatched_shape is not None
    if is_reshaped and response.status_code == 200 and plan.route.headers.method == "predict":
        outputs = restore_request_axes(decode_response(response, plan)[0], layout)
        response._content = encode_json(outputs, layout)


def get_posted_body(response: Any) -> Any:
    return getattr(getattr(response, "request", None), "body", None)


def _supports_row_format(arrays: Arrays, signature: Signature) -> bool:
    """The row format needs a common first dimension in all inputs, and in all outputs."""
    shapes = [spec.shape for spec in signature.outputs.values() if spec.shape is not None]
    return (
        get_row_count(arrays) is not None
        and arrays.keys() == signature.inputs.keys()
        and () not in shapes
        and len({shape[0] for shape in shapes} - {-1}) < 2
    )


def _decode_results(results: list[Any]) -> Arrays:
    if not results or not isinstance(results[0], list):
        return {"outputs": np.array(results, np.float32)}
    pairs = np.array(results, object)
    return {"classes": pairs[..., 0], "scores": pairs[..., 1].astype(np.float32)}


def _convert_output(value: Any, spec: TensorSpec) -> Array:
    array = nested.convert_to_array(
        value, f"Output {format_value(spec.name)}", spec.dtype, None, get_cached_options({})
    )
    if not spec.dtype.is_string:
        return array.astype(spec.dtype.numpy)
    items = array.ravel().tolist()
    encoded = [s if isinstance(s, bytes) else s.encode(errors="surrogateescape") for s in items]
    return make_object_array(encoded, array.shape)


def _parse_features(example: bytes) -> dict[str, list[Any]]:
    """REST's classify and regress methods take features, not serialized Examples."""
    try:
        features = pb.Example.FromString(example).features.feature
    except DecodeError:
        raise BadRequest(f"{format_value(example)} is not a serialized tf.Example.") from None
    return {name: list(v.value) for name in features for _, v in features[name].ListFields()}


def _make_unsupported_error(description: str) -> UsageError:
    return UsageError(
        "A script with only input_handler and output_handler uses REST, which does not support "
        f"{description}. Switch to gRPC with `{GRPC_IMPORT}`, or `handler = make_handler(...)`."
    )


@cache
def _recommend_grpc() -> None:
    log.warning("This script calls TF Serving over REST. For gRPC, add: %s", GRPC_IMPORT)
