import base64
import json

import numpy as np
import pytest
from PIL import Image, ImageOps

from inference_kit.errors import BadRequest
from tests.images.support import (
    encode_16_bit_png,
    encode_image,
    encode_tiff,
    encode_with_orientation,
    generate_noise,
    load_images,
    load_pixels,
    open_image,
)

PHOTO = generate_noise(4, 6)
GRAY = (-1, -1, -1, 1)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF"])
def test_exif_orientation_matches_pillow(orientation, format):
    file = encode_with_orientation(PHOTO, orientation, format)
    expected = np.asarray(ImageOps.exif_transpose(open_image(file)))
    actual, (geometry,) = load_images(file)
    np.testing.assert_array_equal(actual[0], expected)
    np.testing.assert_array_equal(load_pixels(file, (-1, *expected.shape))[0], expected)
    assert (geometry.height, geometry.width) == expected.shape[:2]


def test_exif_false_ignores_the_orientation():
    np.testing.assert_array_equal(
        load_pixels(encode_with_orientation(PHOTO, 6), exif=False)[0], PHOTO
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("target_mode", ["L", "LA", "RGB", "RGBA"])
@pytest.mark.parametrize(
    ("mode", "format"),
    [("1", "PNG"), ("LA", "PNG"), ("P", "GIF"), ("P", "PNG"), ("CMYK", "TIFF"), ("RGB", "BMP")],
)
def test_every_mode_is_converted_to_the_input_channels(mode, format, target_mode):
    image = Image.fromarray(PHOTO).convert(mode)
    actual = load_pixels(encode_image(image, format), (-1, -1, -1, len(target_mode)))[0]
    np.testing.assert_array_equal(actual, np.atleast_3d(image.convert("RGBA").convert(target_mode)))


@pytest.mark.filterwarnings("error")
def test_palette_transparency_becomes_alpha():
    image = Image.new("P", (1, 1))
    image.putpalette([200, 100, 50, 0, 0, 0])
    file = encode_image(image, transparency=b"\x07\x09")
    assert load_pixels(file).ravel().tolist() == [200, 100, 50]
    assert load_pixels(file, (-1, -1, -1, 4)).ravel().tolist() == [200, 100, 50, 7]


@pytest.mark.parametrize("pixel", [[200, 100, 50, 0], [200, 100, 50, 3], [90, 0]])
def test_resizing_preserves_the_color_of_transparent_pixels(pixel):
    file = encode_image(np.full((5, 5, len(pixel)), pixel, "u1"))
    assert load_pixels(file, (-1, 2, 2, len(pixel))).reshape(4, -1).tolist() == [pixel] * 4


def test_16_bit_values_are_scaled_for_uint8():
    file = encode_image(np.array([[0, 257 * 100, 65535]], "u2"))
    assert load_pixels(file)[0, 0].tolist() == [[0] * 3, [100] * 3, [255] * 3]


HIGH_DEPTH_ENCODERS = [
    *((channels, encode_16_bit_png) for channels in (1, 2, 3, 4)),
    *(
        (channels, lambda array, order=order, deflate=deflate: encode_tiff(array, order, deflate))
        for channels in (1, 3, 4)
        for order in "<>"
        for deflate in (False, True)
    ),
]


@pytest.mark.parametrize(("channels", "encode"), HIGH_DEPTH_ENCODERS)
def test_16_bit_values_are_decoded_exactly(channels, encode):
    values, shape = generate_noise(5, 7, channels, "u2"), (-1, -1, -1, channels)
    for dtype in ("uint16", "int32"):
        np.testing.assert_array_equal(load_pixels(encode(values), shape, dtype)[0], values)
    actual = load_pixels(encode(values), shape, "float32", pixels="0-1")[0]
    np.testing.assert_allclose(actual, values / 65535, atol=2e-7)


def test_16_bit_color_is_resized_and_converted_at_full_depth():
    file = encode_16_bit_png(np.full((5, 5, 3), [65535, 40000, 300]))
    assert load_pixels(file, (-1, 2, 2, 4), "uint16")[0, 0, 0].tolist() == [
        65535,
        40000,
        300,
        65535,
    ]
    assert load_pixels(file, GRAY, "uint16")[0, 0, 0].tolist() == [43109]
    with pytest.raises(BadRequest, match="-32768 to 32767"):
        load_pixels(file, (-1, 2, 2, 3), "int16")


def test_undecodable_bit_depth_is_rejected_for_wide_dtypes():
    file = bytearray(encode_image(PHOTO, "AVIF"))
    file[file.index(b"av1C") + 6] |= 0x40
    pixi = file.index(b"pixi") + 9
    file[pixi : pixi + 3] = [10] * 3
    with pytest.raises(BadRequest, match=r"10 bits.*PNG"):
        load_pixels(bytes(file), (-1, -1, -1, 3), "uint16")
    premultiplied = encode_tiff(np.full((2, 2, 4), 65535, "u2"), alpha=1)
    assert (load_pixels(premultiplied) == 255).all()
    with pytest.raises(BadRequest, match=r"16 bits.*PNG"):
        load_pixels(premultiplied, (-1, -1, -1, 3), "float32", pixels="0-1")


@pytest.mark.parametrize("dtype", ["i2", "i4"])
@pytest.mark.parametrize("order", "<>")
def test_signed_tiff_values_are_preserved_or_rejected(dtype, order):
    def encode_values(*values):
        return encode_tiff(np.array(values, dtype).reshape(1, -1, 1), order)

    assert load_pixels(encode_values(100, 255), GRAY).ravel().tolist() == [100, 255]
    assert load_pixels(encode_values(-1000, 3000), GRAY, "int16").ravel().tolist() == [-1000, 3000]
    assert load_pixels(
        encode_values(-9, 300), GRAY, "float32", pixels="0-255"
    ).ravel().tolist() == [-9, 300]
    with pytest.raises(BadRequest, match=r"0 to 255.*-1 to 5"):
        load_pixels(encode_values(-1, 5), GRAY)
    with pytest.raises(BadRequest, match=r"0 to 255.*0 to 3000"):
        load_pixels(encode_values(0, 3000), GRAY, "float32", pixels="0-1")


def test_large_int32_values_stay_exact():
    values = np.array([[[2**31 - 1], [2**24 + 1]]], "i4")
    np.testing.assert_array_equal(load_pixels(encode_tiff(values), GRAY, "int32")[0], values)


@pytest.mark.parametrize(("dtype", "channels"), [("i1", 1), ("u4", 1), ("f4", 1), ("i2", 3)])
def test_unsupported_tiff_dtypes_are_rejected(dtype, channels):
    with pytest.raises(BadRequest, match=r"a TIFF.*x-npy"):
        load_pixels(encode_tiff(np.ones((2, 2, channels), dtype)))


def test_heic_error_suggests_conversion():
    with pytest.raises(BadRequest, match=r"HEIC.*Convert it to JPEG"):
        load_pixels(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(100))


@pytest.mark.parametrize(
    "encode_base64",
    [
        lambda file: base64.b64encode(file),
        lambda file: json.dumps(base64.b64encode(file).decode()).encode() + b"\n",
        lambda file: json.dumps(base64.encodebytes(file).decode()).replace("/", "\\/").encode(),
        lambda file: "data:image/png;base64," + base64.urlsafe_b64encode(file).decode(),
    ],
)
def test_base64_variants_are_decoded(encode_base64):
    np.testing.assert_array_equal(
        load_pixels(encode_base64(encode_image(generate_noise(20, 20))))[0], generate_noise(20, 20)
    )


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF", "GIF", "BMP"])
@pytest.mark.filterwarnings("ignore")
def test_corrupt_file_is_decoded_or_rejected(format):
    complete_file, rng = encode_image(generate_noise(16, 16), format), np.random.default_rng(0)
    with pytest.raises(BadRequest):
        load_pixels(complete_file[: len(complete_file) // 2])
    for _ in range(100):
        file = bytearray(complete_file)
        file[rng.integers(min(len(file), 700))] = rng.integers(256)
        try:
            assert load_pixels(bytes(file), (-1, 8, 8, 3), max_pixels=10**5).shape == (1, 8, 8, 3)
        except BadRequest as error:
            assert error.http_status in (400, 413)
