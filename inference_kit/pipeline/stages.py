"""The stages of a request, in the order in which `handle_request` runs them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from inference_kit.errors import BadRequest, TooLarge, Unavailable
from inference_kit.pipeline import costs
from inference_kit.pipeline.batch import EMPTY, Batch, RequestRows, make_alignment_error
from inference_kit.pipeline.hooks import HookRunner, Hooks, get_row_types
from inference_kit.pipeline.plan import Plan, Route, get_plan
from inference_kit.pipeline.response import Response, encode_response
from inference_kit.runtime import budget, threads
from inference_kit.runtime.budget import run_stage
from inference_kit.runtime.scope import get_scope
from inference_kit.tensors import dense, fields, invalid_rows
from inference_kit.tensors.arrays import (
    Converted,
    convert_to_model_inputs,
    convert_to_script_inputs,
)
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.ndarrays import Arrays
from inference_kit.tensors.payload import RequestLayout, ResponseLayout, Source, select_rows
from inference_kit.tensors.signature import Signature, make_empty_arrays
from inference_kit.tfs.channels import ConnectionLost

MAX_BISECTION_CALLS = 2000
_MAX_ATTEMPTS = 4  # a request that crashes TF Serving must not do so until its deadline
_SINGLE_ROW = RequestRows(1, layout=ResponseLayout(row_count=1))


def handle_request(
    body: bytes, route: Route, hooks: Hooks | None, custom_attributes: str | None
) -> Response:
    if hooks is None and route.is_plain_json and (response := _handle_single_row(body, route)):
        return response
    source = run_stage(route.decode, body, route.options)
    plan = get_plan(route, source.signature_name)
    # Raises a 406 before the model is called.
    _ = route.response_types if hooks and hooks.postprocess else plan.output_response_types
    batch = run_stage(read_rows, source, plan.request_signature, route)
    del body, source

    script = HookRunner(hooks, custom_attributes, plan) if hooks else None
    if script and script.hooks.preprocess:
        batch = script.run_preprocess(convert_script_inputs(batch, plan.request_signature, route))
    batch, outputs = invoke_model(convert_inputs(batch, plan), plan)
    if script and script.hooks.postprocess:
        outputs = script.run_postprocess(batch, outputs)

    rows = batch.rows
    del batch, script  # frees the inputs before the response is allocated
    return encode_response(outputs, rows, route)


def _handle_single_row(body: bytes, route: Route) -> Response | None:
    """The fast path for `{"instances": [ROW]}` with numeric inputs. None if it does not apply."""
    if len(body) > dense.MAX_JSON_BYTES or (row := dense.parse_single_row(body)) is None:
        return None
    plan = get_plan(route, None)
    if not plan.has_dense_inputs or not (inputs := dense.convert_row(row, plan.signature)):
        return None
    _ = plan.output_response_types
    try:
        return encode_response(_call_model(inputs, plan), _SINGLE_ROW, route)
    except ConnectionLost as error:
        if plan.signature.is_stateless:
            return None  # the general path retries
        raise _make_connection_error(error) from None


def read_rows(source: Source, signature: Signature, route: Route) -> Batch:
    """Finish decoding with `signature`. Unparsable records are already marked in the payload."""
    payload = fields.add_passthrough_columns(
        fields.convert_pandas_layout(source.read_payload(signature)), route.options
    )
    if (record_count := payload.record_count) == 0 and not payload.line_statuses:
        raise BadRequest("The request has no rows: it is empty, or only a header. Send a row.")
    if payload.parameters:
        route.options.validate_parameters(payload.parameters)
    rows = RequestRows(
        record_count, payload.line_statuses or None, payload.passthrough_columns or EMPTY
    )
    return Batch(rows, payload, payload, payload.parameters or EMPTY)


def convert_script_inputs(batch: Batch, signature: Signature, route: Route) -> Batch:
    """Convert the decoded values to the arrays that a script receives."""
    batch, converted = _convert_rows(
        batch._replace(pending=batch.decoded), convert_to_script_inputs, signature, route
    )
    get_scope().record_stage("decode")
    return batch._replace(
        rows=batch.rows._replace(layout=batch.rows.layout or converted.response_layout),
        pictures={**converted.pictures, **batch.pictures},
        script_inputs=converted.arrays,
        script_form=(converted.request_layout, get_row_types(converted.arrays)),
    )


def convert_inputs(batch: Batch, plan: Plan) -> Batch:
    """Convert the pending values to the names, shapes and dtypes of the model's signature."""
    signature, route = plan.signature, plan.route
    converted = plan.has_dense_inputs and dense.convert_array(batch.pending, signature)
    if not converted:
        batch, converted = _convert_rows(batch, convert_to_model_inputs, signature, route)
    rows, decoded, pending, parameters, pictures, previous_inputs, inputs, form, state = batch
    layout = rows.layout or converted.response_layout
    if (
        layout.row_count != converted.response_layout.row_count
        and previous_inputs is None
        and rows.row_count is None
    ):
        layout = replace(layout, row_count=None)  # the script changed the number of rows
    rows = RequestRows(rows.record_count, rows.line_statuses, rows.passthrough_columns, layout)
    if converted.pictures:
        pictures = {**converted.pictures, **pictures}  # the first conversion saw the originals
    return Batch(
        rows, decoded, pending, parameters, pictures, converted.arrays, inputs, form, state
    )


def invoke_model(batch: Batch, plan: Plan) -> tuple[Batch, Arrays]:
    """Call the model. No other stage retries, and this one only if the signature is stateless."""
    for _ in range(_MAX_ATTEMPTS):
        try:
            batch, outputs = _predict_valid_rows(batch, plan)
        except ConnectionLost as error:
            cause = error
        else:
            return batch, outputs
        if not plan.signature.is_stateless:
            break
        plan = get_plan(plan.route, plan.signature.name)  # the port may have a new server
        batch = convert_inputs(batch, plan)
    raise _make_connection_error(cause)


def _make_connection_error(cause: ConnectionLost) -> Unavailable:
    return Unavailable(
        f"The connection to TF Serving was lost ({cause}). If this request crashes it, for "
        "example by exhausting memory, the endpoint's log says so."
    )


def _predict_valid_rows(batch: Batch, plan: Plan) -> tuple[Batch, Arrays]:
    assert batch.model_inputs is not None
    if (row_count := batch.rows.row_count) == 0:
        return batch, make_empty_arrays(plan.signature.outputs, plan.call.outputs)
    try:
        return batch, _call_model(batch.model_inputs, plan)
    except BadRequest as error:
        if not row_count or not plan.route.options.error_lines or isinstance(error, TooLarge):
            raise
        batch = _drop_rows_rejected_by_model(batch, plan, error)
    if batch.model_inputs is None or batch.rows.row_count == 0:
        return _predict_valid_rows(convert_inputs(batch, plan), plan)
    # One call with all valid rows, so that they get the outputs they would get without the others.
    return batch, _call_model(batch.model_inputs, plan)


def _call_model(inputs: Arrays, plan: Plan) -> Arrays:
    byte_count = costs.estimate_predict_bytes(plan, inputs)
    budget.reserve_memory(byte_count, "The model's inputs and outputs, with their copies,")
    try:
        outputs = plan.route.server.predict(plan.call, inputs)
    finally:
        budget.release_memory(byte_count)
    budget.reserve_memory(costs.get_output_bytes(outputs), "The model's outputs")
    return outputs


def _drop_rows_rejected_by_model(batch: Batch, plan: Plan, error: BadRequest) -> Batch:
    signature, row_count = plan.signature, batch.rows.row_count or 0
    if not signature.is_stateless:
        raise make_alignment_error(str(error), "the signature is not proven safe to call again")
    shared_names = signature.get_fixed_inputs(row_count)
    inputs = {name: a for name, a in (batch.model_inputs or {}).items() if name not in shared_names}
    if not signature.composites and {a.shape[:1] for a in inputs.values()} - {()} != {(row_count,)}:
        raise make_alignment_error(str(error), "the model's inputs do not have one entry per row")
    call_count = 0

    def predict_rows(indices: Array) -> None:
        nonlocal call_count
        if (call_count := call_count + 1) > MAX_BISECTION_CALLS:
            raise invalid_rows.SearchAborted(
                f"{error} It rejects too many rows to find each in {MAX_BISECTION_CALLS:,} calls. "
                "Send fewer rows, or reject them in preprocess with ik.request().reject."
            )
        if signature.composites:
            subset = convert_to_model_inputs(
                batch.pending.take_rows(indices, row_count), signature, plan.route.options
            )
            _call_model(subset.arrays, plan)
        else:
            _call_model(select_rows(batch.model_inputs, indices, row_count, shared_names), plan)

    if not (errors := invalid_rows.bisect_rows(np.arange(row_count), error, predict_rows)):
        raise error  # only the combination of rows is invalid
    return batch.drop_rows(errors, signature)


def _convert_rows(
    batch: Batch, convert: Callable[..., Converted], signature: Signature, route: Route
) -> tuple[Batch, Converted]:
    """Apply `convert` to the pending values. With error lines, drop the rows that it rejects."""
    options, row_count = route.options, batch.rows.row_count
    if row_count == 0:
        return batch, Converted(
            make_empty_arrays(signature.inputs), ResponseLayout(row_count=0), RequestLayout.RECORDS
        )
    reserved_bytes = budget.get_reserved_bytes()
    try:
        return batch, run_stage(convert, batch.pending, signature, options)
    except BadRequest as error:
        is_per_row = row_count and batch.pending.record_count == row_count
        if not options.error_lines or not is_per_row or isinstance(error, TooLarge):
            raise
        budget.release_memory(budget.get_reserved_bytes() - reserved_bytes)
        errors = threads.run_blocking(
            invalid_rows.find_invalid_records,
            batch.pending,
            partial(convert, signature=signature, options=options),
            partial(convert_to_model_inputs, signature=signature, options=options),
        )
        if not errors:
            raise
    return _convert_rows(run_stage(batch.drop_rows, errors, signature), convert, signature, route)
