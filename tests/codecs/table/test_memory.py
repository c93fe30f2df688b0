"""Memory stays a small multiple of the body and response sizes, for any rows."""

import tracemalloc

import numpy as np
import pytest

from inference_kit.codecs import media
from inference_kit.codecs.table import reading, rows, writing
from inference_kit.options import Options
from inference_kit.tensors.ndarrays import make_object_array
from inference_kit.tensors.payload import ResponseLayout
from inference_kit.tensors.signature import Signature, parse_tensor_specs
from tests.tables import CSV, PAIR

SIZE = 1 << 18


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("first", "row", "valid", "status_count"),
    [
        ('"1",2\n', "1.5,2.5\n", True, 0),
        ("1,2\n", '"1.5",2\n', True, 0),
        ("1,2\n", "\n", False, 0),
        ("1,2\n", "1,?\n", False, 1),
        ("1,2\n", 'x","y\n', False, 1),
    ],
    ids=["one quoted cell", "all quoted", "blank lines", "invalid cells", "open quotes"],
)
def test_decoding_bounds_peak_memory(first, row, valid, status_count, monkeypatch):
    monkeypatch.setattr(rows.RowReader.peek_chunk, "__defaults__", (SIZE // 64,))
    count = SIZE // len(row)
    body = (first + row * count + "3,4").encode()
    source = reading.decode_csv(body, media.parse_media_type(CSV), Options(error_lines=True))
    payload, peak = measure_peak_bytes(
        lambda: source.read_payload(Signature("", parse_tensor_specs(PAIR), {}))
    )
    assert payload.record_count == 2 + count * valid
    assert len({id(status) for status in payload.line_statuses or () if status}) == status_count
    assert peak < 12 * SIZE


def test_encoding_labels_bounds_peak_memory():
    labels = make_object_array([b"setosa", b"virginica"] * SIZE, (-1, 1))
    outputs = {"label": labels, "score": np.ones(len(labels), np.float32)}
    response, peak = measure_peak_bytes(lambda: writing.encode_csv(outputs, ResponseLayout()))
    assert response.endswith(b"setosa,1.0\nvirginica,1.0") and peak < 5 * len(response)
