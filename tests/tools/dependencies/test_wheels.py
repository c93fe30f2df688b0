from importlib.metadata import version

from inference_kit.tools import targets
from inference_kit.tools.dependencies import installed, wheels
from tests.packaging_support import create_files, create_wheel


def test_the_latest_version_is_installed_and_not_the_local_one(tmp_path):
    code = create_files(tmp_path / "code", {"requirements.txt": "--find-links .\ntqdm"})
    for number in (version("tqdm"), "9999"):
        create_wheel(code, "tqdm", version=number)
    wheels.install_wheels(code, [], targets.get_target(), tmp_path / "lib", print)
    assert installed.read_versions(tmp_path / "lib") == {"tqdm": "9999"}
