"""Compares the pixel values and audio features of --data with those of transformers' own processors.

Needs transformers, Pillow, soundfile and soxr. Exits 1 if any differs.
"""

import no_telemetry  # noqa: F401

import sys
import tempfile
from pathlib import Path

import numpy as np
import transformers
from PIL import Image

from optimize_model.inputs.data.audio import features_of
from optimize_model.inputs.data.examples import Example
from optimize_model.inputs.data.image_settings import understood
from optimize_model.inputs.data.images import preprocessed
from optimize_model.models.settings import Settings

PLAIN = "ViT Segformer RTDetr Blip Siglip DPT Beit DeiT CLIP Bit Levit MobileNetV1 MobileNetV2"
PLAIN += " Detr ConditionalDetr DeformableDetr Yolos ConvNext MobileViT EfficientNet"
CASES = [
    *((name, {}) for name in PLAIN.split()),
    *((name, {"size": 200}) for name in PLAIN.split() if name not in ("RTDetr", "Siglip")),  # as older files have it
    ("DPT", {"size": 518, "keep_aspect_ratio": True, "ensure_multiple_of": 14}),
    ("ConvNext", {"size": 384}),
    ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5, "do_center_crop": True}),
]
SIZES = [(640, 480), (333, 501), (97, 97), (900, 201)]


def image_error(name: str, options: dict) -> float:
    processor, errors = getattr(transformers, f"{name}ImageProcessor")(**options), []
    config = understood(processor.to_dict() | options, "")
    for width, height in SIZES:
        image = Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))
        want, got = processor(image)["pixel_values"][0], preprocessed(image, config).transpose(2, 0, 1)
        errors.append(np.abs(want - got).max() if want.shape == got.shape else np.inf)
    return max(errors)


def audio_error(extractor) -> float:
    wave = np.random.default_rng(0).normal(0, 0.1, 40000).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        extractor.save_pretrained(folder)
        got = features_of(Example("noise", "audio", wave), Settings((Path(folder),)))
    return np.abs(extractor(wave, sampling_rate=16000)[extractor.model_input_names[0]][0] - got[0]).max()


errors = {f"{name} {options}": image_error(name, options) for name, options in CASES}
errors["Whisper"] = audio_error(transformers.WhisperFeatureExtractor())
errors["Whisper, 128 bands"] = audio_error(transformers.WhisperFeatureExtractor(feature_size=128))
errors["Wav2Vec2"] = audio_error(transformers.Wav2Vec2FeatureExtractor())
for case, error in errors.items():
    print(f"{error:8.1e} {case}")
sys.exit(int(max(errors.values()) > 1e-3))
