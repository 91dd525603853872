"""The graphs that do one job together, each with its duty, and the settings beside them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path

import onnx

from ..errors import InputError
from ..storage import load_model
from .roles import read_signature
from .settings import Settings, read_json
from .signature import Signature

Source = Path | onnx.ModelProto
COMPONENTS = "export.json"
"""Where transformers' exporter lists the graphs of a folder."""


class Duty(StrEnum):
    """What a graph does in its job."""

    MODEL = "model"  # All of it. The signature says whether it is a decoder.
    ENCODER = "encoder"
    FIRST_STEP = "first-step"
    STEP = "step"  # With a KV cache or states.
    MERGED = "merged"  # The first step or a later one, as a flag says.
    IMAGE_ENCODER = "image-encoder"
    CONNECTOR = "connector"
    EMBEDDING = "embedding"
    BACKBONE = "backbone"  # A decoder without its embedding and its output layer.
    HEAD = "head"
    OTHER = "other"


# The names by which loaders find the graphs: Optimum's, transformers.js's and transformers'.
_STEMS = {
    "encoder_model": Duty.ENCODER,
    "decoder_model_merged": Duty.MERGED,
    "decoder_model": Duty.FIRST_STEP,
    "decoder_with_past_model": Duty.STEP,
    "vision_encoder": Duty.IMAGE_ENCODER,
    "embed_tokens": Duty.EMBEDDING,
    "encoder": Duty.ENCODER,
    "prefill": Duty.FIRST_STEP,
    "decode": Duty.STEP,
    "image_encoder": Duty.IMAGE_ENCODER,
    "connector": Duty.CONNECTOR,
    "multi_modal_projector": Duty.CONNECTOR,
    "embed_vision": Duty.CONNECTOR,
    "language_model": Duty.BACKBONE,
    "lm_head": Duty.HEAD,
}
# A published folder holds the same job several times, as in encoder_model_fp16.onnx.
_NAME = re.compile(f"({'|'.join(_STEMS)})([_.-].*)?")


@dataclass(frozen=True, eq=False)
class Part:
    """One graph."""

    source: Source
    duty: Duty = Duty.MODEL

    @property
    def path(self) -> Path:
        """Of a graph that was found in a folder."""
        assert isinstance(self.source, Path)
        return self.source

    @cached_property
    def signature(self) -> Signature:
        return read_signature(load_model(self.source))


@dataclass(frozen=True)
class Export:
    parts: tuple[Part, ...]
    """The graphs to optimize. They are judged together, and delivered whole or not at all."""
    settings: Settings
    companions: tuple[Part, ...] = ()
    """The rest of the job, where the user named only one of its files. They run as they are."""

    @classmethod
    def of(cls, source: Source) -> Export:
        """The export of one file, or of a model in memory."""
        if not isinstance(source, Path):
            return cls((Part(source),), Settings())
        siblings = {source, *(path for path in source.parent.glob("*.onnx") if _job_of(path) == _job_of(source))}
        parts = _parts(sorted(siblings))
        (own,) = (part for part in parts if part.source == source)
        return cls((own,), Settings.beside(source), tuple(part for part in parts if part is not own))

    def part(self, *duties: Duty) -> Part | None:
        """The graph of the first of these duties that the job has, companions included."""
        return next((part for duty in duties for part in (*self.parts, *self.companions) if part.duty is duty), None)


def exports_among(models: Iterable[Path]) -> list[Export]:
    jobs: dict[object, list[Path]] = {}
    for path in models:
        jobs.setdefault(_job_of(path), []).append(path)
    return [Export(_parts(paths), Settings.beside(paths[0])) for paths in jobs.values()]


def listed_beside(model: Path) -> dict[str, str]:
    """By their files, the components in the export.json of transformers' exporter. Other tools use that name too."""
    with contextlib.suppress(InputError, AttributeError, KeyError, TypeError):
        components = read_json(model.with_name(COMPONENTS))["components"]
        return {component["file"]: name for name, component in components.items()}
    return {}


def _job_of(path: Path) -> object:
    """Equal for the files of one job."""
    if path.name in listed_beside(path):
        return path.parent
    return (path.parent, found[2]) if (found := _NAME.fullmatch(path.stem)) else path


def _parts(paths: list[Path]) -> tuple[Part, ...]:
    if len(paths) == 1:
        return (Part(paths[0]),)
    listed = listed_beside(paths[0])
    names = (_NAME.fullmatch(listed.get(path.name, path.stem)) for path in paths)
    return tuple(Part(path, _STEMS[found[1]] if found else Duty.OTHER) for path, found in zip(paths, names))
