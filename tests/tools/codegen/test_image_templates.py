import base64

import numpy as np
import pytest

from tests.images.support import encode_image, encode_with_orientation, open_image
from tests.tools.codegen.generation import create_endpoint, run_generate

# An image's width and height, and the bounding box of a white rectangle in it.
SCENES = [((120, 80), [50, 30, 80, 50]), ((60, 100), [10, 40, 30, 70])]
DETECTION = ("--template", "detection")


def draw_scene(size, box):
    pixels = np.zeros((size[1], size[0], 3), "u1")
    pixels[box[1] : box[3], box[0] : box[2]] = 255
    return pixels


FILES = [
    encode_image(draw_scene(*SCENES[0])),
    encode_with_orientation(np.rot90(draw_scene(*SCENES[1])), 6),
]
BOTH_SCENES = {"instances": [{"b64": base64.b64encode(file).decode()} for file in FILES]}


def find_white_box(x):
    """Return top, left, bottom and right, in the input's pixels."""
    coordinates = np.argwhere(x[0, ..., 0] > 127)
    return np.concatenate([coordinates.min(0), coordinates.max(0) + 1])


def detect_objects(x):
    return {
        "detection_boxes": [[find_white_box(x) / np.tile(x.shape[1:3], 2)] * 3],
        "detection_scores": [[0.875, 0.25, 0.75]],
        "detection_classes": [[2, 1, 1]],
        "num_detections": [2],
        "raw_detection_boxes": np.zeros((1, 50, 4)),
        "detection_multiclass_scores": np.zeros((1, 3, 3)),
    }


@pytest.mark.parametrize(
    ("graph", "flags"),
    [
        ("detector", []),
        ("detector", ["--resize-to", "150"]),
        ("float_detector", ["--pixels", "0-255", "--resize", "pad"]),
        ("fixed_detector", ["--resize", "crop", "--interpolation", "tf-bilinear"]),
    ],
)
def test_boxes_are_in_original_image_coordinates(tmp_path, graph, flags):
    endpoint = create_endpoint(tmp_path, graph, detect_objects, *DETECTION, *flags, labels="a\nb")
    predictions = endpoint.invoke(BOTH_SCENES).json["predictions"]
    predictions += endpoint.invoke(draw_scene(*SCENES[0])).json["predictions"]
    for prediction, (_, box) in zip(predictions, [*SCENES, SCENES[0]], strict=True):
        np.testing.assert_allclose(prediction.pop("boxes"), [box], atol=0.7)
        assert prediction == {"scores": [0.875], "classes": [2], "labels": ["b"]}
    assert "uint8 arrays" in endpoint.invoke(np.zeros((1, 96, 128, 3), "f4")).error


@pytest.mark.parametrize(
    ("flags", "labels", "expected"),
    [
        ([], "background\ncat\ndog", ["dog", "cat"]),
        (["--first-class", "0"], "bird\ncat\ndog", ["dog", "cat"]),
        (
            [],
            "item {\n  id: 1\n  name: 'cat'\n}\nitem {\n  id: 2\n  name: 'dog'\n}",
            ["dog", "cat"],
        ),
        ([], "1 cat\n3 dog\n2 bird", ["bird", "cat"]),
        ([], "1 cat\n3 dog", [None, "cat"]),
        ([], '["cat", "dog"]', ["dog", "cat"]),
        (["--min-score", "0.9"], "cat\ndog", []),
    ],
)
def test_class_ids_are_mapped_to_labels(tmp_path, flags, labels, expected):
    flags = (*DETECTION, "--threshold", "0.125", *flags)
    endpoint = create_endpoint(tmp_path, "detector", detect_objects, *flags, labels=labels)
    (prediction,) = endpoint.invoke(FILES[0], "image/png").json["predictions"]
    assert prediction["labels"] == expected and len(prediction["boxes"]) == len(expected)


def test_threshold_parameter_overrides_the_default(tmp_path):
    endpoint = create_endpoint(tmp_path, "detector", detect_objects, *DETECTION)
    response = endpoint.invoke(BOTH_SCENES | {"parameters": {"threshold": 0.1}})
    assert [row["scores"] for row in response.json["predictions"]] == [[0.875, 0.25]] * 2
    assert "top_k" in endpoint.invoke(BOTH_SCENES | {"parameters": {"top_k": 1}}).error


@pytest.mark.parametrize("accept", ["application/json", "application/x-npz, application/json"])
def test_detection_counts_may_differ_between_images(tmp_path, accept):
    def detect_in_wide_images(x):
        return detect_objects(x) | {"num_detections": [3 * (x.shape[2] > x.shape[1])]}

    endpoint = create_endpoint(
        tmp_path, "detector", detect_in_wide_images, *DETECTION, labels="a\nb"
    )
    wide, tall = endpoint.invoke(BOTH_SCENES, accept=accept).json["predictions"]
    assert (wide["labels"], wide["boxes"]) == (["b", "a"], [SCENES[0][1]] * 2)
    assert tall == {"boxes": [], "scores": [], "classes": [], "labels": []}


def test_flags_name_other_outputs_and_box_formats(tmp_path):
    def detect_xyxy(x):
        return {"a": [[0.875]], "b": [[find_white_box(x)[[1, 0, 3, 2]]]]}

    flags = ("--outputs", "b,a", "--box-format", "xyxy-pixels")
    endpoint = create_endpoint(tmp_path, "unnamed", detect_xyxy, *flags)
    assert len(endpoint.invoke(BOTH_SCENES, accept="application/jsonlines").text.splitlines()) == 2
    boxes = [row["boxes"] for row in endpoint.invoke(BOTH_SCENES).json["predictions"]]
    np.testing.assert_allclose(boxes, [[box] for _, box in SCENES], atol=0.7)


@pytest.mark.parametrize(
    ("graph", "flags", "labels", "message"),
    [
        ("unnamed", DETECTION, None, "--outputs BOXES,SCORES"),
        ("unnamed", [*DETECTION, "--outputs", "a,b"], None, "--outputs BOXES,SCORES"),
        ("unnamed", [*DETECTION, "--outputs", "b,a"], None, "--box-format"),
        ("float_detector", DETECTION, None, "--pixels"),
        ("detector", [*DETECTION, "--first-class", "1"], "0 a\n1 b", "Remove --first-class"),
        (
            "image_encoder",
            ["--template=segmentation", "--pixels=0-1"],
            None,
            "[rows, height, width]",
        ),
        ("class_scores", ["--template=segmentation"], "1 a\n2 b", "expected 0 to 1"),
    ],
)
def test_missing_or_conflicting_settings_are_rejected(
    tmp_path, capsys, graph, flags, labels, message
):
    assert run_generate(tmp_path, graph, *flags, labels=labels) == 1
    assert message in capsys.readouterr().err


def test_image_embeddings_use_the_image_processor(tmp_path):
    files = {
        "config.json": {"model_type": "vit", "architectures": ["ViTModel"], "image_size": 8},
        "preprocessor_config.json": {"size": 8},
    }
    endpoint = create_endpoint(
        tmp_path, "image_encoder", lambda x: {"embeddings": x[:, 0, 0]}, files=files
    )
    assert endpoint.invoke(FILES[0], "image/png").json == {"predictions": [[-1, -1, -1]]}


SEGMENTERS = {
    "class_scores": (lambda x: np.stack([255 - x[..., 0], x[..., 0]], -1), []),
    "class_ids": (lambda x: x[..., 0] > 127, ["--resize", "pad"]),
    "probability": (lambda x: x[..., :1] / 255, []),
    "unbatched_logit": (lambda x: x[..., :1] - 127.0, ["--activation", "sigmoid"]),
    "channels_first": (lambda x: np.stack([255 - x[:, 0], x[:, 0]], 1)[..., ::2, ::2], []),
}


def create_segmenter(directory, graph, *flags, labels=None):
    function, default_flags = SEGMENTERS[graph]
    flags = ("--template", "segmentation", *default_flags, *flags)
    return create_endpoint(directory, graph, lambda x: {"y": function(x)}, *flags, labels=labels)


@pytest.mark.parametrize("graph", SEGMENTERS)
def test_masks_have_the_original_image_size(tmp_path, graph):
    predictions = create_segmenter(tmp_path, graph).invoke(BOTH_SCENES).json["predictions"]
    for prediction, scene in zip(predictions, SCENES, strict=True):
        mask = np.asarray(open_image(base64.b64decode(prediction["b64"])))
        assert (mask != (draw_scene(*scene)[..., 0] > 0)).sum() <= 30


def test_labelled_mask_is_returned_as_json_and_as_png(tmp_path):
    flags = ("--resize", "crop", "--image-size", "80")
    endpoint = create_segmenter(tmp_path, "class_scores", *flags, labels="sky\nsun")
    (prediction,) = endpoint.invoke(FILES[0], "image/png").json["predictions"]
    assert prediction["labels"] == {"0": "sky", "1": "sun"}
    png = endpoint.invoke(FILES[0], "image/png", accept="image/png").body
    assert png == base64.b64decode(prediction["mask"]["b64"])
    assert np.asarray(open_image(png))[40, [5, 30, 60, 110]].tolist() == [255, 0, 1, 255]
