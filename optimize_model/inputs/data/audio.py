"""Turns recordings into a waveform or Whisper's log-mel spectrogram, as the model's feature extractor does."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...errors import InputError
from ...models.settings import Settings
from .examples import Example
from .files import library, preprocessing

_MOST_SECONDS = 30


def features_of(example: Example, settings: Settings) -> np.ndarray:
    """A batch of one."""
    config, path = settings.preprocessor("feature_extractor", "audio_processor")
    with preprocessing(path):
        wanted_rate, is_spectrum = int(config["sampling_rate"]), config.get("feature_size", 1) > 1
        kind = config.get("feature_extractor_type") or ("Whisper" if is_spectrum else "Wav2Vec2")
        if not kind.startswith("Whisper" if is_spectrum else "Wav2Vec2"):
            raise InputError(f"the feature extractor {kind!r} is not implemented")
    channels, rate = _decoded(example, wanted_rate)
    soxr = library("soxr", "audio")
    with preprocessing(path):
        wave = soxr.resample(channels.mean(axis=1), rate, wanted_rate)
        if config.get("do_normalize"):
            wave = (wave - wave.mean()) / np.sqrt(wave.var() + 1e-7)
        return (_log_mel(wave, config) if is_spectrum else wave)[None]


def _decoded(example: Example, usual_rate: int) -> tuple[np.ndarray, int]:
    """Frames by channels, and their rate."""
    content, soundfile = example.content, library("soundfile", "audio")
    try:
        if hasattr(content, "dtype"):
            content = {"array": content}
        if isinstance(content, Mapping):
            wave, rate = np.asarray(content["array"]), content.get("sampling_rate", usual_rate)
            if wave.ndim != 1 or wave.dtype.kind != "f":
                raise ValueError("an array must hold one channel of floats")
            channels = wave[: _MOST_SECONDS * rate, None].astype(np.float32)
        else:
            with soundfile.SoundFile(io.BytesIO(content) if isinstance(content, bytes) else content) as file:
                rate, channels = file.samplerate, file.read(_MOST_SECONDS * file.samplerate, "float32", always_2d=True)
    except (soundfile.SoundFileError, OSError, TypeError, ValueError) as error:
        raise InputError(f"{example.where}: cannot decode the audio ({error}); remove it") from error
    if not len(channels) or not np.isfinite(channels).all():
        raise InputError(f"{example.where}: the recording is empty, or not finite; remove it")
    return channels, rate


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
