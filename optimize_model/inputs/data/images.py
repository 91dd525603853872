"""Turns images into pixel values, as the model's processor does."""

import io
from typing import Any

import numpy as np

from ...errors import InputError
from ...models.settings import Settings
from ...models.signature import Axis, Input
from .examples import Example
from .files import library, preprocessing
from .image_settings import resized_and_kept, understood


def pixels_of(example: Example, settings: Settings, spec: Input) -> np.ndarray:
    """A batch of one."""
    channels_last = spec.axes[1] is Axis.HEIGHT
    image = _decoded(example, "L" if spec.shape[3 if channels_last else 1] == 1 else "RGB")
    stated, path = settings.preprocessor("image_processor")
    with preprocessing(path):
        pixels = preprocessed(image, understood(stated, str(settings.get("model_type", ""))))
    return (pixels if channels_last else pixels.transpose(2, 0, 1))[None]


def preprocessed(image: Any, config: dict[str, Any]) -> np.ndarray:
    """Height, width and channels."""
    size, kept = resized_and_kept(config, image.size)
    left, top = ((whole - part) // 2 for whole, part in zip(size, kept))
    image = image.resize(size, config["resample"]).crop((left, top, left + kept[0], top + kept[1]))
    pixels = np.atleast_3d(np.asarray(image, np.float64))
    if config["do_rescale"]:
        pixels = pixels * config["rescale_factor"] - bool(config.get("rescale_offset"))
    if config["do_normalize"]:
        pixels = (pixels - config["image_mean"]) / config["image_std"]
    if config.get("include_top"):
        pixels = pixels / config["image_std"]
    if not np.isfinite(pixels).all():
        raise ValueError("the pixel values are not finite")
    return pixels[..., ::-1] if config.get("do_flip_channel_order") else pixels


def _decoded(example: Example, mode: str) -> Any:
    pillow, operations = library("PIL.Image", "image"), library("PIL.ImageOps", "image")
    content = example.content
    try:
        if hasattr(content, "dtype"):
            image = pillow.fromarray(np.asarray(content))
        elif isinstance(content, pillow.Image):
            image = content
        else:
            with pillow.open(io.BytesIO(content) if isinstance(content, bytes) else content) as opened:
                image = operations.exif_transpose(opened)
        if image.mode[0] in "IF":  # Pillow would clip these at 255. Scanners and cameras fill any part of the range.
            values = np.asarray(image, np.float64)
            image = pillow.fromarray(np.uint8(np.rint((values - values.min()) * 255 / (np.ptp(values) or 1))))
        return image.convert(mode)
    except Exception as error:  # Each decoder fails in its own way.
        raise InputError(f"{example.where}: cannot decode the image ({error}); remove it") from error
