"""Dynamic batching: selects the requests that share a call, and splits the call's outputs."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from inference_kit.errors import KitError
from inference_kit.runtime.scope import RequestScope
from inference_kit.tensors.ndarrays import (
    Arrays,
    concatenate_arrays,
    get_row_count,
    get_total_bytes,
)
from inference_kit.tfs import padding
from inference_kit.tfs.call import Call, send_predict
from inference_kit.tfs.channels import ConnectionLost


@dataclass(eq=False, slots=True)
class QueueEntry:
    """A request, or one chunk of a split request."""

    call: Call
    inputs: Arrays
    scope: RequestScope
    input_bytes: int
    width: int  # of the token axis; 0 if the padding must not change
    row_count: int = 0
    batch_key: Hashable = None  # entries with equal keys may share a call; None shares none
    outputs: Arrays | None = None
    has_slot: bool = False
    queued_bytes: int = 0
    wakeup_lock: Any = None  # held while the entry waits; None after it has left the queue


def make_entry(call: Call, inputs: Arrays, scope: RequestScope, width: int = 0) -> QueueEntry:
    entry = QueueEntry(call, inputs, scope, get_total_bytes(inputs), width)
    if call.max_batch_size > 1 and entry.input_bytes <= call.byte_limits[0]:
        token_inputs = call.token_layout.inputs if width and call.token_layout else ()
        key: list[Hashable] = [call.batch_key, not width]
        for name, array in inputs.items():
            key += name, array.dtype, array.shape[2 if name in token_inputs else 1 :]
        if count := get_row_count(inputs):
            entry.row_count, entry.batch_key = count, tuple(key)
    return entry


def select_batch(leader: QueueEntry, waiting: Iterable[QueueEntry]) -> list[QueueEntry]:
    """Return the waiting entries that join the call of `leader`, nearest in length first."""
    candidates = [entry for entry in waiting if entry.batch_key == leader.batch_key]
    count, width = leader.row_count, leader.width
    if width:
        candidates.sort(key=lambda entry: abs(entry.width - leader.width))
    selected, max_rows = [], leader.call.max_batch_size
    token_count, max_padding = count * width, padding.get_max_padding(leader.call)
    free_bytes = leader.call.byte_limits[1] - leader.input_bytes
    for entry in candidates:
        if count + entry.row_count > max_rows or entry.input_bytes > free_bytes:
            continue
        if width:
            positions = (count + entry.row_count) * max(width, entry.width)
            entry_tokens = entry.row_count * entry.width
            if positions > min(
                padding.MAX_TOKENS_PER_CALL, token_count + entry_tokens + max_padding
            ):
                continue
            width, token_count = max(width, entry.width), token_count + entry_tokens
        selected.append(entry)
        count, free_bytes = count + entry.row_count, free_bytes - entry.input_bytes
    return selected


def predict_batch(batch: list[QueueEntry], allow_inline: bool) -> None:
    """Set the outputs of every entry.

    If a batch of several entries fails, set none and raise nothing: the error may quote any entry.
    """
    leader = batch[0]
    call, layout = leader.call, leader.call.token_layout if leader.width else None
    leader.scope.record_stage("queue")
    if len(batch) == 1:
        leader.outputs = send_predict(call, leader.inputs, leader.scope, allow_inline)
        return
    requests, width = [entry.inputs for entry in batch], 0
    if layout:
        width = max(entry.width for entry in batch)
        requests = [padding.resize_token_axis(inputs, layout.inputs, width) for inputs in requests]
    inputs = concatenate_arrays(requests)
    try:
        outputs = send_predict(call, inputs, leader.scope, allow_inline)
    except (KitError, ConnectionLost):
        return
    if get_row_count(outputs) != get_row_count(inputs):
        return
    token_outputs = padding.list_token_outputs(layout, outputs, width) if layout else ()
    # The arrays are unaligned views of the response. Align them once, not once per request.
    aligned = [(name, np.require(array, requirements="A")) for name, array in outputs.items()]
    start = 0
    for entry in batch:
        stop = start + entry.row_count
        outputs = {name: array[start:stop] for name, array in aligned}
        for name in token_outputs:
            outputs[name] = outputs[name][:, : entry.width]
        entry.outputs, start = outputs, stop
