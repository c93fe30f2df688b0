"""Images in complete requests."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

from tests.images.support import (
    encode_image,
    generate_noise,
)

PHOTO = generate_noise(4, 6)


def test_preprocess_receives_unscaled_float_pixels(call):
    response = call(
        "echo_float_pixels", encode_image(PHOTO), "image/png", preprocess=lambda i: i["x"] - 128
    )
    assert response.predictions == [(PHOTO - 128.0).tolist()]


def test_different_sizes_need_image_size(call):
    files = [base64.urlsafe_b64encode(encode_image(p)).decode() for p in (PHOTO, PHOTO[:2])]
    body = {"instances": [{"b64": files[0]}, "data:image/png;base64," + files[1]]}
    assert call("echo_pixels", body).has_error("6x4", "6x2", "image_size")
    assert np.shape(call("echo_pixels", body, image_size=(3, 5)).predictions) == (2, 3, 5, 3)


def test_truncated_image_is_rejected(call):
    assert call("echo_pixels", encode_image(PHOTO)[:-40], "image/png").has_error("corrupt")


@pytest.mark.parametrize("model", ["echo_pixels", "segmenter"])
def test_mask_is_returned_as_png(call, model):
    response = call(model, PHOTO, accept="image/png")
    np.testing.assert_array_equal(Image.open(io.BytesIO(response.body)), PHOTO)


@pytest.mark.parametrize("array", [np.full((1, 2, 2, 3), 0.3), np.zeros((2, 2, 2, 3))])
def test_lossy_png_response_is_rejected(call, array):
    assert call("echo_float_pixels", array, accept="image/png").has_error("npz", status=406)


@pytest.mark.parametrize("hooks", [{}, {"preprocess": lambda inputs: inputs}])
def test_uint8_npy_is_scaled_once(call, hooks):
    response = call("echo_float_pixels", np.full((1, 2, 2, 3), 200, "u1"), pixels="0-1", **hooks)
    np.testing.assert_allclose(response.predictions, np.full((1, 2, 2, 3), 200 / 255), rtol=1e-6)


@pytest.mark.parametrize("content_type", ["application/x-image", "image/png"])
def test_quoted_base64_body_is_decoded(call, content_type):
    body = b'"%b"' % base64.b64encode(encode_image(PHOTO))
    assert call("echo_pixels", body, content_type).predictions == [PHOTO.tolist()]


def test_avif_is_decoded_and_heic_is_rejected(call):
    file = encode_image(np.full((8, 8, 3), 200, "u1"), "AVIF")
    np.testing.assert_allclose(call("echo_pixels", file, "image/avif").predictions, 200, atol=1)
    heic = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(100)
    assert call("echo_pixels", heic, "image/heic").has_error("HEIC", "JPEG")
