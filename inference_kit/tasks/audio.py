"""Decodes audio files. The script's requirements.txt must list soundfile and soxr."""

import io

import numpy as np

from inference_kit.errors import BadRequest, TooLarge
from inference_kit.runtime import budget, threads
from inference_kit.runtime.scope import check_deadline
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.nested import decode_base64

_BLOCK_SAMPLES = 1 << 18  # over all channels
_FORMATS_HINT = "Send a complete WAV, FLAC, MP3, Ogg or other file that soundfile decodes."


def read_audio(file: bytes | str, sample_rate: int, max_seconds: float = 600) -> Array:
    """Decode an audio file, or its base64, to mono float32 samples from -1 to 1.

    Channels are averaged and resampled to `sample_rate` with soxr, as `librosa.load` does.
    """
    try:
        data = decode_base64(file.encode()) if isinstance(file, str) else file
    except ValueError:
        raise BadRequest(f"The audio is text that is not base64. {_FORMATS_HINT}") from None
    return threads.run_blocking(_decode_audio, data, sample_rate, max_seconds)


def _decode_audio(data: bytes, sample_rate: int, max_seconds: float) -> Array:
    import soundfile  # here, as only audio scripts install them
    import soxr

    class Stream(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            return False  # seeking fails in a FLAC whose header states no length

    blocks, frame_count = [np.empty(0, np.float32)], 0
    try:
        with Stream(io.BytesIO(data)) as stream:
            if not 1000 <= (rate := stream.samplerate) <= 768_000:
                raise BadRequest(f"The audio is sampled at {rate:,} Hz; expected 1 to 768 kHz.")
            while len(block := stream.read(_BLOCK_SAMPLES // stream.channels, "float32", True)):
                check_deadline()
                if (frame_count := frame_count + len(block)) > max_seconds * rate:
                    raise TooLarge(
                        f"The audio is longer than {max_seconds:g} seconds. Split it, or raise "
                        "max_seconds in inference.py."
                    )
                budget.reserve_memory(
                    len(block) * (8 * rate + 4 * sample_rate) // rate, "The audio"
                )
                blocks.append(block @ np.full(stream.channels, 1 / stream.channels, np.float32))
    except soundfile.LibsndfileError as error:
        raise BadRequest(f"Cannot decode the audio: {error.error_string} {_FORMATS_HINT}") from None
    samples = np.concatenate(blocks)
    samples = samples if rate == sample_rate else soxr.resample(samples, rate, sample_rate)
    if not samples.size:
        raise BadRequest("The audio has no samples. Send a longer clip.")
    return samples
