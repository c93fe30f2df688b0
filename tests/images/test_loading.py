"""Image memory is reserved before allocation, and slow decoding runs off the event loop."""

import struct
import subprocess
import sys
import zlib
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image, ImageFile

from inference_kit.errors import DeadlineExceeded, TooLarge
from inference_kit.runtime import reservations, threads
from tests.images.support import (
    build_png,
    encode_image,
    encode_with_orientation,
    enter_scope,
    generate_noise,
    load_pixels,
)

CLASSIFIER, DETECTOR = (-1, 224, 224, 3), (-1, -1, -1, 3)


@contextmanager
def limit_request_memory(mebibytes):
    reservation = reservations.MemoryReservation(mebibytes * reservations.MIB, deadline=0)
    try:
        with enter_scope(reservation=reservation):
            yield reservation
    finally:
        reservation.close()


def build_lossless_webp(side):
    """Return a single-color WebP, whose file size does not depend on `side`."""
    file = bytearray(encode_image(np.zeros((16, 16, 3), "u1"), "WEBP", lossless=True))
    struct.pack_into("<I", file, 21, (side - 1) | (side - 1) << 14)
    return bytes(file)


def build_progressive_jpeg(count):
    file = encode_image(generate_noise(8, 8), "JPEG", progressive=True)
    return file[:-2] + file[file.rindex(b"\xff\xda") : -2] * count + file[-2:]


@pytest.mark.parametrize(
    ("value", "shape", "options", "message"),
    [
        (build_png(9400, 9400, 1, 3, PLTE=bytes(6)), DETECTOR, {}, "9400, 9400, 3.*max_memory"),
        (build_lossless_webp(14000), CLASSIFIER, {}, "14000x14000 pixels of WEBP.*max_memory"),
        (
            [encode_image(generate_noise(1, 1), "GIF")] * 1780,
            CLASSIFIER,
            {},
            "1780, 224, 224, 3.*max_memory",
        ),
        (np.zeros((1780, 1, 1, 3), "u1"), CLASSIFIER, {}, "1780, 224, 224, 3.*max_memory"),
        (
            [encode_image(generate_noise(1, 1), "GIF")] * 100_000,
            (-1, 1, 1, 3),
            {},
            "100,000 images",
        ),
        (build_png(1, 60_000, 8, 0), CLASSIFIER, {"resize_to": 256}, "max_memory"),
        (build_png(1, 50_000_000, 8, 0), CLASSIFIER, {}, "limit for a side"),
        ([build_png(9000, 9000, 8, 0)] * 3, CLASSIFIER, {}, "max_pixels"),
        (build_png(60_000, 60_000, 8, 0), CLASSIFIER, {}, "max_pixels"),
        (build_progressive_jpeg(1001), CLASSIFIER, {}, "scans"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_oversized_images_are_rejected_before_decoding(value, shape, options, message, monkeypatch):
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    with limit_request_memory(1792), pytest.raises(TooLarge, match=message):
        load_pixels(value, shape, "float32", pixels="0-1", **options)


@pytest.mark.parametrize("options", [{}, {"interpolation": "bicubic"}])
def test_48_megapixel_photo_fits_in_512_mebibytes(options):
    file = encode_with_orientation(Image.new("RGB", (8064, 6048), (200, 100, 50)), 6, "JPEG")
    with limit_request_memory(512) as reservation:
        actual = load_pixels(file, CLASSIFIER, **options)
        assert reservation.reserved_bytes < reservations.MIB  # the decoder's memory was released
    np.testing.assert_allclose(actual[0, 100, 100], [200, 100, 50], atol=1)


def test_png_text_chunks_are_never_decompressed():
    text = b"key\0\0" + zlib.compress(bytes(10_000_000))
    assert (
        load_pixels(build_png(1, 1, 8, 0, b"\0\x07", zTXt=text, iCCP=text)).ravel().tolist()
        == [7] * 3
    )


def test_mpo_file_is_decoded_as_its_first_frame():
    first = Image.new("RGB", (4000, 3000), (200, 100, 50))
    file = encode_image(first, "MPO", save_all=True, append_images=[Image.new("L", (8, 8))])
    with limit_request_memory(128):
        np.testing.assert_allclose(load_pixels(file, CLASSIFIER)[0, 9, 9], [200, 100, 50], atol=1)


MEASURE_MEMORY_PROGRAM = """
import sys
from inference_kit.runtime import reservations
from tests.images.support import encode_image, enter_scope, generate_noise, load_pixels

def read_status_bytes(name):
    return next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if name in line)

class RecordingReservation(reservations.MemoryReservation):
    def reserve(self, *arguments):
        super().reserve(*arguments)
        estimates.append(self.reserved_bytes)

load_pixels(encode_image(generate_noise(9, 9), "JPEG"), (-1, 8, 8, 3))
file, estimates = sys.stdin.buffer.read(), []
baseline = read_status_bytes("VmRSS")
with enter_scope(reservation=RecordingReservation(1 << 40, 0)):
    load_pixels(file, *eval(sys.argv[1]), pixels="0-1", **eval(sys.argv[2]))
print(read_status_bytes("VmHWM") - baseline, max(estimates))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("mode", "format", "save_options", "shape", "options"),
    [
        ("RGB", "JPEG", {"progressive": True, "subsampling": 0}, CLASSIFIER, {}),
        ("CMYK", "JPEG", {}, CLASSIFIER, {"interpolation": "tf-bicubic"}),
        ("RGB", "JPEG", {}, (-1, 1500, 1500, 3), {}),
        ("P", "PNG", {}, DETECTOR, {}),
        ("RGB", "PNG", {}, (-1, 224, 224, 4), {}),
        ("I;16", "PNG", {}, CLASSIFIER, {}),
        ("RGBA", "WEBP", {"method": 0}, CLASSIFIER, {}),
        ("RGBA", "AVIF", {"speed": 10, "subsampling": "4:4:4"}, CLASSIFIER, {}),
        ("RGBA", "TIFF", {"compression": "tiff_deflate", "strip_size": 1 << 30}, CLASSIFIER, {}),
    ],
)
def test_image_memory_estimate_bounds_peak_usage(
    mode, format, save_options, shape, options, pytestconfig
):
    file = encode_with_orientation(Image.new(mode, (2000, 2000), 99), 6, format, **save_options)
    argv = [sys.executable, "-c", MEASURE_MEMORY_PROGRAM, repr((shape, "float32")), repr(options)]
    process = subprocess.run(argv, input=file, capture_output=True, cwd=pytestconfig.rootpath)
    assert not process.returncode, process.stderr
    peak_bytes, estimated_bytes = map(int, process.stdout.split())
    assert estimated_bytes / 4 < peak_bytes < estimated_bytes + 4 * reservations.MIB


@pytest.mark.parametrize(
    ("file", "is_threaded"),
    [
        (encode_image(generate_noise(48, 64), "JPEG"), False),
        (encode_image(Image.new("1", (2000, 2000))), True),
        (build_lossless_webp(100), True),
        (build_progressive_jpeg(10), True),
    ],
    ids=["baseline", "many pixels", "webp", "progressive"],
)
def test_slow_decoding_runs_on_a_thread(file, is_threaded, monkeypatch):
    calls = []
    monkeypatch.setattr(threads, "run_blocking", lambda call, *args: calls.append(call(*args)))
    load_pixels(file, CLASSIFIER)
    assert bool(calls) == is_threaded


@pytest.mark.parametrize(
    "value", [[encode_image(generate_noise(9, 9))] * 3, np.zeros((3, 9, 9, 3), "u1")]
)
def test_decoding_stops_at_the_deadline(value, monkeypatch):
    def resize_and_expire(image, size, *arguments):
        scope.timeout = 0
        resized_sizes.append(size)
        return Image.new("RGB", size)

    resized_sizes = []
    monkeypatch.setattr(threads, "CORE_COUNT", 1)
    monkeypatch.setattr(Image.Image, "resize", resize_and_expire)
    with enter_scope() as scope, pytest.raises(DeadlineExceeded):
        load_pixels(value, CLASSIFIER)
    assert len(resized_sizes) == 1
