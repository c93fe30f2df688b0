"""A worker's client for one TF Serving process: model metadata and Predict."""

import os
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

import numpy as np

from inference_kit.errors import BadRequest, InternalError
from inference_kit.runtime import settings, shutdown, threads
from inference_kit.runtime.scope import RequestScope, get_scope
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.ndarrays import Arrays, concatenate_arrays, get_row_count, take_rows
from inference_kit.tensors.protos.messages import pb
from inference_kit.tensors.signature import Signature, parse_signature_defs
from inference_kit.tfs import batching, padding
from inference_kit.tfs.call import Call, Model
from inference_kit.tfs.channels import METADATA, ChannelPool, ConnectionLost
from inference_kit.tfs.queue import CallQueue, make_shared_slot_names
from inference_kit.tfs.saved_model.records import TokenLayout

type AnalyzeSignatures = Callable[[dict[str, Signature], int], dict[str, Signature]]

MAX_SERVERS = 128
_RECONNECT_INTERVAL_SECONDS = 0.05


class Server:
    def __init__(self, port: int) -> None:
        self._pool = ChannelPool(port)
        self._models: dict[tuple[str, int | None], Model] = {}
        self._metadata_lock = threading.Lock()
        self._queues: dict[tuple[str, bool], CallQueue] = {}  # by model name and is_batched

    def get_cached_model(self, name: str, version: int | None) -> Model | None:
        """Return the cached model, unless the connection that described it has been lost."""
        model = self._models.get((name, version))
        return model if model and model.pool.is_alive() else None

    def count_as_queued(self, byte_count: int, max_bytes: int) -> AbstractContextManager[None]:
        """Count a request that waits for TF Serving to start against `max_queue_bytes`."""
        return CallQueue.count_as_queued(byte_count, max_bytes)

    def fetch_model(self, name: str, version: int | None, analyze: AnalyzeSignatures) -> Model:
        """Fetch and cache a model's signatures, waiting for TF Serving if it is starting."""
        scope = get_scope()
        timeout = min(scope.get_remaining_seconds(), threading.TIMEOUT_MAX)
        if not self._metadata_lock.acquire(timeout=timeout):
            raise scope.make_timeout_error("tfs")
        try:
            while True:
                if not self._pool.is_alive():
                    self._pool.close()
                    self._pool, self._models = ChannelPool(self._pool.port), {}
                if (name, version) in self._models:
                    return self._models[name, version]
                with suppress(ConnectionLost):
                    model = self._fetch_metadata(name, version, scope, analyze)
                    self._models[name, version] = self._models[name, model.version] = model
                    return model
                shutdown.raise_if_shutting_down()
                time.sleep(min(_RECONNECT_INTERVAL_SECONDS, scope.get_remaining_seconds("tfs")))
                scope.get_remaining_seconds("tfs")
        finally:
            self._metadata_lock.release()

    def predict(self, call: Call, inputs: Arrays) -> Arrays:
        """Return the model's outputs. After ConnectionLost, `call.model` must be fetched again."""
        scope, layout, max_rows = get_scope(), call.token_layout, call.model.tfs_batch_size
        if layout and (lengths := padding.compute_lengths(layout, inputs)) is not None:
            try:
                return self._predict_buckets(call, inputs, scope, layout, lengths)
            except BadRequest:
                if len(lengths) == 1 or not call.signature.is_stateless:
                    raise
                # Send it again unsorted, so that the error's indices are those of the request.
        count = get_row_count(inputs) if max_rows and not call.signature.composites else None
        if not max_rows or not count or count <= max_rows:
            return self._predict_chunk(call, inputs, scope)
        chunks = [take_rows(inputs, slice(i, i + max_rows)) for i in range(0, count, max_rows)]
        return _concatenate_outputs(
            [self._predict_chunk(call, chunk, scope) for chunk in chunks],
            f"SAGEMAKER_TFS_MAX_BATCH_SIZE={max_rows}",
        )

    def _predict_buckets(
        self, call: Call, inputs: Arrays, scope: RequestScope, layout: TokenLayout, lengths: Array
    ) -> Arrays:
        """Queue each bucket separately, so that other requests run between the calls."""
        request_width = inputs[layout.inputs[0]].shape[1]
        max_padding = padding.get_max_padding(call)
        buckets, parts = padding.bucket_rows(lengths, max_padding, call.model.tfs_batch_size), []
        for indices in buckets:
            width = int(lengths[indices[0]])
            chunk = take_rows(padding.resize_token_axis(inputs, layout.inputs, width), indices)
            outputs = self._predict_chunk(call, chunk, scope, width)
            if get_row_count(outputs) != len(indices):
                raise _make_split_error("group_by_length=True")
            token_outputs = padding.list_token_outputs(layout, outputs, width)
            parts.append(padding.resize_token_axis(outputs, token_outputs, request_width))
        if len(lengths) == 1:
            return parts[0]
        outputs = _concatenate_outputs(parts, "group_by_length=True")
        parts.clear()
        return take_rows(outputs, np.argsort(np.concatenate(buckets)))

    def _predict_chunk(
        self, call: Call, inputs: Arrays, scope: RequestScope, width: int = 0
    ) -> Arrays:
        entry = batching.make_entry(call, inputs, scope, width)
        key = call.model.name, entry.batch_key is not None
        queue = self._queues.get(key) or self._queues.setdefault(key, self._create_queue(*key))
        return queue.run_entry(entry)

    def _create_queue(self, model_name: str, is_batched: bool) -> CallQueue:
        # TF Serving has 4 gRPC threads per core, and needs some of them to accept calls.
        max_slots = 3 * threads.CORE_COUNT
        slot_count = (
            threads.CORE_COUNT if is_batched else max_slots
        )  # fewer calls give fuller batches
        if settings.get_tfs_batch_size():
            slot_count = settings.get_tfs_batch_threads(threads.CORE_COUNT)
        slot_count = max(1, min(max_slots, settings.get_concurrent_calls(slot_count)))
        worker_count, names = settings.get_worker_count(), []
        if worker_count > slot_count and sys.platform == "linux":
            queue_name = f"{self._pool.port}/{model_name}/{is_batched}"
            names = make_shared_slot_names(queue_name, slot_count)
        return CallQueue(max(1, slot_count // worker_count), names)

    def _fetch_metadata(
        self, name: str, version: int | None, scope: RequestScope, analyze: AnalyzeSignatures
    ) -> Model:
        request = pb.MetadataRequest(model_spec={"name": name}, metadata_field=["signature_def"])
        if version is not None:
            request.model_spec.version.value = version
        pool = self._pool
        response = pool.call(METADATA, request.SerializeToString(), scope)
        metadata = pb.MetadataResponse.FromString(response)
        version = metadata.model_spec.version.value
        if model := self._models.get((name, version)):
            return model
        signatures = parse_signature_defs(metadata.metadata["signature_def"].value.signature_def)
        signatures = analyze(signatures, version)
        return Model(name, version, signatures, pool, settings.get_tfs_batch_size())


def _concatenate_outputs(parts: list[Arrays], setting: str) -> Arrays:
    try:
        return concatenate_arrays(parts)
    except ValueError:
        raise _make_split_error(setting) from None


def _make_split_error(setting: str) -> InternalError:
    return InternalError(
        f"{setting} split the request into several calls, but their outputs differ in shape or "
        "lack one row per input row. Change or remove that setting."
    )


_servers: OrderedDict[int, Server] = OrderedDict()  # by port, least recently used first
_servers_lock = threads.create_native_lock()


def get_server_for_port(port: int) -> Server:
    """Return the client for `port`, and close the least recently used idle ones."""
    with _servers_lock:
        if port in _servers:
            _servers.move_to_end(port)
            return _servers[port]
        idle_ports = [
            idle_port
            for idle_port, server in _servers.items()
            if not any(queue.calls_in_flight for queue in list(server._queues.values()))
        ]
        evicted = [_servers.pop(idle_port) for idle_port in idle_ports[: 1 - MAX_SERVERS]]
        created = _servers[port] = Server(port)
    for server in evicted:
        server._pool.close()
    return created


def _wake_queued_requests() -> None:
    for server in list(_servers.values()):
        for queue in list(server._queues.values()):
            queue.wake_all()


shutdown.add_shutdown_callback(_wake_queued_requests)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_servers.clear)  # two processes must not share a channel
