import base64
import io

import numpy as np
import pytest
import soundfile

import inference_kit as ik
from inference_kit.errors import BadRequest, DeadlineExceeded, TooLarge
from tests.images.support import enter_scope


def generate_tone(rate, seconds=0.25):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


def encode_audio(samples, rate=16000, format="WAV", subtype=None):
    stream = io.BytesIO()
    soundfile.write(stream, samples, rate, subtype, format=format)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("format", "subtype", "tolerance"),
    [
        ("WAV", "PCM_U8", 1e-2),
        ("WAV", "ULAW", 2e-2),
        ("WAV", "PCM_16", 1e-4),
        ("WAVEX", "PCM_24", 1e-6),
        ("WAV", "FLOAT", 1e-7),
        ("FLAC", "PCM_16", 1e-4),
        ("FLAC", "PCM_24", 1e-6),
        ("AIFF", "PCM_16", 1e-4),
        ("CAF", "ALAC_16", 1e-4),
    ],
)
def test_every_format_decodes_to_unit_range(format, subtype, tolerance):
    samples = ik.read_audio(encode_audio(generate_tone(16000), 16000, format, subtype), 16000)
    assert samples.dtype == np.float32
    np.testing.assert_allclose(samples, generate_tone(16000), atol=tolerance)


@pytest.mark.parametrize("rate", [8000, 44100, 48000])
def test_stereo_is_averaged_and_resampled(rate):
    stereo = np.column_stack([1.5 * generate_tone(rate, 7), 0.5 * generate_tone(rate, 7)])
    samples = ik.read_audio(encode_audio(stereo, rate), 16000)
    np.testing.assert_allclose(samples[200:-200], generate_tone(16000, 7)[200:-200], atol=1e-3)


def test_streamed_files_without_a_length_are_decoded():
    wav, flac = (
        bytearray(encode_audio(generate_tone(16000), format=name)) for name in ("WAV", "FLAC")
    )
    wav[4:8] = wav[40:44] = b"\xff" * 4
    flac[22:26] = bytes(4)
    for file in (bytes(wav), bytes(flac), base64.b64encode(flac).decode()):
        np.testing.assert_allclose(ik.read_audio(file, 16000), generate_tone(16000), atol=1e-4)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (b"", "Cannot decode"),
        ("Hello, world", "is text"),
        (b"not audio" * 20, "Cannot decode"),
        (encode_audio(generate_tone(16000, 2), format="FLAC")[:-3000], "Send a complete"),
        (encode_audio(np.zeros(100), 1), "at 1 Hz"),
        (encode_audio(np.zeros(0)), "no samples"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_audio_is_rejected(file, message):
    with pytest.raises(BadRequest, match=message):
        ik.read_audio(file, 16000)


def test_clip_above_max_seconds_is_rejected():
    with pytest.raises(TooLarge, match="longer than 10 seconds"):
        ik.read_audio(encode_audio(np.zeros(16000 * 60), format="FLAC"), 16000, max_seconds=10)


@pytest.mark.parametrize(("format", "subtype"), [("MP3", None), ("OGG", "VORBIS"), ("OGG", "OPUS")])
def test_lossy_formats_equal_soundfile_across_blocks(format, subtype):
    file = encode_audio(np.column_stack([generate_tone(16000, 9)] * 2), 16000, format, subtype)
    expected = soundfile.read(io.BytesIO(file), dtype="float32")[0].mean(1)
    np.testing.assert_allclose(ik.read_audio(file, 16000), expected, atol=1e-5)


def test_decoding_stops_at_the_deadline():
    with enter_scope(timeout=0), pytest.raises(DeadlineExceeded):
        ik.read_audio(encode_audio(generate_tone(16000)), 16000)
