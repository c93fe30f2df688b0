"""The queue, dynamic batching and length bucketing, with a Python function as the model."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inference_kit.errors import BadRequest, InternalError, Unavailable
from inference_kit.options import Options
from inference_kit.runtime import threads
from inference_kit.runtime.scope import RequestScope, current_scope
from inference_kit.tensors.signature import parse_tensor_specs
from inference_kit.tfs import call as call_module
from inference_kit.tfs import padding
from inference_kit.tfs.call import Call, Model
from inference_kit.tfs.queue import CallQueue
from inference_kit.tfs.saved_model.reader import AnalyzedSignature
from inference_kit.tfs.saved_model.records import TokenLayout
from inference_kit.tfs.server import Server

INVALID_ID = 1000
TOKENS = ("int32", (-1, -1))
UNPROVEN = AnalyzedSignature(
    "serving_default",
    parse_tensor_specs({"ids": TOKENS, "mask": TOKENS}),
    parse_tensor_specs({"pooled": ("int64", (-1, 2)), "tokens": TOKENS}),
    is_stateless=True,
)
PROVEN = replace(UNPROVEN, has_independent_rows=True)
RECORDED = replace(PROVEN, token_layout=TokenLayout(("mask", "ids"), ("tokens",)))
STATEFUL = replace(UNPROVEN, is_stateless=False)


def make_inputs(lengths, seed=0, extra_padding=0):
    mask = np.arange(max(lengths) + extra_padding) < np.array(lengths)[:, None]
    ids = np.random.default_rng(seed).integers(2, 50, mask.shape)
    return {"ids": np.where(mask, ids, 1).astype("i4"), "mask": mask.astype("i4")}


def run_encoder(inputs):
    """Independent of padding and of other rows. `pooled` has 2 columns, like a text of 2 tokens."""
    ids = inputs["ids"] * inputs["mask"]
    if (invalid := np.argwhere(ids >= INVALID_ID)).size:
        raise BadRequest(f"id {ids.max()} at {invalid[0].tolist()}")
    pooled = np.stack([ids.sum(1), inputs["mask"].sum(1)], 1)
    return {"pooled": pooled, "tokens": (ids + pooled[:, :1]) * inputs["mask"]}


def assert_equal_outputs(actual, expected):
    assert {name: array.tolist() for name, array in actual.items()} == {
        name: array.tolist() for name, array in expected.items()
    }


class FakeBackend:
    """A `Server` whose calls block until `release` is called."""

    def __init__(self, slot_count=1):
        self.server, self.call_shapes = Server(0), []
        self._patch, self._is_released = pytest.MonkeyPatch(), threading.Event()
        self._patch.setattr(call_module, "_send_once", self._send)
        if slot_count:
            self._patch.setenv("INFERENCE_KIT_CONCURRENT_CALLS", str(slot_count))
        self._pool, self._futures = ThreadPoolExecutor(64), []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.release()
        self._pool.shutdown()
        self._patch.undo()

    def release(self):
        self._is_released.set()

    def submit_request(self, call, inputs, client_socket=None):
        """Return a future after the request has been sent or queued."""

        def predict():
            current_scope.set(scope := RequestScope(120))
            scope.client_socket = client_socket
            return self.server.predict(call, inputs)

        count = self._count_arrivals()
        future = self._pool.submit(predict)
        while self._count_arrivals() == count and not future.done():
            threads.sleep(0.001)
        return future

    def _count_arrivals(self):
        queues = list(self.server._queues.values())
        return len(self.call_shapes) + sum(len(queue._waiting) for queue in queues)

    def _send(self, call, inputs, scope, allow_inline):
        self.call_shapes.append(inputs["ids"].shape)
        assert self._is_released.wait(120)
        return run_encoder(inputs)


@pytest.fixture
def backend():
    with FakeBackend() as backend:
        yield backend


def make_call(signature, name="model", tfs_batch_size=None, **options):
    return Call(Model(name, 1, {}, None, tfs_batch_size), signature, (), Options(**options))


def run_queued(backend, call, requests):
    """Queue all requests behind the first, and check that each gets the outputs it gets alone."""
    futures = [backend.submit_request(call, inputs) for inputs in requests]
    backend.release()
    for future, inputs in zip(futures, requests, strict=True):
        try:
            expected = run_encoder(inputs)
        except BadRequest as error:
            assert str(future.exception()) == str(error)
        else:
            assert_equal_outputs(future.result(), expected)


LENGTHS = st.lists(st.integers(1, 4) | st.integers(1, 600), min_size=1, max_size=12)


@given(
    st.lists(st.tuples(LENGTHS, st.integers(0, 3), st.integers(0, 5)), min_size=1, max_size=8),
    st.booleans(),
)
def test_each_request_gets_its_own_outputs_or_error(specifications, has_record):
    requests = []
    for index, (lengths, extra_padding, error_code) in enumerate(specifications):
        requests.append(make_inputs(lengths, index, extra_padding))
        if error_code == 5:
            requests[-1]["ids"][-1, 0] = INVALID_ID + index
    call = make_call(RECORDED) if has_record else make_call(PROVEN, group_by_length=True)
    with FakeBackend() as backend:
        run_queued(backend, call, requests)
    assert CallQueue._queued_bytes == 0


def test_single_request_is_sent_without_waiting(backend):
    backend.submit_request(make_call(RECORDED), make_inputs([5], extra_padding=3))
    assert backend.call_shapes == [(1, 5)]


def test_requests_of_similar_length_share_calls_and_the_oldest_goes_first(backend):
    lengths = [9, 400, 10, 12, 380, 11, 30]
    run_queued(backend, make_call(RECORDED), [make_inputs([n], n) for n in lengths])
    assert backend.call_shapes == [(1, 9), (2, 400), (4, 30)]


@pytest.mark.parametrize(
    ("signature", "options", "expected_shapes"),
    [
        (RECORDED, {}, [(4, 6)]),
        (RECORDED, {"max_batch_size": 3}, [(3, 6), (1, 6)]),
        (RECORDED, {"group_by_length": False}, [(2, 5), (2, 6)]),
        (PROVEN, {}, [(2, 5), (2, 6)]),
        (UNPROVEN, {"max_batch_size": 8}, [(2, 5), (2, 6)]),
        (UNPROVEN, {"max_batch_size": 8, "group_by_length": True}, [(4, 6)]),
        (RECORDED, {"max_batch_size": 1}, None),
        (UNPROVEN, {}, None),
        (STATEFUL, {"max_batch_size": 8, "group_by_length": True}, None),
    ],
)
def test_batching_requires_a_proof_or_an_option(backend, signature, options, expected_shapes):
    requests = [make_inputs([n], seed) for seed, n in enumerate([3, 5, 6, 5, 6])]
    run_queued(backend, make_call(signature, **options), requests)
    assert backend.call_shapes[1:] == (expected_shapes or [(1, 5), (1, 6), (1, 5), (1, 6)])


@pytest.mark.parametrize(("is_compute_bound", "expected_rows"), [(True, [5, 1]), (False, [1] * 6)])
def test_large_requests_share_calls_only_if_compute_bound(backend, is_compute_bound, expected_rows):
    call = make_call(replace(PROVEN, is_compute_bound=is_compute_bound))
    run_queued(backend, call, [make_inputs([1 << 17])] * 7)  # 1 MiB each
    assert [row_count for row_count, _ in backend.call_shapes[1:]] == expected_rows


def test_large_request_is_split_by_length(backend):
    lengths = np.random.default_rng(0).integers(3, 120, 256)
    run_queued(backend, make_call(RECORDED), [make_inputs(lengths)])
    positions = [row_count * width for row_count, width in backend.call_shapes]
    assert max(positions) <= padding.MAX_TOKENS_PER_CALL
    assert sum(positions) < 1.2 * lengths.sum()


def test_small_request_runs_between_the_calls_of_a_large_one(backend):
    run_queued(backend, make_call(RECORDED), [make_inputs([512] * 12), make_inputs([7])])
    assert backend.call_shapes == [(4, 512), (1, 7), (4, 512), (4, 512)]


@pytest.mark.parametrize("signature", [UNPROVEN, PROVEN])
def test_padding_is_unchanged_without_a_record(backend, signature):
    run_queued(backend, make_call(signature), [make_inputs([200] + [1] * 63)])
    assert backend.call_shapes == [(64, 200)]


@pytest.mark.parametrize("mask_row", [[0] * 199 + [1], [0] * 200], ids=["left padding", "empty"])
def test_row_that_starts_with_padding_disables_bucketing(backend, mask_row):
    inputs = make_inputs([200] + [1] * 63)
    inputs["mask"][5] = mask_row
    run_queued(backend, make_call(RECORDED), [inputs])
    assert backend.call_shapes == [(64, 200)]


def test_bucketing_an_output_without_rows_names_the_option(backend, monkeypatch):
    monkeypatch.setattr(call_module, "_send_once", lambda *_: {"pooled": np.zeros((7, 2))})
    with pytest.raises(InternalError, match="group_by_length=True"):
        backend.server.predict(make_call(UNPROVEN, group_by_length=True), make_inputs([200, 1]))


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=80), st.none() | st.integers(1, 8))
def test_buckets_partition_the_rows_within_the_limits(lengths, max_rows):
    lengths = np.array(lengths)
    buckets = padding.bucket_rows(lengths, 256, max_rows)
    assert sorted(np.concatenate(buckets)) == list(range(len(lengths)))
    for indices in buckets:
        width = lengths[indices[0]]
        assert width == lengths[indices].max() and len(indices) <= (max_rows or len(lengths))
        assert len(indices) == 1 or len(indices) * width <= padding.MAX_TOKENS_PER_CALL


def test_batching_one_model_takes_no_slot_from_another():
    with FakeBackend(slot_count=None) as backend:
        backend.submit_request(make_call(PROVEN, "batched"), make_inputs([1]))
        for _ in range(3 * threads.CORE_COUNT + 2):
            backend.submit_request(make_call(UNPROVEN, "unbatched"), make_inputs([2]))
        assert backend.call_shapes.count((1, 2)) == 3 * threads.CORE_COUNT


def test_disconnected_request_leaves_the_queue(backend):
    call, (client, connection) = make_call(RECORDED), socket.socketpair()
    with client, connection:
        backend.submit_request(call, make_inputs([1]))
        future = backend.submit_request(call, make_inputs([2]), connection)
        client.close()
        with pytest.raises(Unavailable, match="disconnected"):
            future.result()
    assert CallQueue._queued_bytes == 0
    assert backend.call_shapes == [(1, 1)]


@pytest.mark.parametrize("signature", [UNPROVEN, STATEFUL], ids=["stateless", "stateful"])
def test_error_of_a_tfs_batch_is_retried_in_a_full_batch_or_redacted(monkeypatch, signature):
    row_counts = []

    def fail_first_call(call, inputs, *_):
        row_counts.append(len(inputs["ids"]))
        if len(row_counts) == 1:
            raise BadRequest("another request's value")
        return run_encoder(inputs)

    monkeypatch.setattr(call_module, "_send_once", fail_first_call)
    call, inputs = make_call(signature, tfs_batch_size=3), make_inputs([2, 2])
    if signature.is_stateless:
        assert_equal_outputs(Server(0).predict(call, inputs), run_encoder(inputs))
    else:
        with pytest.raises(BadRequest, match="only in the endpoint's log"):
            Server(0).predict(call, inputs)
    assert row_counts == ([2, 3] if signature.is_stateless else [2])
