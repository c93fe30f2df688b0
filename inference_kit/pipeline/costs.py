"""Memory limits for a request, and memory estimates for a Predict call."""

from functools import lru_cache
from math import prod

from inference_kit.options import Options
from inference_kit.pipeline.plan import Plan
from inference_kit.runtime import budget, reservations, settings
from inference_kit.tensors.ndarrays import Arrays, get_text_bytes
from inference_kit.tensors.signature import Shape

MAX_REAL_TIME_BYTES = 25 << 20
_MAX_REAL_TIME_SECONDS = 60
_OUTPUT_COPIES = 5  # TF Serving's tensor and message, and three in gRPC's receive path
_STRING_OVERHEAD_BYTES = 120  # per string, in TF Serving and the worker together
_ESTIMATED_STRING_BYTES = 16  # the assumed length of an output string


@lru_cache(maxsize=256)
def get_limits(options: Options, exceeds_real_time_bytes: bool) -> tuple[float, int]:
    """Return a request's timeout in seconds and its memory limit in bytes."""
    timeout = options.timeout or settings.get_default_timeout()
    # SageMaker does not pass the endpoint type to the container, so infer async from the limits.
    is_job = (
        timeout > _MAX_REAL_TIME_SECONDS
        or exceeds_real_time_bytes
        or options.max_bytes > Options.max_bytes
        or options.max_pixels > Options.max_pixels
        or settings.is_batch_job()
    )
    return timeout, options.max_memory or reservations.get_request_limit(is_job)


def estimate_predict_bytes(plan: Plan, inputs: Arrays) -> int:
    """Estimate all copies of the inputs and outputs, in the worker and in TF Serving."""
    text_bytes, shapes = 0, []
    for name, array in inputs.items():
        shapes.append((name, array.shape))
        if array.dtype.kind in "OSU":
            text_bytes += budget.run_stage(get_text_bytes, array)
    return budget.INPUT_COPIES * text_bytes + _estimate_tensor_bytes(plan, *shapes)


def get_output_bytes(outputs: Arrays) -> int:
    byte_count = 0
    for array in outputs.values():
        byte_count += array.nbytes
        if array.dtype.hasobject:
            byte_count += budget.run_stage(get_text_bytes, array) + 40 * array.size
    return byte_count


@lru_cache(maxsize=1024)
def _estimate_tensor_bytes(plan: Plan, *shapes: tuple[str, Shape]) -> int:
    inputs, outputs = plan.signature.inputs, plan.signature.outputs
    byte_count = 0
    for name, shape in shapes:
        dtype = inputs[name].dtype
        value_bytes = budget.INPUT_COPIES * dtype.numpy.itemsize
        byte_count += prod(shape) * (_STRING_OVERHEAD_BYTES if dtype.is_string else value_bytes)
    largest_name, largest_shape = max(shapes, key=lambda item: prod(item[1]), default=(None, ()))
    are_tokens = len(largest_shape) == 2 and inputs[largest_name or ""].dtype.numpy.kind in "iu"
    for name in plan.call.outputs or outputs:
        dtype = outputs[name].dtype
        value_bytes = _OUTPUT_COPIES * max(dtype.numpy.itemsize, 4)  # narrower types use int_val
        if dtype.is_string:
            value_bytes = _STRING_OVERHEAD_BYTES + _OUTPUT_COPIES * _ESTIMATED_STRING_BYTES
        byte_count += value_bytes * _estimate_size(outputs[name].shape, largest_shape, are_tokens)
    return byte_count


def _estimate_size(output_shape: Shape | None, input_shape: Shape, are_tokens: bool) -> int:
    """Estimate an output's size, assuming that its unknown dimensions equal the input's."""
    if output_shape is None:
        return prod(input_shape)
    dimensions = (*input_shape, *[1] * len(output_shape))
    size = prod(dimensions[axis] if n < 0 else n for axis, n in enumerate(output_shape))
    if are_tokens or -1 not in output_shape[1:]:
        return size
    return min(size, prod(input_shape))  # a feature map has more channels but far fewer pixels
