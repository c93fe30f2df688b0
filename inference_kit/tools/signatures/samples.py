"""Synthetic image and audio files, for requests to models that decode them."""

import io
import wave
from pathlib import Path

import numpy as np


def read_sample_jpeg() -> bytes:
    """Return a 224x224 RGB radial gradient. It is a file so that Pillow is not required."""
    return Path(__file__).with_name("sample.jpg").read_bytes()


def generate_sample_wav() -> bytes:
    """Return one second of a 440 Hz tone: mono, 16 bits, 16 kHz."""
    sample_rate, buffer = 16_000, io.BytesIO()
    tone = 8000 * np.sin(2 * np.pi * 440 * np.arange(sample_rate) / sample_rate)
    with wave.open(buffer, "wb") as writer:
        writer.setparams((1, 2, sample_rate, sample_rate, "NONE", ""))
        writer.writeframes(tone.astype("<i2").tobytes())
    return buffer.getvalue()
