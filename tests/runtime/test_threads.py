import subprocess
import sys

import pytest

CHECKS = """
import threading, time
from contextvars import ContextVar
from inference_kit.runtime import threads

threads.CORE_COUNT = 3
request = ContextVar("request")
request.set("mine")
ident = threads._get_unpatched("_thread", "get_ident")

def inspect_thread(item):
    threads.sleep(0.01)
    if item == "bad":
        raise KeyError(item)
    return item, request.get(), threads.run_blocking(ident) == ident(), ident()

for call in (threads.map_on_cores, lambda *args: threads.run_blocking(threads.map_on_cores, *args)):
    results = call(inspect_thread, range(7))
    assert [row[:3] for row in results] == [(n, "mine", True) for n in range(7)], results
    assert len({row[3] for row in results}) == 3
    try:
        call(inspect_thread, [1, "bad", 3])
    except KeyError as error:
        print(error)
print(threads.run_blocking(ident) != ident())
"""


@pytest.mark.parametrize("gevent", [False, True])
def test_nested_calls_preserve_context_order_and_errors(gevent):
    patch = "from gevent import monkey; monkey.patch_all()" if gevent else ""
    process = subprocess.run(
        [sys.executable, "-c", patch + CHECKS], capture_output=True, timeout=60
    )
    assert (process.stdout.decode().split(), process.stderr) == (
        ["'bad'", "'bad'", str(gevent)],
        b"",
    )


def test_sleep_lets_other_greenlets_run_while_the_pool_is_idle():
    program = """
from gevent import monkey; monkey.patch_all()
import gevent
from inference_kit.runtime import threads
other = gevent.spawn(int)
threads.sleep(0.01)
assert other.ready()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
