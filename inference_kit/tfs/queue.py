"""The queue of requests that wait for one of a model's call slots."""

import _socket
import socket
import threading
import time
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from inference_kit.errors import Unavailable
from inference_kit.runtime import shutdown, threads
from inference_kit.runtime.scope import RequestScope
from inference_kit.tensors.ndarrays import Arrays
from inference_kit.tfs import batching
from inference_kit.tfs.batching import QueueEntry

_REQUEST_OVERHEAD_BYTES = 16 << 10  # what a waiting request holds in addition to its tensors
_DISCONNECT_POLL_SECONDS = 0.25
_IDLE_POLL_INTERVAL = 8  # calls


class CallQueue:
    """A FIFO queue without a thread: the entry that gets a slot sends the call for its batch.

    The oldest entry always gets the next slot, so none starves. Nothing yields while `_lock` is
    held, so it serves both greenlets and threads.
    """

    _queued_bytes = 0  # in all queues of this worker
    _lock = threads.create_native_lock()

    def __init__(self, slot_count: int, shared_slot_names: list[str]) -> None:
        """`shared_slot_names` is empty unless there are more workers than slots."""
        self._slot_count = self._free_slots = slot_count
        self._shared_slot_names = shared_slot_names
        self._collector_count = 0  # entries that hold a slot and are polling for new requests
        self._idle_call_count = 0  # consecutive calls that found no other request
        self._waiting: deque[QueueEntry] = deque()

    @property
    def calls_in_flight(self) -> int:
        return self._slot_count - self._free_slots

    def run_entry(self, entry: QueueEntry) -> Arrays:
        """Wait for a slot or for another entry's batch, and return the outputs of `entry`."""
        entry.scope.record_stage("decode")
        self._enqueue(entry)
        while entry.outputs is None:
            if entry.has_slot:
                self._lead_batch(entry)
            else:
                self._wait_for_wakeup(entry)
        if not entry.has_slot:
            entry.scope.record_stage("queue")
        return entry.outputs

    def wake_all(self) -> None:
        """Wake every waiting entry without a slot, so that it notices a shutdown."""
        with self._lock:
            while self._waiting:
                self._dequeue(self._waiting[0]).wakeup_lock.release()

    @classmethod
    @contextmanager
    def count_as_queued(cls, byte_count: int, max_bytes: int) -> Iterator[None]:
        """Count a request that waits outside any queue against `max_bytes`."""
        with cls._lock:
            cls._reserve_capacity(byte_count + _REQUEST_OVERHEAD_BYTES, max_bytes)
        try:
            yield
        finally:
            with cls._lock:
                cls._queued_bytes -= byte_count + _REQUEST_OVERHEAD_BYTES

    @classmethod
    def _reserve_capacity(cls, byte_count: int, max_bytes: int) -> None:
        if cls._queued_bytes and cls._queued_bytes + byte_count > max_bytes:
            raise Unavailable(
                f"The endpoint is overloaded: {cls._queued_bytes:,} bytes of requests are queued, "
                f"and max_queue_bytes is {max_bytes:,}. Retry later, add instances, or raise "
                "max_queue_bytes in inference.py."
            )
        cls._queued_bytes += byte_count

    def _enqueue(self, entry: QueueEntry) -> None:
        with self._lock:
            if self._free_slots and not (self._collector_count and entry.batch_key):
                self._free_slots -= 1
                entry.has_slot = True
                return
            byte_count = max(entry.scope.request_bytes, entry.input_bytes)
            entry.queued_bytes = byte_count + _REQUEST_OVERHEAD_BYTES
            self._reserve_capacity(entry.queued_bytes, entry.call.options.max_queue_bytes)
            entry.wakeup_lock = threading.Lock()
            entry.wakeup_lock.acquire()
            self._waiting.append(entry)

    def _dequeue(self, entry: QueueEntry) -> QueueEntry:
        self._waiting.remove(entry)
        CallQueue._queued_bytes -= entry.queued_bytes
        return entry

    def _wait_for_wakeup(self, entry: QueueEntry) -> None:
        scope, stage = entry.scope, "queue"
        try:
            shutdown.raise_if_shutting_down()
            while not entry.wakeup_lock.acquire(
                timeout=min(scope.get_remaining_seconds(stage), _DISCONNECT_POLL_SECONDS)
            ):
                _raise_if_disconnected(scope)
                stage = "queue" if entry in self._waiting else "tfs"  # in another entry's call
        except BaseException:
            with self._lock:
                entry.wakeup_lock = None
                if entry in self._waiting:
                    self._dequeue(entry)
            if entry.has_slot:
                self._wake_entries([], release_slot=True)
            raise

    def _lead_batch(self, leader: QueueEntry) -> None:
        followers: list[QueueEntry] = []
        try:
            if leader.call.model.inline_request_bytes:
                self._accept_pending_requests(leader.call.max_batch_size if leader.batch_key else 1)
            if self._waiting:
                self._idle_call_count = 0
                if leader.batch_key:
                    with self._lock:
                        followers = [
                            *map(self._dequeue, batching.select_batch(leader, self._waiting))
                        ]
                self._wake_entries([])  # entries that were held back may find a free slot
            self._predict([leader, *followers])
            if leader.outputs is None:
                failed, followers = followers, []
                self._wake_entries(failed)
                self._predict([leader])
        finally:
            self._wake_entries(followers, release_slot=True)

    def _predict(self, batch: list[QueueEntry]) -> None:
        allow_inline = self._slot_count - self._free_slots == 1
        if len(batch) == 1:
            _raise_if_disconnected(batch[0].scope)
        if not self._shared_slot_names:
            return batching.predict_batch(batch, allow_inline)
        with _hold_shared_slot(self._shared_slot_names, batch[0].scope):
            return batching.predict_batch(batch, allow_inline)

    def _accept_pending_requests(self, max_count: int) -> None:
        """Poll the event loop until no request is ready, since an inline call will block it.

        With several workers, each accepts only one connection per iteration. While requests arrive
        one at a time, most calls skip the poll.
        """
        self._idle_call_count = idle_count = self._idle_call_count + 1
        if idle_count > _IDLE_POLL_INTERVAL and idle_count % _IDLE_POLL_INTERVAL:
            return
        if threads.get_gevent_pool() is None:
            return
        self._collector_count += 1
        try:
            for _ in range(max_count):
                previous_count = len(self._waiting)
                threads.poll_event_loop()
                if not previous_count < len(self._waiting) < max_count - 1:
                    return
        finally:
            self._collector_count -= 1

    def _wake_entries(self, followers: list[QueueEntry], release_slot: bool = False) -> None:
        """Assign free slots and wake `followers`. Those without outputs are requeued, unbatched."""
        with self._lock:
            self._free_slots += release_slot
            if not (followers or self._waiting):
                return
            for entry in reversed(followers):
                if entry.outputs is None and entry.wakeup_lock is not None:
                    entry.batch_key = None
                    self._waiting.appendleft(entry)
                    CallQueue._queued_bytes += entry.queued_bytes
            # The next call starts before the responses are encoded, so that the model stays busy.
            while self._free_slots and self._waiting:
                entry = self._dequeue(self._waiting[0])
                self._free_slots -= 1
                entry.has_slot = True
                entry.wakeup_lock.release()
            for entry in followers:
                if entry.outputs is not None and entry.wakeup_lock is not None:
                    entry.wakeup_lock.release()


def make_shared_slot_names(queue_name: str, slot_count: int) -> list[str]:
    """Return names in Linux's abstract socket namespace, which the kernel frees with a worker."""
    checksum = zlib.crc32(queue_name.encode())  # a socket name has at most 107 bytes
    return [f"\0inference-kit/{checksum}/{index}" for index in range(slot_count)]


@contextmanager
def _hold_shared_slot(names: list[str], scope: RequestScope) -> Iterator[None]:
    with socket.socket(socket.AF_UNIX) as holder:
        while not holder.getsockname():
            for name in names:
                with suppress(OSError):  # another worker holds it
                    holder.bind(name)
                    break
            else:
                shutdown.raise_if_shutting_down()
                _raise_if_disconnected(scope)
                time.sleep(min(0.001, scope.get_remaining_seconds("queue")))
        yield


def _raise_if_disconnected(scope: RequestScope) -> None:
    """nginx closes its connection to gunicorn when the client disconnects."""
    if (connection := scope.client_socket) is None:
        return
    try:
        # gevent's own recv would wait for data, so call the operating system's directly.
        raw_socket = getattr(connection, "_sock", connection)
        if _socket.socket.recv(raw_socket, 1, socket.MSG_PEEK | socket.MSG_DONTWAIT):
            return
    except BlockingIOError:
        return
    except ConnectionError:
        pass
    scope.record_stage("queue")
    raise Unavailable("The client disconnected while the request was queued.")
