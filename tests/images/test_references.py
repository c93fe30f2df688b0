"""Each image option reproduces the pixels of its reference library."""

import io

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageOps

from inference_kit.errors import BadRequest, UsageError
from inference_kit.options import Options
from tests.images.support import (
    encode_image,
    encode_with_orientation,
    generate_noise,
    load_pixels,
    open_image,
)

# An image's height and width, then the input's: larger, smaller, both, thin and equal.
SIZES = [(1, 1, 4, 4), (64, 48, 32, 24), (30, 40, 30, 17), (3, 200, 9, 9), (20, 20, 20, 20)]
SIZES += np.random.default_rng(0).integers(2, [300, 300, 70, 70], (20, 4)).tolist()


def generate_cases():
    for height, width, *size in SIZES:
        yield generate_noise(height, width), tuple(size), (-1, *size, 3)


def load_floats(photo, shape, **options):
    return load_pixels(encode_image(photo), shape, "float32", pixels="0-255", **options)[0]


@pytest.mark.parametrize("name", ["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"])
def test_resize_matches_pillow(name):
    for photo, size, shape in generate_cases():
        file = encode_image(photo, "JPEG")
        expected = open_image(file).resize(size[::-1], Image.Resampling[name.upper()])
        np.testing.assert_array_equal(load_pixels(file, shape, interpolation=name)[0], expected)


def test_crop_matches_pillow_fit():
    for photo, size, shape in generate_cases():
        expected = ImageOps.fit(Image.fromarray(photo), size[::-1], Image.BICUBIC)
        actual = load_floats(photo, shape, resize="crop", interpolation="bicubic")
        np.testing.assert_allclose(actual, expected, atol=1)


@pytest.mark.parametrize("method", ["bilinear", "bicubic", "nearest", "area"])
def test_resize_matches_tf_image_resize(method):
    for photo, size, shape in generate_cases():
        expected = tf.image.resize(photo, size, method).numpy()
        np.testing.assert_allclose(
            load_floats(photo, shape, interpolation=f"tf-{method}"), expected, atol=0.01
        )
        levels = load_pixels(encode_image(photo), shape, interpolation=f"tf-{method}")[0]
        np.testing.assert_allclose(levels, expected.clip(0, 255), atol=0.51)


def test_pad_matches_tf_image_resize_with_pad():
    for photo, size, shape in generate_cases():
        if min(photo.shape[:2]) * min(size) > max(photo.shape[:2]):  # else TensorFlow raises
            actual = load_floats(photo, shape, resize="pad", interpolation="tf-bilinear")
            np.testing.assert_allclose(actual, tf.image.resize_with_pad(photo, *size), atol=0.01)


def test_crop_matches_keras_crop_to_aspect_ratio():
    for photo, size, shape in generate_cases():
        actual = load_floats(photo, shape, resize="crop", interpolation="tf-bilinear")
        expected = keras.preprocessing.image.smart_resize(photo.astype("f4"), size)
        np.testing.assert_allclose(actual, expected, atol=0.01)
        layer = keras.layers.Resizing(*size, crop_to_aspect_ratio=True)
        np.testing.assert_allclose(actual, layer(photo.astype("f4")), atol=0.01)


@pytest.mark.parametrize("resize", ["stretch", "crop"])
def test_nearest_matches_keras_load_img(resize):
    for photo, size, shape in generate_cases():
        file = encode_with_orientation(photo, 6, "JPEG")
        expected = keras.utils.load_img(
            io.BytesIO(file), target_size=size, keep_aspect_ratio=resize == "crop"
        )
        actual = load_pixels(file, shape, interpolation="nearest", exif=False, resize=resize)
        np.testing.assert_array_equal(actual[0], expected)


def resize_and_crop(image, shorter, side, offset):
    """Reproduce resize and center_crop of Transformers and torchvision."""
    short, long = sorted(image.size)
    size = (shorter, int(shorter * long / short))
    image = image.resize(size if image.width <= image.height else size[::-1], Image.BICUBIC)
    left, top = offset(image.width - side), offset(image.height - side)
    return np.asarray(image.crop((left, top, left + side, top + side)))


@pytest.mark.parametrize(
    ("resize", "offset"),
    [
        ("stretch", lambda margin: margin // 2),
        ("crop-torchvision", lambda margin: round(margin / 2)),
    ],
)
def test_resize_to_matches_transformers_and_torchvision(resize, offset):
    mean, std, shorter = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), int(28 / 0.875)
    options = {"interpolation": "bicubic", "resize_to": shorter, "mean": mean, "std": std}
    for photo, _, _ in generate_cases():
        file = encode_image(photo, "JPEG")
        expected = (resize_and_crop(open_image(file), shorter, 28, offset) / 255 - mean) / std
        actual = load_pixels(
            file, (-1, 3, 28, 28), "float32", pixels="0-1", resize=resize, **options
        )
        np.testing.assert_allclose(actual[0], expected.transpose(2, 0, 1), atol=1e-6)


def test_resize_to_smaller_than_the_input_is_padded():
    photo = generate_noise(50, 80)
    expected = np.asarray(Image.fromarray(photo).resize((15, 32), Image.BILINEAR))
    actual = load_pixels(encode_image(photo), (-1, 28, 20, 3), resize_to=(32, 15))[0]
    np.testing.assert_array_equal(actual, np.pad(expected[2:30], [(0, 0), (3, 2), (0, 0)]))


def test_resize_to_sets_the_size_of_a_variable_input():
    assert load_pixels(encode_image(generate_noise(50, 80)), resize_to=20).shape == (1, 20, 32, 3)


@pytest.mark.parametrize(
    ("scale", "keras_mode"), [("signed", "tf"), ("imagenet", "torch"), ("caffe", "caffe")]
)
def test_pixel_scales_match_keras(scale, keras_mode):
    photo = generate_noise(4, 6)
    expected = keras.applications.imagenet_utils.preprocess_input(
        photo.astype("f4"), mode=keras_mode
    )
    actual = load_pixels(encode_image(photo), (-1, 4, 6, 3), "float32", pixels=scale)[0]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(("mean", "std"), [(120, 60), ([1, 2, 3], None), (None, np.arange(1, 4))])
def test_mean_and_std_are_applied(mean, std):
    photo = generate_noise(4, 6)
    expected = (photo - np.array(mean or 0)) / (1 if std is None else std)
    np.testing.assert_allclose(
        load_floats(photo, (-1, 4, 6, 3), mean=mean, std=std), expected, rtol=1e-6
    )


@pytest.mark.parametrize(
    ("shape", "dtype", "message"),
    [((-1, 4, 6, 1), "float32", "for 3"), (None, "uint8", "integers")],
)
def test_inapplicable_mean_is_rejected(shape, dtype, message):
    with pytest.raises(BadRequest, match=message):
        load_pixels(
            encode_image(generate_noise(4, 6)), shape, dtype, pixels="0-1", mean=(0.1, 0.2, 0.3)
        )


@pytest.mark.parametrize(
    "options",
    [
        {"mean": 0.5},
        {"pixels": "imagenet", "std": 0.5},
        {"pixels": "0-1", "std": (1, 0, 1)},
        {"pixels": "0-1", "mean": "0.5"},
        {"resize_to": 0},
        {"resize_to": 25.6},
        {"resize_to": 256, "resize": "pad"},
        {"resize": "crop-torchvision"},
        {"interpolation": "cubic"},
    ],
)
def test_invalid_image_options_are_rejected(options):
    with pytest.raises(UsageError, match=list(options)[-1]):
        Options(**options)
