"""Concurrent clients, and a gate that blocks the model's calls."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

from tests.serving import invoke_endpoint, wait_until

BATCH_SIZE = 16
TFS_BATCHING_ENV = {
    "SAGEMAKER_TFS_ENABLE_BATCHING": "true",
    "SAGEMAKER_TFS_MAX_BATCH_SIZE": str(BATCH_SIZE),
    "SAGEMAKER_TFS_NUM_BATCH_THREADS": "2",
}


def send_request(port, document):
    """Return the open connection, without reading its response."""
    connection = HTTPConnection("127.0.0.1", port, timeout=120)
    headers = {"Content-Type": "application/json"}
    connection.request("POST", "/invocations", json.dumps(document).encode(), headers)
    return connection


def find_incorrect_responses(port, request_indices, client_count=128):
    """Send the `double` model a distinct request of 1 to 3 rows for each index."""

    def check_response(index):
        rows = [4 * index + offset for offset in range(1 + index % 3)]
        with closing(send_request(port, {"instances": rows})) as connection:
            response = connection.getresponse()
            body = response.read()
        if response.status == 200 and json.loads(body)["predictions"] == [2 * x for x in rows]:
            return None
        return index, response.status, body

    with ThreadPoolExecutor(client_count) as pool:
        return list(filter(None, pool.map(check_response, request_indices)))


def make_gated_request(x, gate_path=os.devnull):
    return {"instances": [{"x": x, "gate": str(gate_path)}]}


class Gate:
    """A FIFO. Calls of the `gated` model block until it has a reader."""

    def __init__(self, path):
        os.mkfifo(path)
        self.path, self._reader, self._pool = path, None, ThreadPoolExecutor(256)

    def submit(self, *arguments):
        return self._pool.submit(*arguments)

    def block_requests(self, host, values):
        """Return a future response for each value, after all requests have entered the handler."""
        assert invoke_endpoint(host.url, make_gated_request(0)).ok  # caches the signature
        expected_count = host.read_logs().count("arrived") + len(values)
        futures = [
            self.submit(invoke_endpoint, host.url, make_gated_request(x, self.path)) for x in values
        ]
        wait_until(lambda: host.read_logs().count("arrived") == expected_count)
        return futures

    def open(self):
        self._reader = self._reader or os.open(self.path, os.O_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.open()
        self._pool.shutdown()
        self.path.unlink()  # otherwise a late call would block forever
        os.close(self._reader)
