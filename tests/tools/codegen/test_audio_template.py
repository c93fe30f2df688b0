import base64

import numpy as np
import pytest

from inference_kit.tools.cli import main
from tests.tasks.test_audio import encode_audio, generate_tone
from tests.tools.codegen.generation import create_endpoint, run_generate

RATE_FLAGS = ("--sample-rate", "16000")
TONE = encode_audio(generate_tone(16000))


def measure_waveform(x):
    return {"count": x.size, "peak": x.max()}


@pytest.mark.parametrize(
    "graph", ["samples", "rows_samples", "samples_channel", "row_samples_channel"]
)
def test_clips_of_any_rate_and_length_are_resampled(tmp_path, graph):
    endpoint = create_endpoint(tmp_path, graph, measure_waveform, *RATE_FLAGS)
    wav = encode_audio(generate_tone(44100, 1), 44100)
    flac = encode_audio(generate_tone(16000, 0.5), format="FLAC")
    instances = [{"b64": base64.b64encode(file).decode()} for file in (wav, flac)]
    predictions = endpoint.invoke({"instances": instances}).json["predictions"]
    predictions += endpoint.invoke(wav, "audio/wav").json["predictions"]
    predictions += endpoint.invoke(flac, "audio/flac").json["predictions"]
    assert [row["count"] for row in predictions] == [16000, 8000] * 2
    np.testing.assert_allclose([row["peak"] for row in predictions], 0.5, atol=0.01)
    assert "soundfile" in (tmp_path / "code/requirements.txt").read_text()


@pytest.mark.parametrize(("format", "content_type"), [("MP3", "audio/mpeg"), ("OGG", "audio/ogg")])
def test_compressed_audio_is_decoded(tmp_path, format, content_type):
    endpoint = create_endpoint(tmp_path, "samples", measure_waveform, *RATE_FLAGS)
    file = encode_audio(generate_tone(16000, 1), format=format)
    (prediction,) = endpoint.invoke(file, content_type).json["predictions"]
    assert prediction == {"count": 16000, "peak": pytest.approx(0.5, abs=0.05)}
    assert "Cannot decode the audio" in endpoint.invoke(b"ID3 and so on", content_type).error


def test_inspect_shows_a_request_with_an_audio_file(tmp_path, capsys):
    run_generate(tmp_path, "samples", *RATE_FLAGS)
    (tmp_path / "code").rename(tmp_path / "model/code")
    assert main(["inspect", str(tmp_path / "model")]) == 0
    assert "clip.wav" in capsys.readouterr().out


def test_fixed_length_pads_short_clips_and_rejects_long_ones(tmp_path):
    endpoint = create_endpoint(tmp_path, "fixed_samples", lambda x: {"y": x}, *RATE_FLAGS)
    (samples,) = endpoint.invoke(TONE, "audio/wav").json["predictions"]
    np.testing.assert_allclose(samples, np.pad(generate_tone(16000), (0, 4000)), atol=1e-4)
    error = endpoint.invoke(encode_audio(generate_tone(16000, 1)), "audio/wav").error
    assert "lasts 1 s; the model takes up to 0.5 s" in error


def test_frame_scores_are_averaged(tmp_path):
    def score_frames(x):
        return {"scores": np.eye(2)[[1, 1, 1, 0]], "embeddings": np.zeros((4, 8))}

    endpoint = create_endpoint(tmp_path, "frames", score_frames, *RATE_FLAGS, labels="quiet\ntone")
    predictions = endpoint.invoke(TONE, "audio/wav").json["predictions"]
    assert predictions == [{"labels": ["tone", "quiet"], "scores": [0.75, 0.25]}]
    body = {"instances": [{"b64": base64.b64encode(TONE).decode()}], "parameters": {"top_k": 1}}
    assert endpoint.invoke(body).json["predictions"] == [{"labels": ["tone"], "scores": [0.75]}]


@pytest.mark.parametrize(
    ("graph", "flags", "message"),
    [
        ("samples", ("--template", "audio"), "--sample-rate"),
        ("spectrogram", RATE_FLAGS, "spectrograms"),
    ],
)
def test_unsupported_settings_are_rejected(tmp_path, capsys, graph, flags, message):
    assert run_generate(tmp_path, graph, *flags) == 1
    assert message in capsys.readouterr().err


def test_request_without_a_clip_is_rejected(tmp_path):
    endpoint = create_endpoint(tmp_path, "samples", measure_waveform, *RATE_FLAGS)
    assert endpoint.invoke({"instances": []}).status == 400
