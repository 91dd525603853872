"""Seeded sample inputs for a signature, built the way callers build them."""

import math
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ..models.signature import CARRIED, Axis, Input, Role, Signature
from ..runtime.feeds import Sample
from .scenarios import Padding, Scenario, fit, guesses

_MOST_SETTINGS = 4
MAX_SAMPLE_ELEMENTS = 1 << 26
"""A scenario whose inputs hold more elements than this is skipped."""


@dataclass(frozen=True)
class Restrictions:
    """What some flags rule out of a model's inputs."""

    right_padding_only: bool = False
    length_multiple: int = 1
    shared_rows: bool = True
    """Whether one row of a mask, of positions or of token types may serve a whole batch."""


def sample_sets(signature: Signature, restrictions: Restrictions, on_gpu: bool = False) -> Iterator[Iterator[Sample]]:
    """Sets of samples, likeliest first. Use the samples that the model accepts from the first set that has any."""
    tried: set[Scenario] = set()
    for guess in guesses(signature, on_gpu):
        restricted = (_restrict(scenario, restrictions) for scenario in guess)
        fresh = [s for s in dict.fromkeys(fit(s, signature) for s in restricted) if s not in tried]
        tried.update(fresh)
        yield (sample for scenario in fresh for sample in draw(signature, scenario))


def draw(signature: Signature, scenario: Scenario) -> Iterator[Sample]:
    """The sample of a fitted scenario and those of its decode steps; nothing when it is too large."""
    fed_back: dict[str, str] = {}
    for step in range(scenario.steps + 1 if signature.presents else 1):
        now = replace(scenario, length=1, past=scenario.past + scenario.length + step - 1) if step else scenario
        shapes = _shapes(signature, now)
        if sum(max(math.prod(shape), *shape, 1) for shape in shapes.values()) > MAX_SAMPLE_ELEMENTS:
            return
        rng = np.random.default_rng(zlib.crc32(repr(now).encode()))
        masks = _Masks(now, appended=step)
        feeds = {spec.name: _value(spec, shapes[spec.name], now, masks, rng) for spec in signature.inputs}
        yield Sample(_label(signature, now, shapes) + (f", decode step {step}" if step else ""), feeds, fed_back)
        # The cross-attention cache is computed once, by the run without a past, and is then kept.
        roles = [role for role in CARRIED if role is not Role.CROSS_PAST or now.past == 0]
        fed_back = {spec.name: spec.present for spec in signature.with_role(*roles) if spec.present}


def with_shared_rows(signature: Signature, samples: Iterable[Sample]) -> Iterator[Sample]:
    """One sample for each mask, position or token type input, in which a single row of it serves the whole batch."""
    main = signature.main_input
    others = [spec for spec in signature.with_role(Role.MASK, Role.POSITIONS, Role.IDS) if spec is not main]
    batched = (
        sample for sample in samples if main and main.shape and len(sample.feeds[main.name]) > 1 and not sample.fed_back
    )
    sample = next(batched, None) if others else None
    for spec in others if sample else ():
        if sample and spec.axes[:1] == (Axis.BATCH,) and not isinstance(spec.shape[0], int):
            feeds = sample.feeds | {spec.name: sample.feeds[spec.name][:1]}
            yield Sample(f"{sample.label}, one row of {spec.name!r} for the whole batch", feeds)


def padding_mask(batch: int, length: int, padding: Padding) -> np.ndarray:
    """True at real tokens. Every row has one, and the rows differ."""
    mask = np.ones((batch, length), bool)
    for row in range(batch):
        cut = min((min(length // 3, 24), 1, length // 2)[row % 3], max(length - 1, 0))
        if padding == "right":
            mask[row, length - cut :] = False
        elif padding == "left" and row % 3 != 1:
            mask[row, :cut] = False
        elif padding == "varied":  # evenly, from all of the length down to an eighth
            mask[row, math.ceil(length - length * 7 / 8 * row / max(batch - 1, 1)) :] = False
        elif padding == "holes":
            mask[row, 1 + row % 3 : -1 : 3 + row % 2] = False
    return mask


@dataclass(frozen=True)
class _Masks:
    scenario: Scenario
    appended: int
    """Decode steps so far. Each adds a real token to the prompt's mask."""

    def along(self, axis: Axis) -> np.ndarray:
        batch, padding = self.scenario.batch, self.scenario.padding
        if axis not in (Axis.TOTAL, Axis.LENGTH):
            return padding_mask(batch, self.scenario.size(axis), padding)
        prompt = padding_mask(batch, self.scenario.size(Axis.TOTAL) - self.appended, padding)
        return np.concatenate([prompt, np.ones((batch, self.appended), bool)], axis=1)


def _restrict(scenario: Scenario, restrictions: Restrictions) -> Scenario:
    if restrictions.right_padding_only and scenario.padding != "none":
        # Tokens that follow a padded past would turn its padding into holes.
        scenario = replace(scenario, padding="none" if scenario.past or scenario.steps else "right")
    if (multiple := restrictions.length_multiple) > 1:
        length, source = (math.ceil(size / multiple) * multiple for size in (scenario.length, scenario.source))
        scenario = replace(scenario, length=length, source=source, steps=0)
    return scenario


def _shapes(signature: Signature, scenario: Scenario) -> dict[str, tuple[int, ...]]:
    """Free dimensions differ in size, so that swapped axes show. A name may be a sum of products of other names."""
    free: dict[str, int] = {}

    def factor(word: str) -> int:
        if re.fullmatch(r"[0-9]{1,9}", word):
            return int(word)
        return scenario.free or free.setdefault(word, 2 + (len(free) + scenario.batch) % 7)

    def size(spec: Input, index: int) -> int:
        dim, axis = spec.shape[index], spec.axes[index]
        if isinstance(dim, int):
            return dim
        if axis is not Axis.FREE:
            return scenario.size(axis) // (1 if axis is Axis.BATCH else spec.patch)
        terms = (dim or f"unnamed {index}").split("+")
        return sum(math.prod(factor(word.strip()) for word in term.split("*")) for term in terms)

    return {spec.name: tuple(size(spec, index) for index in range(len(spec.shape))) for spec in signature.inputs}


def _value(spec: Input, shape: tuple[int, ...], scenario: Scenario, masks: _Masks, rng: np.random.Generator) -> Any:
    if spec.is_sequence:
        return [_value(replace(spec, is_sequence=False), shape, scenario, masks, rng) for _ in range(3)]
    if spec.dtype == ir.DataType.STRING:
        return np.array(rng.choice(["a", "b", "two words", "7"], shape), dtype=object)
    value: Any
    match spec.role:
        case Role.IDS:
            value = rng.integers(0, spec.limit or 2, shape)
            if scenario.padding in ("right", "varied") and (spec.limit or 0) > 2 and len(shape) == 2:
                # Some models find their padding by its id, which is 0 or 1 in most vocabularies.
                value = np.where(_spread(masks.along(spec.axes[1]), shape), value, scenario.batch % 2)
        case Role.MASK if spec.axes[-1] is Axis.WIDTH:
            rows, columns = (padding_mask(shape[0], size, scenario.padding) for size in shape[1:])
            value = rows[:, :, None] & columns[:, None]
        case Role.MASK:
            value = _spread(masks.along(spec.axes[-1]), shape)
            if len(shape) > 2 and scenario.padding == "holes":  # Each query gets holes of its own, never at key 0.
                value = value & ((rng.random(shape) < 0.7) | (np.arange(shape[-1]) == 0))
        case Role.POSITIONS if len(shape) == 1:
            value = scenario.past + np.arange(shape[0])
        case Role.POSITIONS:
            counted = np.maximum(masks.along(spec.axes[-1]).cumsum(axis=1) - 1, 0)
            value = np.broadcast_to(_spread(counted, shape[-2:]), shape)
            if len(shape) == 3:  # M-RoPE's streams, which differ within an image
                value = value // np.arange(1, len(value) + 1)[:, None, None]
        case Role.LENGTHS:
            value = np.resize(masks.along(Axis.TOTAL).sum(axis=1), shape)
        case Role.COUNTER:
            value = scenario.past
        case Role.CACHE_BRANCH:
            value = np.full(shape, scenario.past > 0)
        case Role.TIMESTEP:
            value = rng.integers(1, 50, shape)
        case _:
            value = _numbers(spec, shape, scenario, rng)
    return np.array(value, dtype=spec.dtype.numpy(), order="C")


def _spread(rows: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A (batch, tokens) array in a shape that may have axes between those, or only the last tokens."""
    rows = rows[: shape[0], max(rows.shape[1] - shape[-1], 0) :]
    if rows.shape != (shape[0], shape[-1]):  # The declared sizes contradict each other.
        return np.ones(shape, rows.dtype)
    return np.broadcast_to(rows.reshape(shape[0], *[1] * (len(shape) - 2), shape[-1]), shape)


def _numbers(spec: Input, shape: tuple[int, ...], scenario: Scenario, rng: np.random.Generator) -> Any:
    if scenario.numbers == "unit" and spec.dtype.is_floating_point():
        return rng.uniform(0.8, 1.1, shape) if math.prod(shape) <= _MOST_SETTINGS else rng.normal(0, 0.1, shape)
    if spec.dtype == ir.DataType.BOOL:
        return rng.random(shape) < {"mixed": 0.5, "unit": 0.5, "positive": 1, "zero": 0}[scenario.numbers]
    if not spec.dtype.is_integer():
        return rng.standard_normal(shape, np.float32) if scenario.numbers == "mixed" else rng.uniform(0.1, 0.9, shape)
    if scenario.numbers in ("positive", "zero"):
        return np.full(shape, scenario.numbers == "positive")
    # Small, because it may be a size or a trip count, and not 0, because it may be a divisor.
    return rng.integers(0, spec.limit, shape) if spec.limit else rng.integers(1, 4, shape)


def _label(signature: Signature, scenario: Scenario, shapes: dict[str, tuple[int, ...]]) -> str:
    used = {axis for spec in signature.inputs for axis in spec.axes}
    used = (used | {Axis.LENGTH} if Axis.TOTAL in used else used) - {Axis.FREE, Axis.TOTAL}
    parts = [f"{axis} {scenario.size(axis)}" for axis in Axis if axis in used]
    if scenario.padding != "none":
        parts.append("holes in the mask" if scenario.padding == "holes" else f"{scenario.padding} padding")
    if used <= {Axis.BATCH}:
        parts = [f"shapes {', '.join(map(str, list(shapes.values())[:3]))}" if shapes else "no inputs"]
    return ", ".join(parts)


def nudged(sample: Sample) -> Sample:
    """Moves each float32 input to its neighbour. Whole numbers stay, since they may be flags, masks or counts."""

    def nudge(value: Any) -> Any:
        if getattr(value, "dtype", None) != np.float32:
            return value
        return np.where(value == np.round(value), value, np.nextafter(value, np.float32(np.inf)))

    return replace(sample, feeds={name: nudge(value) for name, value in sample.feeds.items()})
