"""Which sizes and paddings a signature is tried at."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from ..models.signature import Axis, Kind, Role, Signature

Padding = Literal["none", "right", "left", "holes", "varied"]
Numbers = Literal["mixed", "positive", "zero", "unit"]

_LONG = 70
_FUSED_IN_FLOAT32 = 256  # tokens; from here on, CUDA takes other kernels in float32
_WIDEST_WINDOW_CROSSED = 256
_IMAGE_SIDES = (64, 224, 32, 384, 256, 128, 512)
_LATENT_SIDES = (8, 16, 32, 64)
_FRAMES = (400, 3000, 16000)
_PADDINGS: tuple[Padding, ...] = ("right", "left", "holes")
_TRACED_GUESSES = 8
_MOST_TRACED_TOKENS = 1 << 13  # a wrong guess is often a hidden size, and must stay cheap


@dataclass(frozen=True)
class Scenario:
    batch: int = 1
    length: int = 7
    past: int = 0
    padding: Padding = "none"
    source: int = 12
    height: int = 8
    width: int = 8
    frames: int = _FRAMES[0]
    free: int | None = None
    """The size of every axis without a meaning; by default each dimension name gets its own."""
    numbers: Numbers = "mixed"
    """What inputs without a role hold. With "unit", a few numbers are settings near 1, and more are a small vector."""
    steps: int = 0
    """The one-token steps that follow, each fed with the previous run's presents."""

    def size(self, axis: Axis) -> int:
        return self.past + self.length if axis is Axis.TOTAL else getattr(self, axis.value)


def guesses(signature: Signature, on_gpu: bool = False) -> Iterator[list[Scenario]]:
    """Lists of scenarios, likeliest first. A graph may fix sizes that it declares dynamic, so each list is a guess."""
    if signature.with_role(Role.LATENT):
        yield from (_pictures(side, wider=side * 2) for side in _LATENT_SIDES)
    elif signature.with_role(Role.IMAGE):
        sides = dict.fromkeys([signature.image_size or _IMAGE_SIDES[0], *_IMAGE_SIDES])
        yield from (_pictures(side, wider=side * 3 // 2) for side in sides)
    elif signature.with_role(Role.AUDIO):
        for frames in _FRAMES:
            yield [
                Scenario(frames=frames),
                Scenario(2, 11, 0, "right", frames=frames),
                Scenario(frames=frames * 3 // 2),
            ]
    elif signature.kind is Kind.OTHER:
        yield [
            Scenario(1, numbers="positive"),
            Scenario(3),
            Scenario(2, free=1),
            Scenario(4, free=4),
            Scenario(2, free=16),
        ]
    elif signature.speaks:
        yield [Scenario(1, 7), Scenario(1, 3), Scenario(2, 12, 0, "right")]
    else:
        yield _texts(signature, on_gpu)
    for numbers in ("positive", "zero"):
        for size in (3, 16, 64, 2, 1):
            plain = Scenario(length=size, source=size, free=size, numbers=numbers)
            yield [plain, replace(plain, batch=min(size, 3))]
    for first, second in signature.traced_sizes[:_TRACED_GUESSES]:
        for batch, length in ((first, second), (second, first)):
            if length is not None and (batch or 1) * length <= _MOST_TRACED_TOKENS:
                yield _at_length(length, batch)


def fit(scenario: Scenario, signature: Signature) -> Scenario:
    """The scenario with the sizes that the signature fixes, and with defaults for those that it has no use for."""
    fixed: dict[Axis, int] = {}
    for spec in signature.inputs:
        for dim, axis in zip(spec.shape, spec.axes):
            broadcasts = dim == 1 and (
                spec.role in (Role.TIMESTEP, Role.POSITIONS) or _is_wide_mask(spec.role, spec.axes)
            )
            if isinstance(dim, int) and axis is not Axis.FREE and not broadcasts:
                fixed.setdefault(axis, dim if axis is Axis.BATCH else dim * spec.patch)
    used = {axis for spec in signature.inputs for axis in spec.axes}
    if Axis.PAST not in used:
        fixed[Axis.PAST] = 0
    if (total := fixed.pop(Axis.TOTAL, None)) is not None:
        length = fixed.setdefault(Axis.LENGTH, max(total - fixed.get(Axis.PAST, min(scenario.past, total - 1)), 0))
        fixed.setdefault(Axis.PAST, max(total - length, 0))
    if Axis.TOTAL in used:
        used.add(Axis.LENGTH)
    unused = {axis.value: getattr(Scenario(), axis.value) for axis in Axis if axis not in used | {Axis.TOTAL}}
    changes: dict[str, Any] = unused | {axis.value: size for axis, size in fixed.items()}
    if signature.speaks:
        changes["numbers"] = "unit" if scenario.numbers == "mixed" else scenario.numbers
    if not signature.with_role(Role.MASK, Role.LENGTHS):
        changes["padding"] = "none"
    return replace(scenario, **changes)


def _is_wide_mask(role: Role, axes: tuple[Axis, ...]) -> bool:
    return role is Role.MASK and len(axes) > 2


def _pictures(side: int, wider: int) -> list[Scenario]:
    square = Scenario(height=side, width=side)
    return [
        square,
        replace(square, batch=2, length=11, source=5, padding="right"),
        replace(square, width=wider, numbers="positive"),
    ]


def _at_length(length: int, batch: int | None) -> list[Scenario]:
    plain = Scenario(batch or 1, length, source=length, frames=length, free=length)
    return [plain, *(replace(plain, batch=batch or 3, padding=padding) for padding in _PADDINGS)]


def _texts(signature: Signature, on_gpu: bool) -> list[Scenario]:
    window = signature.window or 0
    long = max(_LONG, window + 6) if window <= _WIDEST_WINDOW_CROSSED else _LONG
    if signature.safe_length is not None:
        long = max(min(long, signature.safe_length), 1)
    prompts = [
        Scenario(1, 7),
        Scenario(1, 1, source=1),
        Scenario(3, 19, 0, "right", source=14),
        Scenario(3, 18, 0, "left", source=15),
        Scenario(2, 13, 0, "holes", source=9),
        Scenario(2, long, 0, "right", source=min(long, 33)),
        # GPU kernels are chosen by whether the queries are a multiple of 8 or 16, and may then trip over the keys.
        Scenario(2, 8, 0, "right", source=13),
        Scenario(1, 16, source=16),
    ]
    if on_gpu and (signature.max_length or math.inf) >= _FUSED_IN_FLOAT32 + 15:
        prompts.append(Scenario(1, _FUSED_IN_FLOAT32, 13 if signature.with_role(Role.PAST) else 0, source=13))
    if not signature.with_role(Role.PAST, Role.STATE):
        return prompts
    steps = [
        Scenario(1, 1, 9),
        Scenario(3, 1, 14, "left", source=10),
        Scenario(2, 1, long - 1, "holes", source=21),
        Scenario(1, 3, 5),
        Scenario(2, 4, 11, "left"),
        Scenario(3, 5, 6, "right"),
        Scenario(2, 8, 5, source=13),
    ]
    if signature.with_role(Role.CROSS_PAST) and signature.kind is not Kind.MERGED:
        # The first step belongs to another file, which computes the cross-attention cache.
        return [*steps, Scenario(2, 1, 3, "left", steps=3)]
    return [*prompts, *steps, Scenario(2, 6, 0, "left", steps=3)]
