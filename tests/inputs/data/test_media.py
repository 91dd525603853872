import io
import json

import numpy as np
import pytest
import soundfile
from harness import model_of
from PIL import Image

from optimize_model import InputError
from optimize_model.inputs.data.audio import features_of
from optimize_model.inputs.data.examples import Example
from optimize_model.inputs.data.image_settings import resized_and_kept, understood
from optimize_model.inputs.data.images import pixels_of
from optimize_model.models.roles import read_signature
from optimize_model.models.settings import Settings
from optimize_model.storage import load_model

WHISPER = {"sampling_rate": 16000, "feature_size": 80, "n_fft": 400, "hop_length": 160, "chunk_length": 1}


def settings_with(folder, config, name="preprocessor_config.json"):
    (folder / name).write_text(json.dumps(config))
    return Settings((folder,))


def pixels(folder, image, config, name="preprocessor_config.json"):
    model = model_of(
        "g (float[B,3,H,W] pixel_values) => (float[B,4,H,W] y) { y = Conv(pixel_values, w) }", w=(4, 3, 1, 1)
    )
    (spec,) = read_signature(load_model(model)).inputs
    return pixels_of(Example("the image", "image", image), settings_with(folder, config, name), spec)[0]


def png(image):
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()


def test_images_are_resized_cropped_and_normalized_as_the_processors_file_says(tmp_path):
    image = Image.new("RGBA", (64, 16), "blue")
    image.paste("red", (20, 0, 44, 16))
    config = {
        "size": {"shortest_edge": 8},
        "do_center_crop": True,
        "crop_size": 6,
        "image_mean": 0.5,
        "image_std": 0.25,
    }
    got = pixels(tmp_path, png(image), {"image_processor": config}, "processor_config.json")
    np.testing.assert_allclose(got, np.reshape([2, -2, -2], (3, 1, 1)) * np.ones((6, 6)))
    with pytest.raises(InputError, match="the image: cannot decode"):
        pixels(tmp_path, b"\xff\xd8\xff", config)


# As transformers' processors give them for an image of 640x480.
@pytest.mark.parametrize(
    ("name", "config", "resized", "kept"),
    [
        ("DeiT", {"size": 256, "crop_size": 224}, (256, 256), (224, 224)),
        ("CLIP", {"size": 224, "crop_size": 224}, (298, 224), (224, 224)),
        ("Levit", {"size": 224, "crop_size": 224}, (341, 256), (224, 224)),
        ("ConvNext", {"size": 224, "crop_pct": 0.875}, (341, 256), (224, 224)),
        ("ConvNext", {"size": 384}, (384, 384), (384, 384)),
        ("Detr", {"size": 800, "max_size": 1000, "do_pad": True}, (1000, 750), (1000, 750)),
        ("Yolos", {"size": {"shortest_edge": 512, "longest_edge": 864}}, (672, 512), (672, 512)),
        ("DPT", {"size": 518, "keep_aspect_ratio": True, "ensure_multiple_of": 14}, (686, 518), (686, 518)),
    ],
)
def test_each_processor_has_its_own_sizes(name, config, resized, kept):
    config = understood(config | {"image_processor_type": f"{name}ImageProcessorFast"}, "")
    assert resized_and_kept(config, (640, 480)) == (resized, kept)


def test_channels_are_flipped_and_values_shifted_where_the_processor_does(tmp_path):
    red = Image.new("RGB", (4, 4), "red")
    config = {"feature_extractor_type": "MobileViTFeatureExtractor", "size": 2, "crop_size": 2}
    assert pixels(tmp_path, red, config)[:, 0, 0].tolist() == [0, 0, 1]
    config = {"image_processor_type": "EfficientNetImageProcessor", "size": 2, "image_mean": 0.5, "image_std": 0.5}
    assert pixels(tmp_path, red, config | {"rescale_offset": True})[:, 0, 0].tolist() == [-2, -6, -6]


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"image_processor_type": "DonutImageProcessor", "do_thumbnail": True}, "do_thumbnail"),
        ({"image_processor_type": "NewImageProcessor", "size": 4}, "NewImageProcessor"),
        ({"size": 4, "do_pad": True}, "do_pad"),
        ({"size": {"max_height": 4, "max_width": 4}}, "max_height"),
        ({"size": "large"}, "cannot follow"),
    ],
)
def test_a_setting_that_is_not_implemented_is_named(tmp_path, config, named):
    with pytest.raises(InputError, match=rf"preprocessor_config\.json.*{named}"):
        pixels(tmp_path, Image.new("RGB", (4, 4)), config)


def test_a_16_bit_image_is_scaled_to_its_range(tmp_path):
    image = Image.fromarray(np.array([[1000, 2000, 4000]], np.uint16))
    np.testing.assert_allclose(pixels(tmp_path, png(image), {})[0], [[0, 1 / 3, 1]])


def test_audio_is_mixed_down_resampled_and_normalized(tmp_path):
    tone = np.sin(2 * np.pi * 1000 * np.arange(4000) / 8000) / 2
    soundfile.write(file := tmp_path / "tone.wav", np.stack([0 * tone, tone], axis=1), 8000)
    example, config = Example("tone.wav", "audio", file), {"sampling_rate": 16000, "do_normalize": True}
    (wave,) = features_of(example, settings_with(tmp_path, config))
    assert len(wave) == 8000 and np.abs(np.fft.rfft(wave)).argmax() == 500 and wave.std() == pytest.approx(1, abs=1e-3)
    with pytest.raises(InputError, match="ASTFeatureExtractor"):
        features_of(example, settings_with(tmp_path, config | {"feature_extractor_type": "ASTFeatureExtractor"}))
    file.write_bytes(b"RIFF")
    with pytest.raises(InputError, match=r"tone\.wav: cannot decode"):
        features_of(example, settings_with(tmp_path, config))


def test_log_mel_features_are_those_of_the_definition(tmp_path):
    """Computed again with a DFT matrix, explicit triangles, and the mel scale in the other direction."""
    wave = np.random.default_rng(0).normal(0, 0.1, 12000).astype(np.float32)
    (got,) = features_of(Example("noise", "audio", wave), settings_with(tmp_path, WHISPER))

    hertz = np.arange(0, 8000.01, 0.01)
    mel = np.where(hertz < 1000, 3 * hertz / 200, 15 + 27 * np.log(np.maximum(hertz, 1) / 1000) / np.log(6.4))
    corners, bins = np.interp(np.linspace(0, mel[-1], 82), mel, hertz)[:, None], 40.0 * np.arange(201)
    low, peak, high = corners[:-2], corners[1:-1], corners[2:]
    filters = np.minimum((bins - low) / (peak - low), (high - bins) / (high - peak)).clip(0) * 2 / (high - low)
    offsets = np.arange(400)
    places = np.abs(160 * np.arange(100)[:, None] + offsets - 200)
    frames = np.append(wave, np.zeros(5000))[places] * np.sin(np.pi * offsets / 400) ** 2
    power = np.abs(frames @ np.exp(-2j * np.pi * np.outer(offsets, np.arange(201)) / 400)) ** 2
    levels = np.log10((filters @ power.T).clip(1e-10))
    np.testing.assert_allclose(got, (levels.clip(levels.max() - 8) + 4) / 4, atol=1e-4)
