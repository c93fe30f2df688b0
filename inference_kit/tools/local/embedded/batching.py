"""TF Serving's validation with --enable_batching. Calls are not concatenated here."""

import threading
from collections.abc import Callable, Mapping, Sequence

from grpc import StatusCode

from inference_kit.tools.local.embedded.status import StatusError
from inference_kit.tools.local.embedded.tensors import Array


class Batching:
    def __init__(self, parameters: Mapping[str, int]) -> None:
        self._max_batch_size = parameters["max_batch_size"]
        batches = parameters["num_batch_threads"] + parameters["max_enqueued_batches"]
        self._free_row_count = batches * self._max_batch_size
        self._lock = threading.Lock()

    def run_call(self, call: Callable[..., list[Array]], inputs: Sequence[Array]) -> list[Array]:
        row_count = self._validate_batch_size(inputs)
        with self._lock:
            if row_count > self._free_row_count:
                raise StatusError(
                    "The batch scheduling queue to which this task was submitted is full",
                    StatusCode.UNAVAILABLE,
                )
            self._free_row_count -= row_count
        try:
            outputs = call(*inputs)
        finally:
            with self._lock:
                self._free_row_count += row_count
        for output in outputs:
            if output.ndim == 0:
                raise StatusError(
                    "Batched output tensor has 0 dimensions", StatusCode.FAILED_PRECONDITION
                )
            if len(output) != row_count:
                raise StatusError(
                    "Batched output tensor's 0th dimension does not equal the sum of the "
                    "0th dimension sizes of the input tensors",
                    StatusCode.FAILED_PRECONDITION,
                )
        return outputs

    def _validate_batch_size(self, inputs: Sequence[Array]) -> int:
        if not inputs:
            raise StatusError("Batching Run() must have at least one input tensor")
        if any(tensor.ndim == 0 for tensor in inputs):
            raise StatusError("Batching Run() input tensors must have at least one dimension")
        row_count = len(inputs[0])
        if any(len(tensor) != row_count for tensor in inputs):
            raise StatusError("Batching Run() input tensors must have equal 0th-dimension size")
        if row_count > self._max_batch_size:
            raise StatusError(
                f"Task size {row_count} is larger than maximum input batch size "
                f"{self._max_batch_size}"
            )
        return row_count
