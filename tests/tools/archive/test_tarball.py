import io
import os
import tarfile
from types import SimpleNamespace

import pytest

from inference_kit.errors import UsageError
from inference_kit.tools.archive import tarball
from tests.packaging_support import create_files, read_members


def create_archive(directory, *entries):
    with tarfile.open(directory / "a.tar.gz", "w:gz") as tar:
        for name, member_type, link_name in entries:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = member_type, link_name
            member.size = 2 if member.isfile() else 0
            tar.addfile(member, io.BytesIO(b"hi"))
    return directory / "a.tar.gz"


@pytest.mark.parametrize(
    "entry",
    [
        ("../beside", tarfile.REGTYPE, ""),
        ("link", tarfile.SYMTYPE, ".."),
        ("link", tarfile.LNKTYPE, "../a.tar.gz"),
        ("link", tarfile.SYMTYPE, "link"),
        ("a/link", tarfile.SYMTYPE, ".."),
        ("link", tarfile.SYMTYPE, "/"),
        ("link", tarfile.SYMTYPE, "absent"),
        ("pipe", tarfile.FIFOTYPE, ""),
    ],
)
def test_unsafe_members_are_rejected(tmp_path, entry):
    with pytest.raises(UsageError, match="in the archive"):
        tarball.unpack_archive(create_archive(tmp_path, entry), tmp_path / "out")
    assert sorted(os.listdir(tmp_path)) == ["a.tar.gz", "out"]


def test_an_absolute_name_is_unpacked_inside_the_directory(tmp_path):
    path = tmp_path / "absolute"
    tarball.unpack_archive(
        create_archive(tmp_path, (str(path), tarfile.REGTYPE, "")), tmp_path / "out"
    )
    assert (tmp_path / "out" / path.relative_to("/")).is_file() and not path.exists()


@pytest.mark.parametrize("limit", ["members", "links", "bytes"])
def test_size_limits(tmp_path, monkeypatch, limit):
    entries = [(f"a/{index}", tarfile.REGTYPE, "") for index in range(3)]
    entries += [(name, tarfile.SYMTYPE, "a") for name in "bc"]
    if limit == "bytes":
        monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=5))
    else:
        monkeypatch.setattr(tarball, "MAX_MEMBERS", 4 if limit == "members" else 5)
    with pytest.raises(UsageError, match=r"unpacks? to more than"):
        tarball.unpack_archive(create_archive(tmp_path, *entries), tmp_path / "out")


def test_internal_links_become_files(tmp_path):
    entries = [
        ("b", tarfile.SYMTYPE, "a"),
        ("a/f", tarfile.REGTYPE, ""),
        ("c", tarfile.LNKTYPE, "a/f"),
    ]
    tarball.unpack_archive(create_archive(tmp_path, *entries), tmp_path / "out")
    assert (tmp_path / "out/b/f").read_text() == (tmp_path / "out/c").read_text() == "hi"
    assert not (tmp_path / "out/b").is_symlink()


def test_a_truncated_archive_is_rejected(tmp_path):
    archive = create_archive(tmp_path, ("a", tarfile.REGTYPE, ""))
    archive.write_bytes(archive.read_bytes()[:-6])
    with pytest.raises(UsageError, match="corrupt"):
        tarball.unpack_archive(archive, tmp_path / "out")


def test_files_round_trip_and_a_failed_write_keeps_the_previous_archive(tmp_path):
    name, content = "é/" + "long" * 40, os.urandom(3_000_001)
    source, archive = create_files(tmp_path / "in", {"f": content}), tmp_path / "out/m.tar.gz"
    tarball.write_archive({name: source / "f"}, archive)
    with pytest.raises(FileNotFoundError):
        tarball.write_archive({"a": source / "f", "b": source / "absent"}, archive)
    assert read_members(archive) == {name: content}
    assert os.listdir(archive.parent) == ["m.tar.gz"]
