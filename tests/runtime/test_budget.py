import os
import platform
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context

import pytest

from inference_kit.errors import TooLarge, Unavailable
from inference_kit.runtime import budget, reservations
from inference_kit.runtime.reservations import MIB, MemoryReservation
from inference_kit.runtime.scope import RequestScope, current_scope
from tests.serving import get_process_field, wait_until


@pytest.fixture(autouse=True)
def small_pool(monkeypatch):
    monkeypatch.setattr(reservations, "get_pool_size", lambda: 400 * MIB)


@pytest.fixture
def reserve_mib():
    """`reserve_mib(mib)` creates a reservation that never waits, with a limit of 1000 MiB."""
    opened = []

    def create_reservation(mib):
        opened.append(MemoryReservation(1000 * MIB, deadline=0))
        opened[-1].reserve(int(mib * MIB), "The test")
        return opened[-1]

    yield create_reservation
    for reservation in opened:
        reservation.close()


def test_exceeding_the_limit_is_a_413_that_names_it(reserve_mib):
    with pytest.raises(TooLarge, match=r"Padding would .* 1,001 MiB.* 1,000 MiB.*max_memory"):
        reserve_mib(600).reserve(401 * MIB, "Padding")


def test_one_request_at_a_time_overflows_the_pool(reserve_mib):
    first, second = reserve_mib(900), reserve_mib(300)
    with pytest.raises(Unavailable, match="Retry"):
        second.reserve(MIB, "More")
    first.close()
    second.reserve(700 * MIB, "More")
    assert reserve_mib(300).reserved_bytes == 300 * MIB


def test_small_requests_do_not_wait_for_large_ones(reserve_mib):
    for mib in (900, 300, 30, 30, 30, 10, 0.9):
        reserve_mib(mib)
    with pytest.raises(Unavailable):
        reserve_mib(30)


def test_unclosed_reservation_is_released_when_garbage_collected(reserve_mib):
    MemoryReservation(1000 * MIB, 0).reserve(900 * MIB, "Lost")
    assert reserve_mib(900).reserved_bytes == 900 * MIB


def test_borrowed_memory_is_released(reserve_mib):
    def send_request():
        budget.reserve_memory(1 << 50, "Outside a request")
        current_scope.set(RequestScope(reservation=reserve_mib(1)))
        for _ in range(3):
            with budget.borrow_memory(900 * MIB, "An image"):
                assert budget.get_reserved_bytes() == 901 * MIB
        return budget.get_reserved_bytes()

    assert Context().run(send_request) == MIB


def test_concurrent_growth_neither_deadlocks_nor_exceeds_the_bound():
    opened = [MemoryReservation(1000 * MIB, time.monotonic() + 60) for _ in range(8)]

    def grow_reservation(reservation):
        peak = 0
        for _ in range(10):
            reservation.reserve(90 * MIB, "A step")
            peak = max(peak, sum(other.reserved_bytes for other in opened))
            time.sleep(0.001)
        reservation.close()
        return peak

    with ThreadPoolExecutor(8) as pool:
        assert 900 * MIB <= max(pool.map(grow_reservation, opened)) <= 1200 * MIB


def test_one_worker_at_a_time_overflows_the_pool(tmp_path):
    script = (
        "from inference_kit.runtime.reservations import MemoryReservation\n"
        "reservation = MemoryReservation(1 << 50, 0)\n"
        "reservation.reserve(1 << 49, 'It')\nprint(flush=True)\ninput()"
    )
    env = {**os.environ, "SAGEMAKER_GUNICORN_WORKERS": "2", "TMPDIR": str(tmp_path)}
    command, pipe = [sys.executable, "-c", script], subprocess.PIPE

    def run_second_worker():
        return subprocess.run(command, env=env, input=b"\n", capture_output=True).stderr

    with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe) as first:
        first.stdout.readline()
        assert b"other requests held the memory" in run_second_worker()
        first.kill()
    assert run_second_worker() == b""


@pytest.mark.parametrize(("gib", "real_time", "job"), [(2, 1536, 1536), (8, 1792, 6144)])
def test_default_limits_depend_on_machine_memory(monkeypatch, gib, real_time, job):
    monkeypatch.setattr(reservations, "get_machine_memory", lambda: gib << 30)
    assert [reservations.get_request_limit(is_job) // MIB for is_job in (False, True)] == [
        real_time,
        job,
    ]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the heap is glibc's")
def test_heap_is_trimmed_after_an_overflow(reserve_mib):
    def get_resident_mib():
        return int(get_process_field(os.getpid(), "rss")) / 1024

    reservation, chunks = reserve_mib(900), [b"a" * (10_000 + n % 2) for n in range(20_000)]
    del chunks[:-1]  # the last one keeps glibc from shrinking the heap by itself
    initial_mib = get_resident_mib()
    reservation.close()
    wait_until(lambda: get_resident_mib() < initial_mib - 100)


def test_wait_for_memory_is_logged_as_queue_time_and_reports_the_total(reserve_mib):
    def send_request():
        current_scope.set(scope)
        with pytest.raises(Unavailable, match=r"A row would bring this request to 301 MiB"):
            budget.reserve_memory(100, "A row")

    reserve_mib(900)
    scope = RequestScope(reservation=reserve_mib(300))
    scope.reservation.deadline = time.monotonic() + 0.02
    Context().run(send_request)
    assert scope.stage_seconds["queue"] > 0
