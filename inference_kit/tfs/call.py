"""The target of a Predict call, and the function that sends one."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from time import perf_counter

import numpy as np

from inference_kit.errors import DeadlineExceeded, KitError, NotFound, format_value
from inference_kit.options import Options
from inference_kit.runtime import budget
from inference_kit.runtime.log_lines import log
from inference_kit.runtime.scope import RequestScope
from inference_kit.tensors.ndarrays import Arrays, get_row_count, get_total_bytes, take_rows
from inference_kit.tensors.protos.messages import pb
from inference_kit.tensors.signature import Signature
from inference_kit.tfs import tensor_protos
from inference_kit.tfs.channels import PREDICT, ChannelPool, ConnectionLost, OutOfMemory
from inference_kit.tfs.saved_model.reader import AnalyzedSignature
from inference_kit.tfs.saved_model.records import TokenLayout

_MAX_INLINE_SECONDS = 0.002
_DEFAULT_BATCH_SIZE = 32
# Batching copies the inputs once more, which pays only for small or expensive requests.
_MAX_SMALL_REQUEST_BYTES = 16 << 10
_MAX_COMPUTE_BOUND_BATCH_BYTES = 5 << 20


@dataclass(eq=False)
class Model:
    """One version of a model, as described by the TF Serving process behind `pool`."""

    name: str
    version: int
    signatures: Mapping[str, Signature]
    pool: ChannelPool
    tfs_batch_size: int | None  # None unless TF Serving's own batching is enabled
    # By stateless signature, the size of the largest request that is known to be fast enough to
    # send from the event loop.
    inline_request_bytes: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Call:
    """Everything about a Predict call that does not depend on the request. Callers cache it."""

    model: Model
    signature: Signature
    outputs: tuple[str, ...]
    options: Options

    @cached_property
    def request_prefix(self) -> bytes:
        """The serialized PredictRequest without its inputs."""
        model, signature_name = self.model, self.signature.name
        spec = {"name": model.name, "version": {"value": model.version}}
        request = pb.PredictRequest(model_spec=spec, output_filter=self.outputs)
        request.model_spec.signature_name = signature_name
        return bytes(request.SerializeToString())

    @cached_property
    def max_batch_size(self) -> int:
        """The row limit of a call that several requests share; 1 disables dynamic batching."""
        if not self._may_regroup_rows:
            return 1
        if (size := self.model.tfs_batch_size or self.options.max_batch_size) is not None:
            return size
        return _DEFAULT_BATCH_SIZE if self.signature.has_independent_rows else 1

    @cached_property
    def byte_limits(self) -> tuple[float, float]:
        """The input size limits of a request that shares a call, and of that call."""
        signature = self.signature
        if self.model.tfs_batch_size or self.options.max_batch_size:
            return inf, inf
        if isinstance(signature, AnalyzedSignature) and signature.is_compute_bound:
            return _MAX_COMPUTE_BOUND_BATCH_BYTES / 2, _MAX_COMPUTE_BOUND_BATCH_BYTES
        return _MAX_SMALL_REQUEST_BYTES, inf

    @cached_property
    def batch_key(self) -> Hashable:
        return self.model, self.request_prefix, self.token_layout

    @cached_property
    def recorded_layout(self) -> TokenLayout | None:
        signature = self.signature
        return signature.token_layout if isinstance(signature, AnalyzedSignature) else None

    @cached_property
    def token_layout(self) -> TokenLayout | None:
        """The tensors whose padding may change; None if length bucketing is disabled."""
        is_requested, layout = self.options.group_by_length, self.recorded_layout
        if is_requested is False or not self._may_regroup_rows:
            return None
        if is_requested and not layout:
            shapes = {name: spec.shape for name, spec in self.signature.outputs.items()}
            outputs = [name for name, shape in shapes.items() if not shape or shape[1:2] == (-1,)]
            layout = TokenLayout(self.signature.token_inputs, tuple(outputs))
        return layout if layout and layout.inputs else None

    @property
    def _may_regroup_rows(self) -> bool:
        signature = self.signature
        has_effects = isinstance(signature, AnalyzedSignature) and not signature.is_stateless
        return signature.has_batch_axis and not has_effects


def send_predict(call: Call, inputs: Arrays, scope: RequestScope, allow_inline: bool) -> Arrays:
    """Return the model's outputs. An error never quotes the values of another request."""
    try:
        return _send_once(call, inputs, scope, allow_inline)
    except (OutOfMemory, DeadlineExceeded):
        raise
    except KitError as error:
        batch_size, count = call.model.tfs_batch_size or 0, get_row_count(inputs)
        if not count or count >= batch_size or call.signature.composites:
            raise
        is_too_large = get_total_bytes(inputs) * batch_size > count * call.options.max_queue_bytes
        if is_too_large or not call.signature.is_stateless:
            log.error("A TF Serving batch failed: %s", error)
            raise type(error)(
                "The model failed on a batch that contained this request. The cause is only in the "
                "endpoint's log, because it may quote other requests."
            ) from None
    # TF Serving may have batched this call with an invalid one. It adds nothing to a full batch.
    outputs = _send_once(call, take_rows(inputs, np.arange(batch_size) % count), scope, False)
    return take_rows(outputs, slice(count))


def _send_once(call: Call, inputs: Arrays, scope: RequestScope, allow_inline: bool) -> Arrays:
    model, signature = call.model, call.signature
    tensors = [(name, signature.inputs[name].dtype, array) for name, array in inputs.items()]
    request = budget.run_if_large(
        tensor_protos.serialize_predict_request, call.request_prefix, tensors
    )
    scope.record_stage("decode")
    is_fast = len(request) <= model.inline_request_bytes.get(signature.name, 0)
    start_time = perf_counter()
    try:
        response = model.pool.call(PREDICT, request, scope, is_fast and allow_inline)
    except NotFound:
        model.pool.close()
        raise ConnectionLost(
            f"{format_value(model.name)} version {model.version} was unloaded"
        ) from None
    finally:
        scope.record_stage("tfs")
    if perf_counter() - start_time > _MAX_INLINE_SECONDS:
        if is_fast:
            model.inline_request_bytes.pop(signature.name, None)
    elif not is_fast and signature.is_stateless:
        model.inline_request_bytes[signature.name] = len(request)
    del request
    outputs = budget.run_if_large(tensor_protos.parse_predict_response, response)
    scope.record_stage("encode")
    if len(outputs) == 1:
        return outputs
    return {name: outputs[name] for name in call.outputs or signature.outputs}
