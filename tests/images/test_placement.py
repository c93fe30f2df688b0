import numpy as np
import pytest

from inference_kit.errors import UsageError
from tests.images.support import (
    encode_image,
    encode_with_orientation,
    load_images,
    load_pixels,
)

RESIZE_OPTIONS = [
    {},
    {"resize": "crop"},
    {"resize": "pad"},
    {"resize_to": 110},
    {"resize_to": (70, 120)},
]
RESIZE_OPTIONS += [{"resize": mode, "interpolation": "tf-bilinear"} for mode in ("crop", "pad")]


@pytest.mark.parametrize(
    ("resize", "row", "column"),
    [("stretch", [0, 200, 200, 0], 200), ("crop", [200] * 4, 200), ("pad", [0, 200, 200, 0], 0)],
)
def test_resize_modes_position_the_image(resize, row, column):
    wide = np.zeros((40, 80), "u1")
    wide[:, 20:60] = 200
    actual = load_pixels(encode_image(wide), (-1, 40, 40, 1), resize=resize)[0, ..., 0]
    assert (actual[20, [2, 14, 25, 37]].tolist(), actual[2, 20]) == (row, column)


@pytest.mark.parametrize("options", RESIZE_OPTIONS)
def test_boxes_and_masks_map_back_to_the_original_image(options):
    for height, width in np.random.default_rng(0).integers(60, 120, (10, 2)).tolist():
        box = [width // 2 - 15, height // 2 - 5, width // 2 + 8, height // 2 + 17]
        original = np.zeros((height, width), "u1")
        original[box[1] : box[3], box[0] : box[2]] = 255
        model_input, (geometry,) = load_images(
            encode_with_orientation(np.rot90(original), 6), (-1, 90, 100), **options
        )
        mask = model_input[0] > 127
        rows, columns = mask.nonzero()
        input_box = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        np.testing.assert_allclose(geometry.boxes(input_box), box, atol=0.9)
        fractions = [input_box[[1, 0, 3, 2]] / [90, 100, 90, 100]]
        np.testing.assert_allclose(
            geometry.boxes(fractions, "yxyx", normalized=True), [box], atol=0.9
        )
        assert (geometry.mask(mask) != (original > 0)).sum() <= 23 * 2
        assert (geometry.mask(mask[::2, ::2]) != (original > 0)).sum() <= 23 * 4


def test_boxes_are_clipped_and_cropped_mask_pixels_are_filled():
    file = encode_image(np.zeros((2, 6), "u1"))
    (padded,), (cropped,) = (
        load_images(file, (-1, 6, 6), resize=mode)[1] for mode in ("pad", "crop")
    )
    assert padded.boxes([[0, 0, 6, 6]]).tolist() == [[0, 0, 6, 2]]
    assert padded.boxes([]).shape == (0, 4)
    assert cropped.mask([[1, 2]], fill=9).tolist() == [[9, 9, 1, 2, 9, 9]] * 2
    assert cropped.mask(np.ones((3, 3, 5))).shape == (2, 6, 5)
    with pytest.raises(UsageError, match="last axis of 4"):
        padded.boxes([[1, 2, 3, 4, 0.9]])


@pytest.mark.parametrize(
    ("order", "box"),
    [
        ("xyxy", [1, 2, 5, 4]),
        ("yxyx", [2, 1, 4, 5]),
        ("xywh", [1, 2, 4, 2]),
        ("cxcywh", [3, 3, 4, 2]),
    ],
)
def test_box_orders_are_converted_to_xyxy(order, box):
    (geometry,) = load_images(encode_image(np.zeros((20, 30), "u1")), (-1, 10, 10))[1]
    assert geometry.boxes(box, order).tolist() == [3, 4, 15, 8]
    np.testing.assert_allclose(geometry.boxes(np.divide(box, 10), order, True), [3, 4, 15, 8])
    with pytest.raises(UsageError, match="in pixels"):
        geometry.boxes(np.multiply(box, 10), order, normalized=True)
