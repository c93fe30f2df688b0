"""An export from the latest TensorFlow is rejected for each image that cannot load it."""

import pytest

from inference_kit.tools import targets
from inference_kit.tools.operations import find_unsupported_operations, read_graph_requirements
from tests.packaging_support import get_package_models, run_cli


@pytest.mark.parametrize(
    ("model", "rejecting_images", "description"),
    [
        ("webp", ["2.19"], "DecodeWebP (added in 2.20)"),
        ("jxl", ["2.19", "2.20"], "DecodeJxl (added in 2.21)"),
        (
            "int64_list_shape",
            ["2.19", "2.20"],
            "TensorListGetItem with this Tshape (added in 2.21)",
        ),
        (
            "new_attribute",
            ["2.19", "2.20", "2.21"],
            "BatchFunction with this num_warmup_batch_threads (added in 2.22)",
        ),
        ("default_attribute", [], None),
        ("stateful", [], None),
    ],
)
def test_operations_and_attributes_are_checked_per_image(model, rejecting_images, description):
    requirements = read_graph_requirements(get_package_models() / model / "1")
    for image in ("2.19", "2.20", "2.21"):
        expected = [description] if image in rejecting_images else []
        assert find_unsupported_operations(requirements, targets.get_target(image)) == expected


def test_package_names_the_operation_that_the_image_lacks(tmp_path, capsys):
    archive = tmp_path / "model.tar.gz"
    assert run_cli("package", get_package_models() / "webp", "--arch", "arm", "-o", archive) == 1
    assert "DecodeWebP (added in 2.20)" in capsys.readouterr().err
    assert not archive.exists()
