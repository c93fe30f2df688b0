from datetime import date

import pytest

from inference_kit.errors import UsageError
from inference_kit.tools import targets
from tests.packaging_support import create_files


def test_image_uris():
    assert targets.get_target("2.19.0", "arm").get_image_uri("cn-north-1") == (
        "727897471807.dkr.ecr.cn-north-1.amazonaws.com.cn/"
        "tensorflow-inference-arm64:2.19.0-cpu-py312-ubuntu22.04-sagemaker"
    )
    assert targets.get_target().get_image_uri("us-east-1", gpu=True) == (
        "763104351884.dkr.ecr.us-east-1.amazonaws.com/"
        "tensorflow-inference:2.21.0-gpu-py312-cu129-amzn2023-sagemaker"
    )
    graviton_uri = targets.get_target("2.16", "arm").get_image_uri("us-east-1")
    assert graviton_uri.endswith("-graviton:2.16.1-cpu-py310-ubuntu20.04-sagemaker")


@pytest.mark.parametrize(
    ("version", "arch", "end_of_patch", "hint"),
    [
        ("2.16", "x86", date(2025, 3, 7), "--image 2.21"),
        ("2.18", "arm", date(2025, 10, 24), "--image 2.19"),
        ("2.19", "arm", date(2026, 3, 11), "--arch x86"),
        ("2.20", "x86", date(2027, 8, 20), "--image 2.21"),
        ("2.21", "x86", date(2027, 11, 20), "Upgrade inference-kit"),
    ],
)
def test_the_warning_starts_on_the_day_after_the_end_of_patch(version, arch, end_of_patch, hint):
    image = targets.get_target(version, arch)
    assert targets.get_end_of_patch_warning(image, end_of_patch) is None
    warning = targets.get_end_of_patch_warning(
        image, date.fromordinal(end_of_patch.toordinal() + 1)
    )
    assert str(end_of_patch) in warning and hint in warning


@pytest.mark.parametrize("content", ["", "[]", '{"image": "2.21"}', '{"image": 2, "arch": "x86"}'])
def test_a_malformed_manifest_is_rejected(tmp_path, content):
    with pytest.raises(UsageError, match=r"inference-kit\.json is malformed"):
        targets.read_archive_target(create_files(tmp_path, {targets.MANIFEST: content}))
