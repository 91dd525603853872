"""Turns image files into pixel values, as the model's preprocessor_config.json describes."""

from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from ...models.settings import Settings
from ...models.signature import Axis, Input
from .examples import Example
from .files import library

_UNCROPPED_FROM = 384  # pixels; from this side on, processors with `crop_pct` stretch the whole image
_BILINEAR = 2


def pixels_of(example: Example, settings: Settings, spec: Input) -> np.ndarray:
    return read_image(example.content, settings.preprocessor("image_processor")[0], spec)


def read_image(path: Path, config: dict[str, Any], spec: Input) -> np.ndarray:
    pillow, operations = library("PIL.Image", "image"), library("PIL.ImageOps", "image")
    channels_last = spec.axes[1] is Axis.HEIGHT
    try:
        with pillow.open(path) as opened:
            image = operations.exif_transpose(opened).convert(
                "L" if spec.shape[3 if channels_last else 1] == 1 else "RGB"
            )
    except Exception as error:  # Each decoder fails in its own way.
        raise InputError(f"{path}: cannot decode the image ({error}); remove it") from error
    size, crop = _sizes(config, *image.size)
    image = image.resize(size, config.get("resample", _BILINEAR))
    left, top = ((whole - kept) // 2 for whole, kept in zip(size, crop))
    pixels = np.atleast_3d(np.asarray(image.crop((left, top, left + crop[0], top + crop[1])), np.float64))
    if config.get("do_rescale", True):
        pixels = pixels * config.get("rescale_factor", 1 / 255)
    if config.get("do_normalize", "image_mean" in config):
        pixels = (pixels - config["image_mean"]) / config["image_std"]
    return (pixels if channels_last else pixels.transpose(2, 0, 1))[None]


def _sizes(config: dict[str, Any], width: int, height: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The width and height to resize to, and those of the centre that is kept."""
    size = config["size"] if config.get("do_resize", "size" in config) else {"width": width, "height": height}
    crop = config.get("crop_size") if config.get("do_center_crop") else None
    if isinstance(size, int):  # as older files have it
        size = {"shortest_edge": size} if crop or "crop_pct" in config else {"width": size, "height": size}
    if (side := size.get("shortest_edge")) and config.get("crop_pct"):
        crop = side
        size = (
            {"shortest_edge": int(side / config["crop_pct"])}
            if side < _UNCROPPED_FROM
            else {"width": side, "height": side}
        )
    if side := size.get("shortest_edge"):
        factor = min(side / min(width, height), (size.get("longest_edge") or np.inf) / max(width, height))
        size = {"width": max(int(width * factor + 1e-6), 1), "height": max(int(height * factor + 1e-6), 1)}
    crop = {"width": crop, "height": crop} if isinstance(crop, int) else crop or size
    return (size["width"], size["height"]), (crop["width"], crop["height"])
