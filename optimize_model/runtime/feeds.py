"""The inputs of one run, and the masks, positions and empty caches that follow from the others."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..errors import InputError
from ..models.signature import Axis, Input, Role, Signature

Feeds = dict[str, Any]
ALONG_TEXT = (Axis.LENGTH, Axis.TOTAL, Axis.SOURCE)


@dataclass(frozen=True)
class Sample:
    label: str
    feeds: Feeds
    fed_back: dict[str, str] = field(default_factory=dict)
    """The inputs that take an output of the same model's previous run, in place of their value in `feeds`."""
    from_user: bool = False


def token_inputs(signature: Signature, axis: Axis) -> list[Input]:
    """The ids of the tokens along that axis, and then those of their types: the larger table is the vocabulary."""
    found = [spec for spec in signature.with_role(Role.IDS) if spec.axes[1] is axis]
    return sorted(found, key=lambda spec: -(spec.limit or 0))


def fixed_size(signature: Signature, axis: Axis) -> int | None:
    specs = signature.with_role(Role.IDS, Role.CONTEXT, Role.IMAGE, Role.AUDIO)
    sizes = (dim for spec in specs for dim, meaning in zip(spec.shape, spec.axes) if meaning is axis)
    return next((dim for dim in sizes if isinstance(dim, int)), None)


def sizes_of(signature: Signature, feeds: Feeds) -> dict[Axis, int]:
    """The largest, since an axis of size 1 may broadcast."""
    sizes: dict[Axis, int] = {}
    for spec in signature.inputs:
        for axis, size in zip(spec.axes, getattr(feeds.get(spec.name), "shape", ())):
            sizes[axis] = max(sizes.get(axis, 0), size)
    return sizes


def completed(signature: Signature, given: Feeds, past: int = 0) -> Feeds:
    """Every input of the graph, for sequences without padding that follow `past` tokens."""
    sizes = {Axis.BATCH: 1} | sizes_of(signature, given) | {Axis.PAST: past}
    sizes[Axis.TOTAL] = sizes[Axis.PAST] + sizes.get(Axis.LENGTH, 0)
    feeds = {spec: given[spec.name] if spec.name in given else _implied(spec, sizes) for spec in signature.inputs}
    return {
        spec.name: value.astype(spec.dtype.numpy(), copy=False) if isinstance(value, np.ndarray) else value
        for spec, value in feeds.items()
    }


def _implied(spec: Input, sizes: Mapping[Axis, int]) -> np.ndarray:
    shape = [
        dim if isinstance(dim, int) and axis not in (*ALONG_TEXT, Axis.BATCH) else sizes.get(axis, -1)
        for dim, axis in zip(spec.shape, spec.axes)
    ]
    match spec.role if min(shape, default=0) >= 0 else None:
        case Role.MASK:
            return np.ones(shape)
        case Role.PAST | Role.CROSS_PAST | Role.STATE:
            return np.zeros(shape, np.float32)
        case Role.COUNTER:
            return np.array(sizes[Axis.PAST])
        case Role.POSITIONS:
            return np.broadcast_to(sizes[Axis.PAST] + np.arange(shape[-1]), shape)
        case Role.LENGTHS:
            return np.full(shape, sizes.get(Axis.FRAMES, sizes[Axis.TOTAL]))
        case Role.CACHE_BRANCH:
            return np.full(shape, sizes[Axis.PAST] > 0)
    raise InputError(f"this --data gives nothing for the input {spec.name!r}; give .npz files with all the inputs")
