"""Reads how a model's image processor in transformers resizes and crops. What we do not implement is an error."""

import re
from typing import Any

from ...errors import InputError

Size = tuple[int, int]
"""Width and height."""

_NEAREST, _BILINEAR, _BICUBIC = 0, 2, 3
_UNCROPPED_FROM = 384  # pixels; from this side on, ConvNeXt's processor stretches the whole image
_CROPS = {"do_center_crop": True}
_BY_EDGE = {"size_is_edge": True}  # what a size means that is one number, as in older files
# The processors that scripts/check_processors.py compares with transformers, and what each does unless told otherwise.
_PROCESSORS: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("", "vit", "segformer", "rtdetr")},
    **{name: {"resample": _BICUBIC} for name in ("blip", "siglip", "dpt")},
    **{name: {"resample": _BICUBIC} | _CROPS for name in ("beit", "deit")},
    **{name: {"resample": _BICUBIC} | _CROPS | _BY_EDGE for name in ("clip", "bit", "levit")},
    **dict.fromkeys(("mobilenetv1", "mobilenetv2"), _CROPS | _BY_EDGE),
    **dict.fromkeys(("detr", "conditionaldetr", "deformabledetr", "yolos"), _BY_EDGE),
    "convnext": {"crop_pct": 224 / 256} | _BY_EDGE,
    "mobilevit": {"do_flip_channel_order": True} | _CROPS | _BY_EDGE,
    "efficientnet": {"resample": _NEAREST, "include_top": True},
}
_USUAL = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255, "resample": _BILINEAR}
_IMPLEMENTED = re.compile(
    "do_(resize|center_crop|rescale|normalize|convert_rgb|flip_channel(s|_order))|(crop_|max_)?size|crop_pct|resample"
    "|rescale_(factor|offset)|image_(mean|std)|include_top|keep_aspect_ratio|ensure_multiple_of|default_to_square"
)
# These name classes, or concern labels and batches.
_HARMLESS = re.compile(
    r"_.*|.*_(type|class)|(do_)?reduce_labels|do_convert_annotations|(data_)?format|image_seq_length"
)


def understood(stated: dict[str, Any], model_type: str) -> dict[str, Any]:
    """The settings with their processor's defaults, and its name as `processor`."""
    stated = {key: value for key, value in stated.items() if value is not None}
    kind = stated.get("image_processor_type") or stated.get("feature_extractor_type") or ""
    name = re.sub("(ImageProcessor|FeatureExtractor).*", "", kind).lower()
    if not name and model_type.replace("_", "") in _PROCESSORS:
        name = model_type.replace("_", "")
    if name in ("idefics3", "smolvlm"):  # One tile with the whole image, as with do_image_splitting off.
        kept = {key: value for key, value in stated.items() if re.search("rescale|normalize|mean|std|resample", key)}
        name, stated = "vit", kept | {"size": stated["max_image_size"]["longest_edge"]}
    # Detectors pad the images of a batch to the largest, which does nothing to one image.
    idle = {"do_pad"} if name.endswith(("detr", "yolos")) or (name == "dpt" and "size_divisor" not in stated) else ()
    for key, value in stated.items():
        if value and key not in idle and not _IMPLEMENTED.fullmatch(key) and not _HARMLESS.fullmatch(key):
            raise InputError(f"the image setting {key!r} is not implemented")
    if name not in _PROCESSORS:
        raise InputError(f"the image processor {kind!r} is not implemented")
    guessed = {"processor": name, "do_normalize": "image_mean" in stated, "do_resize": bool(name) or "size" in stated}
    if not name and stated.get("do_center_crop"):
        guessed |= _BY_EDGE
    return _USUAL | guessed | _PROCESSORS[name] | stated


def resized_and_kept(config: dict[str, Any], image: Size) -> tuple[Size, Size]:
    """The size to resize to, and that of the centre that is kept."""
    size = _sides(config["size"], config.get("size_is_edge", False)) if config["do_resize"] else {}
    kept = _sides(config["crop_size"], False) if config.get("do_center_crop") else {}
    if unknown := {*size, *kept} - {"width", "height", "shortest_edge", "longest_edge"}:
        raise InputError(f"the image size {min(unknown)!r} is not implemented")
    edge = size.get("shortest_edge")
    if edge and config.get("crop_pct"):
        kept = _sides(edge, False)
        resized = _by_edge(image, int(edge / config["crop_pct"])) if edge < _UNCROPPED_FROM else (edge, edge)
    elif edge:
        edge = int(edge * 256 / 224) if config["processor"] == "levit" else edge
        resized = _by_edge(image, edge, size.get("longest_edge") or config.get("max_size"))
        if config["processor"] == "yolos":
            resized = resized[0] // 16 * 16, resized[1] // 16 * 16
    else:
        resized = _stretched(config, image, (size["width"], size["height"])) if size else image
    return resized, (kept["width"], kept["height"]) if kept else resized


def _sides(size: Any, is_edge: bool) -> dict[str, int]:
    if isinstance(size, int):
        return {"shortest_edge": size} if is_edge else {"width": size, "height": size}
    if isinstance(size, list):
        return {"height": size[0], "width": size[1]}
    return {key: value for key, value in size.items() if value is not None}


def _by_edge(image: Size, edge: int, longest: int | None = None) -> Size:
    short, long = sorted(image)
    exact = min(edge, longest * short / long) if longest else edge
    sides = max(round(exact), 1), max(int(exact * long / short), 1)
    return sides if image[0] < image[1] else sides[::-1]


def _stretched(config: dict[str, Any], image: Size, wanted: Size) -> Size:
    """Depth models keep the proportions, with whichever of the two factors changes the image less."""
    factors = [wanted[axis] / image[axis] for axis in (0, 1)]
    if config.get("keep_aspect_ratio"):
        factors = [min(reversed(factors), key=lambda factor: abs(1 - factor))] * 2
    step = config.get("ensure_multiple_of", 1)
    width, height = (max(round(side * factor / step), 1) * step for side, factor in zip(image, factors))
    return width, height
