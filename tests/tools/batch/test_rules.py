"""Deriving a job's rules, and splitting files by them."""

import io
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inference_kit.codecs import tfrecord
from inference_kit.errors import UsageError
from inference_kit.tools.batch import chunks
from inference_kit.tools.batch.rules import MB, JobFlags, derive_job_rules


def split_file(name, body, limit, **flags):
    """Return the chunks of a file, for a payload of `limit` bytes."""
    rules = derive_job_rules({name: 1}, JobFlags(**flags))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "MB", 1)
        return list(chunks.split_into_chunks(io.BytesIO(body), replace(rules, payload_mb=limit)))


@given(st.lists(st.text("a,\r", max_size=6)), st.booleans(), st.integers(7, 30))
def test_chunks_hold_the_most_complete_lines_possible(lines, last_newline, limit):
    body = ("\n".join(lines) + "\n" * last_newline).encode()
    expected = io.BytesIO(body).readlines()
    actual = split_file("a.csv", body, limit)
    assert b"".join(chunk.body for chunk in actual) == body
    for chunk in actual:
        end = chunk.first_record - 1 + chunk.record_count
        assert chunk.body == b"".join(expected[chunk.first_record - 1 : end])
        assert len(chunk.body) <= limit
        assert end == len(expected) or len(chunk.body + expected[end]) > limit
    singles = split_file("a.csv", body, limit, single_record=True)
    assert [p.body for p in singles] == [line.removesuffix(b"\n") + b"\n" for line in expected]


def test_tfrecords_keep_their_frames_unless_single():
    records = [b"a", b"", b"ccc"]
    body = tfrecord.write_records(records)
    assert [tfrecord.parse_records(p.body).values for p in split_file("a.tfrecord", body, 40)] == [
        records[:2],
        records[2:],
    ]
    assert [p.body for p in split_file("a.tfrecord", body, 40, single_record=True)] == records
    single = derive_job_rules({"a.tfrecord": 1}, JobFlags(single_record=True))
    assert single.content_type == "application/x-tfexample"


@pytest.mark.parametrize(
    ("name", "body", "fragments"),
    [
        ("a.csv", b"1\n" + b"2" * 30 + b"\n", "--payload-mb"),
        ("a.npy", b"1" * 21, "--payload-mb"),
        ("a.tfrecord", tfrecord.write_records([b"12345"]), "--payload-mb"),
        ("a.csv", "1,2\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_unsplittable_file_is_rejected(name, body, fragments):
    with pytest.raises(UsageError, match=fragments):
        split_file(name, body, 20)


def test_payload_grows_to_the_largest_unsplit_file():
    rules = derive_job_rules({"a.npy": 1, "b.npy": 40 * MB + 1}, JobFlags())
    assert (rules.payload_mb, rules.concurrency) == (41, 2)


@pytest.mark.parametrize(
    ("sizes", "flags", "fragments"),
    [
        ({"a.npy": 101 * MB}, {}, "several files"),
        ({"a.npy": 3 * MB}, {"payload_mb": 2}, "Raise --payload-mb"),
        ({"a.csv": 1}, {"payload_mb": 30, "concurrency": 4}, "100 at most"),
        ({"a.csv": 1}, {"accept": "application/x-npy"}, "cannot be joined"),
        ({"a.csv": 1}, {"accept": "application/json"}, "cannot be joined"),
        ({"a.csv": 1, "b.csv.gz": 1}, {}, "gzipped"),
        ({"a.csv": 1, "b.jpg": 1}, {}, "one format"),
        ({"part-0000": 1}, {}, "--content-type"),
    ],
)
def test_invalid_job_settings_are_rejected(sizes, flags, fragments):
    with pytest.raises(UsageError, match=fragments):
        derive_job_rules(sizes, JobFlags(**flags))
