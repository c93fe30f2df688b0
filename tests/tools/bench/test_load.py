"""The load generator, against the standard library's HTTP server, and response parsing."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays

from inference_kit.codecs import npy
from inference_kit.tools.bench.load import run_load_test
from inference_kit.tools.bench.responses import parse_response_arrays
from inference_kit.tools.bench.timing import RawRequest
from inference_kit.tools.comparison import compare_outputs
from inference_kit.tools.local.processes import find_free_port


@pytest.fixture
def echo_server():
    """The port of a server that echoes bodies, and the bodies that it received."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            received.append(body := self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(500 if body == b"fail" else 200)
            self.send_header("Content-Length", str(len(body) + (body == b"truncated")))
            self.send_header(
                "Connection", "close" if body == b"truncated" else self.headers["Connection"]
            )
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_port, received
        server.shutdown()


@pytest.mark.parametrize("keep_alive", [False, True])
def test_each_request_counts_once_as_a_success_or_an_error(echo_server, keep_alive):
    (port, received), bodies = (
        echo_server,
        [b"small", bytes(range(256)) * 40_000, b"fail", b"truncated"],
    )
    load = run_load_test(
        [RawRequest(port, body, "text/plain") for body in bodies], 3, 0.1, keep_alive
    )
    assert load.responses == dict(enumerate(bodies[:2]))
    assert load.error_count == received.count(b"fail") + received.count(b"truncated") >= 2
    assert len(load.latencies.ms) == len(received) - load.error_count


def test_closed_port_gives_only_errors():
    load = run_load_test([RawRequest(find_free_port(), b"x", "text/plain")], 2, 0.01)
    assert load.error_count >= 2 and load.requests_per_second == 0


@given(arrays("f4", (2, 3)))
def test_npy_response_equals_its_array(array):
    assert compare_outputs(parse_response_arrays(npy.write_array(array)), {"": array}) is None


@pytest.mark.parametrize(
    ("response", "is_equal"),
    [
        (b'{"p": [{"score": 0.50001, "label": "cat", "id": 100000}]}', True),
        (b'{"p": [{"score": 0.51, "label": "cat", "id": 100000}]}', False),
        (b'{"p": [{"score": NaN, "label": "cat", "id": 100000}]}', False),
        (b'{"p": [{"score": 0.5, "label": "dog", "id": 100000}]}', False),
        (b'{"p": [{"score": 0.5, "label": "cat", "id": 100001}]}', False),
        (b'{"p": []}', False),
        (b"\xff", False),
    ],
)
def test_json_responses_may_differ_only_by_float_rounding(response, is_equal):
    expected = parse_response_arrays(b'{"p": [{"id": 100000, "label": "cat", "score": 0.5}]}')
    assert (compare_outputs(parse_response_arrays(response), expected) is None) == is_equal


def test_csv_responses_may_differ_only_by_float_rounding():
    expected = parse_response_arrays(b"cat,7,0.5\n")
    assert compare_outputs(parse_response_arrays(b"cat,7,0.50001\n"), expected) is None
    assert compare_outputs(parse_response_arrays(b"cat,7,0.6\n"), expected)
    assert compare_outputs(parse_response_arrays(b"cat,8,0.5\n"), expected)
