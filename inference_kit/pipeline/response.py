"""The last stage: encodes outputs in the first accepted media type that can represent them."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from operator import not_
from typing import Any

import numpy as np

from inference_kit.codecs import media, parquet
from inference_kit.codecs.catalog import ENCODERS, Encoder, Outputs
from inference_kit.errors import BadRequest, InternalError, NotAcceptable, format_names
from inference_kit.pipeline.batch import RequestRows
from inference_kit.pipeline.plan import METHOD_OUTPUTS, Route
from inference_kit.runtime import budget, settings, threads
from inference_kit.runtime.scope import check_deadline
from inference_kit.tensors import nested
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.ndarrays import Arrays, get_row_count, make_object_array
from inference_kit.tensors.payload import LineStatus, ResponseLayout

Response = tuple[bytes, str]  # body and Content-Type
LineStatuses = Sequence[LineStatus | None]

_DEFAULT_OUTPUT_NAME = "outputs"
_CHUNK_LINES = 1 << 14


def encode_response(outputs: Outputs, rows: RequestRows, route: Route) -> Response:
    _, line_statuses, columns, layout = rows
    layout, method = layout or ResponseLayout(), route.headers.method
    is_method_result = method != "predict" and outputs and outputs.keys() <= METHOD_OUTPUTS[method]
    if is_method_result and not columns:
        layout = replace(layout, json_layout=method)
    media_types = route.response_types
    if line_statuses and rows.first_error:
        media_types = media_types[:1]  # the others may have no error lines
    if layout.squeeze_last_axis or layout.unbatched_shape is not None:
        outputs = restore_request_axes(outputs, layout)
    byte_count = 0
    for array in outputs.values():
        byte_count += array.nbytes
    run = threads.run_blocking if byte_count >= budget.LARGE_BODY_BYTES else budget.run_stage
    errors = []
    for media_type in media_types:
        try:
            return run(_encode_body, outputs, rows, layout, route, media_type), media_type
        except NotAcceptable as error:
            errors.append(error)
    raise errors[0]


def convert_to_outputs(result: Any) -> Arrays:
    """Convert a script's result to arrays by name. Non-tensor values become object arrays."""
    if result is None:
        raise InternalError("The script's outputs are None. Pass arrays or a JSON value.")
    named = result if isinstance(result, Mapping) else {_DEFAULT_OUTPUT_NAME: result}
    return {str(name): _convert_to_array(value) for name, value in named.items()}


def restore_request_axes(outputs: Outputs, layout: ResponseLayout) -> Outputs:
    """Invert the input reshapes, so that the shapes equal those of the default handler."""
    if layout.squeeze_last_axis:
        outputs = {
            name: array[..., 0] if array.ndim > 1 and array.shape[-1] == 1 else array
            for name, array in outputs.items()
        }
    if all(array.shape == layout.unbatched_shape for array in outputs.values()):
        outputs = {name: array[None] for name, array in outputs.items()}
    return outputs


def _convert_to_array(value: Any) -> Array:
    """Return a numeric array only if that changes no value's type."""
    if hasattr(value, "__array__"):
        return np.asarray(value)
    if nested.is_stackable(value):
        return np.stack(value)
    try:
        lengths, leaves, types = nested.flatten_lists(value, "")
    except BadRequest:
        return make_object_array(list(value))
    if any(len(set(sizes)) > 1 for sizes in lengths):
        return make_object_array(list(value))
    shape = tuple(sizes[0] for sizes in lengths)
    if len(types) < 2 and all(issubclass(t, int | float | np.number | np.bool_) for t in types):
        array = np.array(leaves)
        if int not in types or array.dtype.kind != "f":
            return array.reshape(shape)
    return make_object_array(leaves, shape)


def _encode_body(
    outputs: Outputs, rows: RequestRows, layout: ResponseLayout, route: Route, media_type: str
) -> bytes:
    encoder, (_, statuses, columns, _) = ENCODERS[media_type], rows
    if encoder.encode_status_line and rows.row_count != 0:
        outputs = _align_with_records(outputs, layout.row_count, media_type)
    if columns:
        outputs = _add_passthrough_columns(outputs, columns, statuses)
    if media_type == media.PARQUET and route.options.error_lines:
        return parquet.encode_with_errors(outputs, columns, statuses)
    if (
        media_type == media.CSV
        and settings.is_batch_job()
        and media.parse_media_type(route.headers.content_type).name == media.PARQUET
    ):
        # A Parquet request is a complete file, so its CSV response gets a header line.
        statuses = [LineStatus("header"), *(statuses or [None] * (get_row_count(outputs) or 0))]
        columns = {name: np.insert(column, 0, "") for name, column in columns.items()}
    if encoder.encode_status_line and statuses:
        chunks = _encode_lines(encoder, outputs, layout, columns, statuses)
        return budget.join_chunks(chunks, "The response")
    return encoder.encode(outputs, layout)


def _align_with_records(outputs: Outputs, record_count: int | None, media_type: str) -> Outputs:
    output_row_count = get_row_count(outputs)
    if output_row_count and record_count in (None, output_row_count):
        return outputs
    if outputs and record_count in (None, 1):  # all values belong to the single record
        return {name: a if a.shape[:1] == (1,) else a[None] for name, a in outputs.items()}
    shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in outputs.items())
    raise NotAcceptable(
        f"{media_type} needs a row of each output for each of the {record_count} records, but the "
        f"outputs are {shapes}. Use {media.JSON}, or select outputs with the attribute tfs-outputs."
    )


def _add_passthrough_columns(
    outputs: Outputs, columns: Mapping[str, Array], statuses: LineStatuses | None
) -> Outputs:
    if duplicates := columns.keys() & outputs.keys():
        raise BadRequest(
            f"keep names {format_names(duplicates)}, and so does an output. Keep another column."
        )
    if statuses:
        is_row = np.fromiter(map(not_, statuses), bool, len(statuses))
        columns = {name: column[is_row] for name, column in columns.items()}
    if get_row_count(combined := {**columns, **outputs}) is None:
        raise NotAcceptable(
            f"keep needs a row of each of {format_names(outputs)} for each record. Select the "
            "outputs that have one with the attribute tfs-outputs."
        )
    return combined


def _encode_lines(
    encoder: Encoder,
    outputs: Outputs,
    layout: ResponseLayout,
    columns: Mapping[str, Array],
    statuses: LineStatuses,
) -> Iterator[bytes]:
    """Yield chunks of lines: a prediction for each None in `statuses`, else the status's line."""
    assert encoder.encode_status_line and encoder.add_passthrough
    predictions = io.BytesIO(encoder.encode(outputs, layout) + b"\n" if None in statuses else b"")
    for start in range(0, len(statuses), _CHUNK_LINES):
        check_deadline("encode")
        chunk = statuses[start : start + _CHUNK_LINES]
        distinct = dict(zip(map(id, chunk), chunk, strict=True))  # lines share status objects
        encoded = {
            key: encoder.encode_status_line(s, outputs) + b"\n" for key, s in distinct.items() if s
        }
        lines = [encoded[id(status)] if status else predictions.readline() for status in chunk]
        for index, status in enumerate(chunk) if columns else ():
            if status and status.line_type == "error":
                cells = {name: column[start + index] for name, column in columns.items()}
                lines[index] = encoder.add_passthrough(lines[index], cells)
        if start + _CHUNK_LINES >= len(statuses):
            lines[-1] = lines[-1][:-1]
        yield b"".join(lines)
