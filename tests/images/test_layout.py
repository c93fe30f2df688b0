import numpy as np
import pytest

from inference_kit.errors import BadRequest
from inference_kit.images import is_image_array
from inference_kit.options import Options
from tests.images.support import (
    encode_image,
    generate_noise,
    load_images,
    load_pixels,
    make_spec,
)

PHOTO = generate_noise(7, 6)
LAYOUTS = [
    ((-1, 3, 8, 5), (1, 3, 8, 5)),
    ((-1, 8, 5), (1, 8, 5)),
    ((-1, 7, 6, 1), (1, 7, 6, 1)),
    ((8, 5, 3), (8, 5, 3)),
    ((-1, -1, 3), (7, 6, 3)),
    ((1, 8, -1, 4), (1, 8, 6, 4)),
    (None, (1, 7, 6, 3)),
]


@pytest.mark.parametrize(("input_shape", "shape"), LAYOUTS)
def test_signature_determines_the_layout(input_shape, shape):
    assert load_pixels(encode_image(PHOTO), input_shape).shape == shape


@pytest.mark.parametrize("input_shape", [input_shape for input_shape, _ in LAYOUTS])
@pytest.mark.parametrize("options", [{}, {"resize": "pad"}, {"resize_to": 9}])
def test_uint8_array_is_treated_like_a_png(input_shape, options):
    expected, geometry = load_images(
        encode_image(PHOTO), input_shape, "float32", pixels="signed", **options
    )
    for array in (PHOTO, PHOTO[None], np.asfortranarray(PHOTO)):
        assert is_image_array(array, make_spec(input_shape, "float32"), Options(pixels="signed"))
        actual, pictures = load_images(array, input_shape, "float32", pixels="signed", **options)
        np.testing.assert_array_equal(actual, expected)
        assert pictures == geometry


@pytest.mark.parametrize(
    ("input_shape", "array_shape"),
    [
        ((-1, 3, 7, 6), (2, 3, 7, 6)),
        ((-1, 3, 2, 2), (2, 3, 2, 2)),
        ((-1, 3, -1, -1), (2, 3, 7, 6)),
        ((-1, 7, 6), (2, 7, 6)),
        ((-1, 7, 6, 1), (2, 7, 6)),
        ((-1, 7, 6, 1), (7, 6)),
        ((-1, 7, 6, 3), (0, 7, 6, 3)),
    ],
)
def test_array_in_the_input_layout_is_only_scaled(input_shape, array_shape):
    array = np.random.default_rng(0).integers(0, 256, array_shape, "u1")
    actual = load_pixels(array, input_shape, "float32", pixels="0-1")
    assert actual.ndim == len(input_shape)
    np.testing.assert_allclose(actual.ravel(), array.ravel() / 255, rtol=1e-6)


@pytest.mark.parametrize(
    ("input_shape", "array_shape"),
    [((-1, 7, 6, 3), (3, 7, 6)), ((-1, 7, 6, 1), (5, 42)), ((-1, 7, 6, 3), (1, 0, 6, 3))],
)
def test_array_without_an_image_shape_is_rejected(input_shape, array_shape):
    with pytest.raises(BadRequest, match="height, width, channels"):
        load_pixels(np.zeros(array_shape, "u1"), input_shape, "float32", pixels="0-1")


@pytest.mark.parametrize(
    ("array", "input_shape", "dtype", "scale"),
    [
        (PHOTO, (-1, 7, 6, 3), "float32", None),
        (PHOTO.astype("f4"), (-1, 7, 6, 3), "float32", "0-1"),
        (PHOTO[0], (-1, 3), "float32", "0-1"),
        (PHOTO[0, :1], (1, 3), "float32", "0-1"),
        (PHOTO[0], None, "float32", "0-1"),
        (PHOTO[None, ..., 0], (-1, 7, 6), "int64", "0-1"),
    ],
)
def test_other_arrays_are_not_treated_as_images(array, input_shape, dtype, scale):
    assert not is_image_array(array, make_spec(input_shape, dtype), Options(pixels=scale))


def test_pixels_returned_by_a_hook_are_not_cropped_again():
    cropped = load_pixels(encode_image(PHOTO), (-1, 5, 5, 3), pixels="0-255", resize_to=8)
    np.testing.assert_array_equal(
        load_pixels(cropped, (-1, 5, 5, 3), pixels="0-255", resize_to=8), cropped
    )


@pytest.mark.parametrize("input_shape", [(1, -1, -1, 3), (-1, -1, 3)])
def test_separate_pictures_returns_one_batch_per_image(input_shape):
    for value in ([encode_image(PHOTO), encode_image(PHOTO[:5])], np.stack([PHOTO, PHOTO[::-1]])):
        arrays, pictures = load_images(value, input_shape, "uint8", True, separate_pictures=True)
        assert arrays.shape == (2,)
        for image, array, geometry in zip(value, arrays, pictures, strict=True):
            np.testing.assert_array_equal(array, load_pixels(image, input_shape), strict=True)
            assert [geometry] == load_images(image, input_shape)[1]
