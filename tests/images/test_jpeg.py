"""The default JPEG path matches Pillow's full decode and bilinear resize within one level."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from inference_kit.errors import BadRequest
from tests.images.support import (
    encode_image,
    encode_with_orientation,
    generate_noise,
    generate_photo,
    load_pixels,
    open_image,
)


def resize_with_pillow(file, height, width):
    return np.asarray(open_image(file).convert("RGB").resize((width, height), Image.BILINEAR), int)


@pytest.mark.parametrize(("period", "side"), [(6, 224), (2, 224), (3, 32), (9, 3), (16, 96)])
@pytest.mark.parametrize("color", [(255, 255, 255), (255, 0, 0)])
def test_fine_stripes_are_not_aliased(period, side, color):
    is_lit = np.arange(1920) % period < period // 2
    pixels = np.broadcast_to((is_lit[:, None] * color).astype("u1"), (1920, 1920, 3))
    file = encode_image(pixels, "JPEG", quality=90)
    actual = load_pixels(file, (-1, side, side, 3))[0]
    assert np.abs(actual - resize_with_pillow(file, side, side)).max() <= 1


@given(
    size=st.tuples(st.integers(1, 300), st.integers(1, 300)),
    target=st.tuples(st.integers(5, 70), st.integers(5, 70)),
    mode=st.sampled_from(["RGB", "L", "CMYK"]),
    orientation=st.integers(1, 8),
    resize=st.sampled_from(["stretch", "crop", "pad"]),
    save_options=st.fixed_dictionaries(
        {"subsampling": st.integers(0, 2), "progressive": st.booleans()}
    ),
)
def test_fast_path_equals_the_general_path(size, target, mode, orientation, resize, save_options):
    image = Image.fromarray(generate_noise(*size)).convert(mode)
    file, shape = (
        encode_with_orientation(image, orientation, "JPEG", **save_options),
        (-1, *target, 3),
    )
    expected = load_pixels(file, shape, resize=resize, fast_jpeg=False).astype(int)
    assert np.abs(load_pixels(file, shape, resize=resize) - expected).max() <= 1


@pytest.mark.parametrize("orientation", range(1, 9))
def test_fast_path_crops_after_exif_transposition(orientation):
    file, shape = (
        encode_with_orientation(generate_photo(103, 201), orientation, "JPEG"),
        (-1, 36, 44, 3),
    )
    for options in ({"resize": "crop"}, {"resize_to": 50}):
        fast, exact = (load_pixels(file, shape, fast_jpeg=on, **options) for on in (True, False))
        assert np.abs(fast - exact.astype(int)).max() <= 1


@pytest.mark.parametrize("options", [{"fast_jpeg": False}, {"interpolation": "bilinear"}])
def test_disabling_the_fast_path_gives_exactly_pillows_pixels(options):
    file = encode_image(generate_photo(403, 601), "JPEG")
    actual = load_pixels(file, (-1, 36, 44, 3), **options)[0]
    np.testing.assert_array_equal(actual, resize_with_pillow(file, 36, 44))


def test_libjpeg_warnings_are_handled_as_by_pillow():
    file = encode_image(generate_photo(40, 40), "JPEG")
    with_extraneous_bytes = file.replace(b"\xff\xda", b"\0\0\xff\xda")
    actual = load_pixels(with_extraneous_bytes, (-1, 8, 8, 3))[0]
    np.testing.assert_array_equal(actual, resize_with_pillow(file, 8, 8))
    with pytest.raises(BadRequest, match="truncated"):
        load_pixels(file[:-100], (-1, 8, 8, 3))
