"""The client and `invoke`, against the local endpoint."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from inference_kit import BadRequest, errors
from inference_kit.client import payloads
from inference_kit.tools.cli import main

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 6, 4, 3), np.uint8)


@pytest.fixture
def image_paths(tmp_path):
    paths = [tmp_path / "a.png", tmp_path / "B.PNG"]
    for path, pixels in zip(paths, PIXELS, strict=True):
        Image.fromarray(pixels).save(path, "PNG")
    return paths


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int64", "uint8", "bool"])
def test_array_round_trips_with_its_dtype(client, dtype):
    sent = np.arange(12).reshape(2, 6).T.astype(dtype)
    actual = client.predict(sent, model=f"echo_{dtype}")
    assert_array_equal(actual, sent, strict=True)
    actual[0] = 0  # the array is writable


@pytest.mark.parametrize(
    ("model", "sent", "expected"),
    [
        ("echo_uint64", [[2**64 - 1, 1]], None),
        ("echo_float32", [[float("inf"), 1.5]], None),
        ("echo_string", [["żółw", "rows.csv"]], None),
        ("echo_string", [["ends in zero\0", "x"]], None),
        ("echo_string", {"x": [["photo.jpg", "b.png"]]}, [["photo.jpg", "b.png"]]),
        ("echo_ids", [[1, 2, 3], [4]], [[1, 2, 3], [4, 0, 0]]),
        ("echo_ids", {"x": [np.arange(2), np.arange(1)]}, [[0, 1], [0, 0]]),
        ("echo_int32", {"instances": np.eye(2, dtype=int)}, [[1, 0], [0, 1]]),
        ("echo_int32", {"inputs": {"x": [[1, 2]]}}, [[1, 2]]),
        ("echo_int32", {"inputs": [[1, 2]]}, [[1, 2]]),
        ("echo_string", {"inputs": [["a.jpg", "b"]]}, [["a.jpg", "b"]]),
        ("echo_int32", {"inputs": [[1, 2]], "signature_name": "serving_default"}, [[1, 2]]),
        ("one_input_per_column", [{"height": 1, "weight": 2}], [[21]]),
        ("one_input_per_column", {"height": np.ones(2), "weight": [2, 3]}, [[21], [31]]),
        ("echo_scalar", 2.5, None),
    ],
)
def test_lists_dicts_and_scalars_round_trip(client, model, sent, expected):
    assert client.predict(sent, model=model).tolist() == (expected or sent)


def test_examples_request_is_sent_unchanged(client):
    rows = [{"x": [1.5, 2], "count": 3, "tag": "a"}]
    actual = client.predict({"examples": rows}, model="parse_examples")
    np.testing.assert_equal(actual, client.predict(rows, model="parse_examples"))


def test_multiple_outputs_are_returned_as_dict(client):
    actual = client.predict({"name": ["a", "b"], "age": np.array([1, 2])}, model="mixed")
    assert {name: array.tolist() for name, array in actual.items()} == {
        "greeting": ["hi a", "hi b"],
        "months": [12, 24],
    }
    blobs = [b"\xff\x00", b"\x00"]
    assert client.predict(blobs, model="byte_lengths")["copy_bytes"].tolist() == blobs


def test_routing_keywords_are_applied(client):
    assert client.predict([1, 2], model="many_signatures", signature="other", outputs=["sum"]) == 3
    for version in (1, 2):
        actual = client.predict([[3.0]], model="estimator", version=version, signature="plain")
        assert actual.tolist() == [[3 * version + 1]]


def test_images_as_paths_bytes_and_pillow_objects(client, image_paths):
    opened = [Image.fromarray(pixels) for pixels in PIXELS]
    for images in (image_paths, [p.read_bytes() for p in image_paths], opened):
        assert_array_equal(client.predict(images, model="echo_pixels"), PIXELS)
        assert_array_equal(client.predict(images[0], model="echo_pixels"), PIXELS[:1])
    assert_array_equal(client.predict({"x": image_paths}, model="echo_pixels"), PIXELS)
    scaled = client.predict(opened[0], model="detector_f32")["scores"]
    assert_allclose(scaled[0, 0], PIXELS[0].mean() / 255, rtol=1e-5)
    with pytest.raises(FileNotFoundError):
        client.predict(Path("absent.jpg"), model="echo_pixels")


def test_str_is_text_even_if_it_names_a_file(client, image_paths, monkeypatch):
    monkeypatch.chdir(image_paths[0].parent)
    for text in ("a.png", "look at my a.png", str(image_paths[0])):
        assert payloads.encode_request(text) == (
            json.dumps({"inputs": text}, separators=(",", ":")).encode(),
            "application/json",
        )
        assert client.predict([text], model="byte_lengths")["copy_bytes"].tolist() == [text]
    for data in ("a.png", ["a.png", "B.PNG"]):
        with pytest.raises(BadRequest, match=r"'a\.png' was sent as text.*pathlib\.Path"):
            client.predict(data, model="echo_pixels")


def test_endpoint_error_is_raised_unwrapped(client):
    with pytest.raises(BadRequest, match=r"'features'.*30") as error_info:
        client.predict(np.ones((1, 31)), model="tabular")
    assert "Received client error" not in str(error_info.value) and "{" not in str(error_info.value)
    with pytest.raises(errors.UnsupportedMediaType):
        client.invoke(b"<a/>", "text/xml", model="tabular")
    with pytest.raises(BadRequest, match="cannot be sent"):
        client.predict([object()])


def test_threads_share_a_client(client):
    def echo_number(number):
        return client.predict([[number, 0]], model="echo_int32")[0, 0]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(echo_number, range(100))) == list(range(100))


def test_json_response_is_decoded_regardless_of_content_type():
    assert payloads.decode_response(b'{"predictions": [[1, 2]]}', payloads.ACCEPT).tolist() == [
        [1, 2]
    ]
    assert payloads.decode_response(b'{"label": "cat"}', "application/json") == {"label": "cat"}
    with pytest.raises(errors.UsageError, match=r"Client\.invoke"):
        payloads.decode_response(b"a,b", "text/csv")


def test_invoke(url, tmp_path, image_paths, capsys, monkeypatch):
    table, response = tmp_path / "rows.CSV", tmp_path / "response.npy"
    table.write_text("1,2\n3,4\n")
    argv = ["invoke", url, str(table), "--model", "echo_int32"]
    assert main(argv) == 0
    assert json.loads(capsys.readouterr().out) == {"predictions": [[1, 2], [3, 4]]}
    assert main([*argv, "-o", str(response)]) == 0
    assert np.load(response).tolist() == [[1, 2], [3, 4]]

    multiple_files = ["invoke", url, *map(str, image_paths), "--model", "echo_pixels"]
    assert main([*multiple_files, "-o", str(response)]) == 1
    assert "nothing is overwritten" in capsys.readouterr().err
    assert main(multiple_files) == 0
    assert json.loads(capsys.readouterr().out)["predictions"] == PIXELS.tolist()

    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(response.read_bytes())))
    assert main(["invoke", url, "-", "--model", "echo_int32", "--accept", "text/csv"]) == 0
    assert capsys.readouterr().out == "1,2\n3,4\n"
    assert main([*argv[:3], "--model", "absent", "-o", str(tmp_path / "failed.json")]) == 1
    assert "absent" in capsys.readouterr().err and not (tmp_path / "failed.json").exists()
