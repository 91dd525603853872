"""Turns audio files into a waveform or Whisper's log-mel spectrogram, as preprocessor_config.json describes."""

from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from ...models.settings import Settings
from .examples import Example
from .files import library

_MOST_SECONDS = 30


def features_of(example: Example, settings: Settings) -> np.ndarray:
    return read_audio(example.content, settings.preprocessor("feature_extractor", "audio_processor")[0])


def read_audio(path: Path, config: dict[str, Any]) -> np.ndarray:
    soundfile, soxr = library("soundfile", "audio"), library("soxr", "audio")
    try:
        with soundfile.SoundFile(path) as file:
            rate, channels = file.samplerate, file.read(_MOST_SECONDS * file.samplerate, "float32", always_2d=True)
    except (soundfile.SoundFileError, OSError) as error:
        raise InputError(f"{path}: cannot decode the audio ({error}); remove it") from error
    if not len(channels):
        raise InputError(f"{path}: the recording is empty; remove it")
    wave = soxr.resample(channels.mean(axis=1), rate, config["sampling_rate"])
    if config.get("feature_size", 1) > 1:
        return _log_mel(wave, config)[None]
    return ((wave - wave.mean()) / np.sqrt(wave.var() + 1e-7) if config.get("do_normalize") else wave)[None]


def _log_mel(wave: np.ndarray, config: dict[str, Any]) -> np.ndarray:
    size, length = config["n_fft"], config["chunk_length"] * config["sampling_rate"]
    wave = np.pad(np.pad(wave[:length], (0, max(length - len(wave), 0))), size // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(wave, size)[:: config["hop_length"]][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(size + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(_mel_filters(config["feature_size"], size, config["sampling_rate"]) @ power.T, 1e-10))
    return np.maximum(levels, levels.max() - 8) / 4 + 1


def _mel_filters(count: int, size: int, rate: int) -> np.ndarray:
    """Triangles of equal area on Slaney's scale, which is linear up to 15 mel at 1 kHz and then logarithmic."""
    growth = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(rate / 2000) / growth, count + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * growth))
    bins = np.fft.rfftfreq(size, 1 / rate)
    return np.array([np.interp(bins, edges[i : i + 3], [0, 2 / (edges[i + 2] - edges[i]), 0]) for i in range(count)])
