"""An audio feature gives the samples of libsndfile, and the frames of Whisper's extractor."""

import io
import json
import struct

import numpy as np
import pytest
import soundfile

from comparisons import assert_close, assert_same_training
from harness import assert_mentions
from jobs import layer, loss, make_job
from media_files import sound_file, tone, write_files
from probe import Probe

RATE = 8000


def audio_feature(**options):
    return {"audio": options, "column": "audio"}


def test_every_width_and_number_of_channels_gives_the_mean_of_the_channels(run, tmp_path):
    stereo = np.stack([tone(0, 300, RATE), tone(1, 300, RATE)], 1)
    widths = ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW")
    files = {
        f"{w}.wav": sound_file(tone(i, 200 + 9 * i, RATE), RATE, "WAV", w)
        for i, w in enumerate(widths)
    }
    files |= {
        "stereo.WAV": sound_file(stereo, RATE),
        "six.wav": sound_file(np.tile(stereo, 3), RATE, "WAVEX"),
        "long.wav": sound_file(stereo, RATE, "RF64"),
        "deep.flac": sound_file(stereo, RATE, "FLAC", "PCM_24"),
        "really flac.wav": sound_file(stereo[:, 0], RATE, "FLAC"),
    }
    want = {
        name: soundfile.read(io.BytesIO(file), always_2d=True)[0].mean(1)
        for name, file in files.items()
    }
    unknown = struct.pack("<I", 0xFFFFFFFF)
    plain = files["PCM_16.wav"]
    files["piped.wav"], want["piped.wav"] = (
        plain[:4] + unknown + plain[8:40] + unknown + plain[44:],
        want["PCM_16.wav"],
    )
    files["tagged.flac"], want["tagged.flac"] = (
        b"ID3\4\0\0\0\0\0\5" + bytes(5) + files["deep.flac"],
        want["deep.flac"],
    )
    folder = write_files(tmp_path / "sounds", files)
    features = {
        "whole": audio_feature(rate=RATE),
        "cut": audio_feature(rate=RATE, max_length=220, normalize=True),
        "fixed": audio_feature(rate=RATE, length=230),
        "real": {"mask": {"of": "fixed"}},
    }
    rows = Probe(run, features, train="sounds").read(folder)
    assert len(rows) == len(files)
    for row in rows:
        samples = want[row.pop("file").removeprefix(f"{folder}/")]
        cut, kept = samples[:220], min(len(samples), 230)
        expected = {
            "whole": samples,
            "cut": (cut - cut.mean()) / np.sqrt(cut.var() + 1e-7),
            "fixed": np.pad(samples[:230], (0, 230 - kept)),
            "real": np.arange(230) < kept,
        }
        assert_close(row, expected, 1e-6)


def test_any_rate_is_resampled_without_aliasing(run, tmp_path):
    def wave(rate, count):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(count) / rate)

    rates = (4000, 11025, 16000, 44100)
    # The second tone is too high for the feature's rate, and must vanish.
    noise = {
        rate: 0.3 * np.sin(2 * np.pi * 5000 * np.arange(rate // 5) / rate) * (rate > 10_000)
        for rate in rates
    }
    files = {
        f"{r:05}.wav": sound_file(wave(r, r // 5) + noise[r], r, subtype="FLOAT") for r in rates
    }
    folder = write_files(tmp_path / "sounds", files)
    features = {"whole": audio_feature(rate=RATE), "cut": audio_feature(rate=RATE, max_length=300)}
    for row in Probe(run, features, train="sounds").read(folder):
        assert len(row["whole"]) == 1600
        assert np.abs(row["whole"] - wave(RATE, 1600))[300:-300].max() < 1e-4
        assert_close(row["cut"], row["whole"][:300], 1e-6)


def test_log_mel_frames_and_samples_match_the_extractors(run, tmp_path):
    from transformers import Wav2Vec2FeatureExtractor, WhisperFeatureExtractor

    whisper, wav2vec = WhisperFeatureExtractor(chunk_length=1), Wav2Vec2FeatureExtractor()
    whisper.save_pretrained(tmp_path / "whisper")
    wav2vec.save_pretrained(tmp_path / "wav2vec")
    sounds = [tone(i, count, 16000).astype("f4") for i, count in enumerate((3001, 15900, 17000))]
    files = {f"{i}.wav": sound_file(each, 16000, subtype="FLOAT") for i, each in enumerate(sounds)}
    folder = write_files(tmp_path / "sounds", files)
    features = {
        "frames": audio_feature(processor="whisper", channels="first"),
        "stated": audio_feature(rate=16000, length=16000, log_mel={"bins": 128}),
        "samples": audio_feature(processor="wav2vec"),
    }
    wide = WhisperFeatureExtractor(feature_size=128, chunk_length=1)
    for row, samples in zip(Probe(run, features, train="sounds").read(folder), sounds, strict=True):
        assert_close(
            row["frames"], whisper(samples, sampling_rate=16000)["input_features"][0], 1e-4
        )
        assert_close(row["stated"], wide(samples, sampling_rate=16000)["input_features"][0].T, 1e-4)
        assert_close(row["samples"], wav2vec(samples, sampling_rate=16000)["input_values"][0], 1e-5)

    (tmp_path / "other.json").write_text(json.dumps({"sampling_rate": 16000, "num_mel_bins": 128}))
    for options, cause in (({"processor": "other.json"}, '"num_mel_bins"'), ({}, '"rate"')):
        assert cause in run.refused(
            Probe.job(tmp_path, {"x": audio_feature(**options)}, train="sounds")
        )


def test_a_broken_or_long_sound_is_a_bad_row(run, tmp_path):
    samples = tone(0, 9000, RATE)
    wav, flac = sound_file(samples, RATE), sound_file(samples, RATE, "FLAC")
    bad = {
        "short.wav": (wav[:5000], "cut short"),
        "short.flac": (flac[: len(flac) * 3 // 4], "cut short"),
        "silent.wav": (sound_file(samples[:0], RATE), "no samples"),
        "nan.wav": (sound_file([0, np.nan], RATE, subtype="FLOAT"), "not finite"),
        "other.ogg": (sound_file(samples, RATE, "OGG", "VORBIS"), "this is Ogg"),
        "long.wav": (sound_file(np.zeros((5001, 2)), RATE), "max_samples is 10,000"),
    }
    folder = write_files(
        tmp_path / "sounds", {name: file for name, (file, _) in bad.items()} | {"a.wav": wav}
    )
    features = {"x": audio_feature(rate=RATE, max_samples=10_000)}
    probe = Probe(run, features, train="sounds", max_bad_rows=6)
    assert "left out 6 bad rows" in probe.result.stderr
    for name, (_, cause) in bad.items():
        assert_mentions(probe.refusal(folder / name), name, cause)


@pytest.fixture
def words(tmp_path):
    """Writes low and high tones of uneven lengths, with a folder for each."""
    files = {
        f"{name}/{i}.wav": sound_file(np.sin(step * np.arange(500 + 70 * i)) / 2, RATE)
        for name, step in (("low", 0.2), ("high", 1.5))
        for i in range(4)
    }
    return write_files(tmp_path / "words", files)


def test_rows_of_uneven_length_train_alike_on_any_mesh(run, words):
    layers = [
        layer("reshape", "steps", "x", target_shape=[-1, 1]),
        layer("conv1d", "filtered", "steps", filters=4, kernel_size=5, activation="tanh"),
        layer("global_average_pooling1d", "mean", "filtered"),
        layer("dense", "out", "mean", units=2, activation="softmax"),
    ]
    features = {"x": audio_feature(rate=4000, normalize=True), "label": {"label": {}}}
    losses = [loss("sparse_categorical_crossentropy", "out", "label")]
    data = {"train": "words", "eval": "words", "shuffle": True}
    job = make_job(features, layers, losses, data=data, train={"batch_size": 3, "epochs": 2})
    assert_same_training(run(job, "--mesh", "data=2,model=2"), run(job))


def test_new_writes_a_job_that_learns_from_a_folder_of_sounds(run, words, tmp_path):
    run.cli("new", words)
    run.cli("run", "job.yaml", "--out", "model", "--set", "train.epochs=15")
    assert run.evaluate(tmp_path / "model", "--data", words)["accuracy"] == 1
