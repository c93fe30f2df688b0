"""Holds a request's current batch between a script's calls to the handler functions."""

import weakref
from typing import Any, Self

from inference_kit.container import invocation
from inference_kit.errors import BadRequest, get_http_status
from inference_kit.options import Options
from inference_kit.pipeline import stages
from inference_kit.pipeline.batch import Batch, RequestRows, make_alignment_error
from inference_kit.pipeline.hooks import merge_script_results
from inference_kit.pipeline.plan import Plan, Route, get_plan, get_route
from inference_kit.pipeline.request import Request, validate_state
from inference_kit.runtime.budget import run_stage
from inference_kit.runtime.scope import RequestScope, current_scope
from inference_kit.tensors.ndarrays import Arrays
from inference_kit.tensors.payload import Payload, Source
from inference_kit.tensors.signature import Signature

# The current scope while no handler runs, in a context where `finish_request` is sure to be called.
SUPERVISED = RequestScope()

_NO_SIGNATURE = Signature("", {}, {})
_NO_VALUES = Payload(None)


class Session:
    """A context manager that makes its scope current, and finishes the request on an exception."""

    def __init__(self, context: Any, options: Options, has_body: bool) -> None:
        self.context, self.options = context, options
        self.scope = invocation.create_scope(context, options)
        self.body: bytes | None = None
        self.batch: Batch | None = None
        self.script_has_rows = False  # in its own variables, from which no row can be dropped
        self.script_has_stale_rows = False
        self._has_body = has_body  # false if the script read the body itself
        self._is_finished = False
        self._source: Source | None = None
        self._error_lines: bool | None = None  # fixed once the body is decoded
        self._plan: Plan | None = None
        self._decoded_for: Signature | None = None
        outer = get_session()
        self._outer_scope: RequestScope | None = (
            outer._outer_scope if outer else current_scope.get()
        )
        proxy = weakref.proxy(self)  # a reference cycle would keep the tensors allocated
        self._view = Request(context.custom_attributes, lambda: (proxy.get_batch(), proxy._plan))
        self.scope.view, self.scope.session = self._view, self

    def get_route(self, options: Options) -> Route:
        # A script may write its own response, so rows are dropped only if that will be checked.
        headers = invocation.parse_headers(self.context)
        if self._error_lines is not None:
            headers = headers._replace(error_lines=self._error_lines)
        return get_route(
            headers,
            options,
            invocation.get_server(self.context),
            True,
            self._has_body and self._outer_scope is SUPERVISED,
        )

    def get_batch(self) -> Batch:
        """Return the current batch. The first call decodes the body for the default model."""
        if self.batch is None:
            if not self._has_body:
                return Batch(RequestRows(), _NO_VALUES, _NO_VALUES)
            route = self.get_route(self.options)
            source, signature = self._decode_body(route), self.options.request_signature
            if route.model_name is not None:
                self._plan = get_plan(route, source.signature_name)
                signature = self._plan.request_signature
            signature = signature or _NO_SIGNATURE
            self.batch = run_stage(stages.read_rows, source, signature, route)
            self._decoded_for = signature
        return self.batch

    def get_script_inputs(self) -> dict[str, Any]:
        if self._decoded_for is None:
            self.batch = None  # it holds only values that the script passed to `predict`
        if (batch := self.get_batch()).script_inputs is None:
            signature, route = self._decoded_for or _NO_SIGNATURE, self.get_route(self.options)
            batch = self._copy_state(batch, route)
            self._set_batch(batch := stages.convert_script_inputs(batch, signature, route))
        assert batch.script_inputs is not None
        return batch.script_inputs

    def convert_inputs(self, options: Options, values: Any, uses_body: bool = False) -> Plan:
        """Convert the script's `values`, or the body if they are None, for the selected model."""
        route = self.get_route(options)
        source = self._decode_body(route) if uses_body else self._source
        has_called_model = self.batch is not None and self.batch.model_inputs is not None
        # The body's "signature_name" does not apply to a second model.
        is_second_model = has_called_model and options.model not in (None, self.scope.model_name)
        self.scope.timeout = options.timeout or self.scope.timeout
        plan = get_plan(route, source.signature_name if source and not is_second_model else None)
        batch = self.batch or Batch(RequestRows(), _NO_VALUES, _NO_VALUES)
        if source and uses_body and values is None:
            if self._decoded_for != plan.request_signature:
                batch = self._decode_again(batch, source, plan)
            values = batch.decoded
        self._plan, self.batch = plan, self._copy_state(batch, route)
        self._set_batch(merge_script_results(self.batch, values, self._view, plan))
        self._set_batch(stages.convert_inputs(self.batch, plan))
        return plan

    def invoke_model(self, plan: Plan) -> Arrays:
        batch, outputs = stages.invoke_model(self.get_batch(), plan)
        self._set_batch(batch)
        self.script_has_rows = True
        return outputs

    def release_inputs(self) -> None:
        self._source = self.body = None
        self.batch = Batch(self.batch.rows if self.batch else RequestRows(), _NO_VALUES, _NO_VALUES)

    def close(self, status: int, response_bytes: int = 0) -> None:
        if not self._is_finished:
            self._is_finished = True
            invocation.close_scope(self.scope, self.options, status, response_bytes)
        self._exit_scope()

    def __enter__(self) -> Self:
        self.scope.view, self.scope.session = self._view, self
        current_scope.set(self.scope)
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            self.close(get_http_status(error))
        elif self._is_finished or not self._has_body:
            self._exit_scope()

    def _exit_scope(self) -> None:
        self.scope.view = self.scope.session = None
        if self.scope.reservation:
            self.scope.reservation.close()
        if current_scope.get() is self.scope:
            current_scope.set(self._outer_scope)

    def _decode_body(self, route: Route) -> Source:
        if self._source is None:
            self._source = run_stage(route.decode, self.body or b"", route.options)
            self.body, self._error_lines = None, route.options.error_lines
        return self._source

    def _decode_again(self, batch: Batch, source: Source, plan: Plan) -> Batch:
        """Decode the body for another signature. Rows that are in use must stay the same."""
        decoded = run_stage(stages.read_rows, source, plan.request_signature, plan.route)
        self._decoded_for = plan.request_signature
        if batch.model_inputs is None and not self.script_has_rows:
            return decoded
        old, new = (list(map(bool, b.rows.line_statuses or ())) for b in (batch, decoded))
        if old != new:
            raise BadRequest(batch.rows.first_error or "The models decode this body differently.")
        return batch._replace(decoded=decoded.decoded)

    def _copy_state(self, batch: Batch, route: Route) -> Batch:
        if route.options.error_lines and batch.rows.row_count:
            validate_state(self._view.state, batch.rows.row_count)
        return batch._replace(state=dict(self._view.state))

    def _set_batch(self, batch: Batch) -> None:
        if self.batch and self.batch.rows.record_count != batch.rows.record_count:
            # Only a hook can be called again, to tell a per-row sequence from a shared one.
            if keys := validate_state(self._view.state, self.batch.rows.record_count or 0):
                raise make_alignment_error(
                    batch.rows.first_error,
                    f"request().{keys[0]} may or may not be per row; use make_handler's hooks "
                    "for per-row values, and request().shared for others",
                )
            self.script_has_stale_rows = self.script_has_rows
        self.batch = batch


def get_session() -> Session | None:
    scope = current_scope.get()
    return scope.session if scope else None


def finish_request(status: int, response_bytes: int) -> None:
    """Finish a request whose script wrote its own response. Raise if rows were dropped from it."""
    if (session := get_session()) is None:
        return
    with session:
        if status == 200 and session.batch and (error := session.batch.rows.first_error):
            raise make_alignment_error(error, "the script does not respond through output_handler")
        session.close(status, response_bytes)
