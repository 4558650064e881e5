"""A folder gives every recording that can be decoded, and says which other media it passed over."""

import numpy as np
import pytest
import soundfile

from tests.data.encoding import encode
from trl_speech import load_audio, load_speech_dataset

TONE = (0.3 * np.sin(2 * np.pi * 440 * np.arange(16000) / 16000)).astype(np.float32)
BY_LIBSNDFILE = {".wave": "WAV", ".w64": "W64", ".rf64": "RF64", ".aifc": "AIFF", ".au": "AU", ".caf": "CAF"}
BY_FFMPEG = {".mp2": "mp2", ".m4b": "aac", ".mka": "libopus", ".wma": "wmav2"}
ALIASES = {".mpga": ".mp3", ".weba": ".webm", ".3ga": ".m4a", ".WAVE": ".wav"}


def write_tone(path):
    if path.suffix in BY_LIBSNDFILE:
        soundfile.write(path, TONE, 16000, format=BY_LIBSNDFILE[path.suffix])
    else:
        usual = path.with_suffix(ALIASES.get(path.suffix, path.suffix))
        encode(usual, TONE, codec=BY_FFMPEG.get(path.suffix), bit_rate=32000).rename(path)


@pytest.mark.parametrize("suffix", [*BY_LIBSNDFILE, *BY_FFMPEG, *ALIASES])
def test_a_rarer_kind_of_recording_is_found_and_heard(tmp_path, suffix):
    write_tone(tmp_path / f"a{suffix}")
    (row,) = load_speech_dataset(tmp_path)
    samples = load_audio(row["audio"])
    assert len(samples) == pytest.approx(16000, rel=0.1)
    assert np.abs(np.fft.rfft(samples, 16000)).argmax() == pytest.approx(440, abs=2)


@pytest.mark.parametrize(
    ("name", "header", "frame"),
    [("a.amr", b"#!AMR\n", b"\x3c" + bytes(31)), ("a.awb", b"#!AMR-WB\n", b"\x44" + bytes(60))],
    ids=["narrowband", "wideband"],
)
def test_a_phones_amr_recording_is_found_and_read(tmp_path, name, header, frame):
    (tmp_path / name).write_bytes(header + frame * 50)  # PyAV has no encoder for these frames of 20 ms
    (row,) = load_speech_dataset(tmp_path)
    assert len(load_audio(row["audio"])) == 16000


@pytest.mark.parametrize("unlabelled", [False, True])
def test_other_media_are_named_once(tmp_path, caplog, unlabelled):
    for name in ("a.wav", "b.wav", "clip.MP4", "old.ape", "notes.pdf"):
        (tmp_path / name).touch()
    assert len(load_speech_dataset(tmp_path, unlabelled=unlabelled, test_share=0.5)) == 1
    assert len(load_speech_dataset(tmp_path, unlabelled=unlabelled)) == 2
    (warning,) = caplog.messages
    assert "2 media file(s)" in warning and "clip.MP4" in warning


def test_an_australian_address_is_no_recording(tmp_path):
    (tmp_path / "rows.csv").write_text("audio,question\na.wav,Did they say abc.net.au\n")
    assert load_speech_dataset(tmp_path / "rows.csv")[0]["prompt"] == "Did they say abc.net.au"
