"""`input_handler`, `predict` and `output_handler`: the stages, called one by one by a script."""

import io
import json
from collections.abc import Iterator, Mapping, MutableMapping
from functools import cached_property
from typing import Any, Unpack

import numpy as np

from inference_kit.codecs.json.documents import encode_json
from inference_kit.container import rest
from inference_kit.container.invocation import read_body
from inference_kit.container.session import Session, get_session
from inference_kit.errors import BadRequest
from inference_kit.options import OptionKeywords, Options, get_cached_options
from inference_kit.pipeline.batch import RequestRows, make_alignment_error
from inference_kit.pipeline.plan import Plan
from inference_kit.pipeline.response import (
    Response,
    convert_to_outputs,
    encode_response,
    restore_request_axes,
)
from inference_kit.tensors.arrays import make_writable
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.ndarrays import get_row_count
from inference_kit.tensors.payload import ResponseLayout


class Inputs(MutableMapping[str, Any]):
    """The result of `input_handler`: arrays by name, decoded on first use.

    Decoding is lazy so that `predict` can select the model whose signature types the values. If
    a script has no `handler`, the container passes this object to `requests.post`, which reads it
    as a file of TF Serving's JSON.
    """

    def __init__(self, session: Session, keywords: Mapping[str, Any]) -> None:
        self.session, self.keywords = session, keywords
        self.rest_plan: Plan | None = None
        self.allows_row_format = True
        self._was_read = False

    def convert_values(self, options: Options) -> Plan:
        """Convert the arrays as the script left them or, if it read none, the decoded values."""
        values = dict(self.session.get_script_inputs()) if self._was_read else None
        return self.session.convert_inputs(options, values, uses_body=True)

    def _read_arrays(self) -> dict[str, Any]:
        self._was_read = self.session.script_has_rows = True
        with self.session:
            return self.session.get_script_inputs()

    def __getitem__(self, name: str) -> Any:
        return self._read_arrays()[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._read_arrays()[name] = value

    def __delitem__(self, name: str) -> None:
        del self._read_arrays()[name]

    def __iter__(self) -> Iterator[str]:
        with self.session:
            return iter(self.session.get_script_inputs())

    def __len__(self) -> int:
        try:
            return len(self.session.get_script_inputs())
        except BadRequest:  # the values may still convert for the model; iteration raises
            return 0

    def __bool__(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return self._rest_body.read(size)

    def tell(self) -> int:
        # requests sends len(body) - body.tell() as the Content-Length, and __len__ counts names.
        return len(self) + self._rest_body.tell() - len(self._rest_body.getvalue())

    @cached_property
    def _rest_body(self) -> io.BytesIO:
        with self.session as session:
            self.rest_plan = self.convert_values(session.options)
            body = rest.encode_request(session.get_batch(), self.rest_plan, self.allows_row_format)
            return io.BytesIO(body)


class Outputs(dict[str, Array]):
    """The result of `predict`: arrays by name.

    It also has the attributes of TF Serving's REST response, for a script's own `output_handler`.
    """

    session: Session
    layout: ResponseLayout
    status_code = 200

    @property
    def content(self) -> bytes:
        return encode_json(restore_request_axes(self, self.layout), self.layout)

    @property
    def text(self) -> str:
        return self.content.decode()

    def json(self) -> Any:
        return json.loads(self.content)


def input_handler(data: Any, context: Any, **keywords: Unpack[OptionKeywords]) -> Inputs:
    """Return the request's arrays by name."""
    with Session(context, get_cached_options(keywords), has_body=True) as session:
        session.body = read_body(data, context, session.options, session.scope)
    return Inputs(session, keywords)


def predict(inputs: Any, context: Any, **keywords: Unpack[OptionKeywords]) -> Outputs:
    """Return the model's outputs for an array, a dict of arrays or `input_handler`'s result."""
    is_request = isinstance(inputs, Inputs)
    options = get_cached_options({**inputs.keywords, **keywords} if is_request else keywords)
    with _find_session(inputs, context, options) as session:
        session.scope.record_stage("hook")
        plan = (
            inputs.convert_values(options)
            if is_request
            else session.convert_inputs(options, inputs)
        )
        arrays = session.invoke_model(plan)
        outputs = Outputs({name: make_writable(array) for name, array in arrays.items()})
        outputs.session, outputs.layout = (
            session,
            session.get_batch().rows.layout or ResponseLayout(),
        )
    return outputs


def output_handler(outputs: Any, context: Any) -> Response:
    """Return the body and Content-Type for arrays, a JSON value or TF Serving's REST response."""
    is_rest_response = hasattr(outputs, "status_code") and not isinstance(outputs, Outputs)
    origin = rest.get_posted_body(outputs) if is_rest_response else outputs
    with _find_session(origin, context) as session:
        rows = session.batch.rows if session.batch else RequestRows()
        if is_rest_response:
            session.scope.record_stage("tfs")
            outputs, layout = rest.decode_response(outputs, getattr(origin, "rest_plan", None))
            rows = rows._replace(layout=layout or rows.layout)
        session.scope.record_stage("hook")
        arrays = convert_to_outputs(outputs)
        if session.script_has_stale_rows:
            # Arrays of the old length fail to broadcast, but `zip` would misalign lists silently.
            values = outputs.values() if isinstance(outputs, Mapping) else [outputs]
            are_arrays = all(isinstance(value, np.ndarray) for value in values)
            if get_row_count(arrays) != rows.row_count or not are_arrays:
                raise make_alignment_error(
                    rows.first_error,
                    "the script read the rows before it was dropped, so they may not line up "
                    "with the outputs; use make_handler's hooks",
                )
        route = session.get_route(session.options)
        session.release_inputs()
        response = encode_response(arrays, rows, route)
        session.scope.record_stage("encode")
        session.close(200, len(response[0]))
        return response


def _find_session(value: Any, context: Any, options: Options | None = None) -> Session:
    session = value.session if isinstance(value, Inputs | Outputs) else get_session()
    if session is not None and session.context is context:
        return session
    return Session(context, options or get_cached_options({}), has_body=False)
