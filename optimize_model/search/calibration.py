"""Gives a calibrated Config its recipes. Configs that differ only after quantization share one calibration."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..config import Config
from ..errors import InputError
from ..measure.accuracy import LayerCost
from ..measure.calibration import Calibration, Probes, calibrate
from ..models.signature import Role
from ..passes import tradeoffs
from ..passes.actions import Actions
from ..passes.quantize.recipes import Recipes
from ..passes.rewriting import before_quantizing
from ..passes.table import names_after_quantizing
from ..runtime.feeds import Feeds
from ..runtime.noise import fix_noise
from ..runtime.process import Refused
from .original import Original
from .task import task_for

_COSTLIEST_SHOWN = 5


def calibration_for(original: Original, config: Config) -> Calibration | None:
    """None if the Config is not calibrated, or the model has no weight for that."""
    if not config.calibrated:
        return None
    later = names_after_quantizing()
    # Every token is a prediction to learn from, so it runs behind the original's interface.
    base = replace(
        tradeoffs.exact(config),
        quantize=config.quantize,
        last_token_logits=False,
        genai=False,
        context_length=None,
        disable=set(config.disable) - later,
        enable=set(config.enable) - later,
    )
    if (key := (base, config.float16)) not in original.calibrations:
        original.calibrations[key] = _calibrate(original, base, config.float16)
    return original.calibrations[key]


def level_of(original: Original, config: Config, calibration: Calibration) -> int:
    if config.level is None:
        return calibration.allocation.balanced(task_for(original).negligible)
    return max(0, min(config.level, len(calibration.allocation.losses) - 1))


def recipes(original: Original, config: Config) -> Recipes | None:
    if (calibration := calibration_for(original, config)) is None:
        return None
    return calibration.recipes(level_of(original, config, calibration), original.progress.step("rounding"))


def costliest_layers(original: Original, config: Config) -> list[LayerCost]:
    if (calibration := calibration_for(original, config)) is None:
        return []
    choices = calibration.allocation.choices(level_of(original, config, calibration))
    losses = {weight: weight.loss(choice) for weight, choice in choices.items() if weight.loss(choice)}
    return [
        LayerCost(weight.name, str(choices[weight].scheme), losses[weight] / sum(losses.values()))
        for weight in sorted(losses, key=losses.__getitem__, reverse=True)[:_COSTLIEST_SHOWN]
    ]


def _calibrate(original: Original, config: Config, in_float16: bool) -> Calibration | None:
    original.progress("preparing calibration")
    assert original.data is not None
    task, data, actions = task_for(original), original.data, Actions(config, original.signature)
    fix_noise(model := original.load())  # calibration needs the same numbers in every run
    if (program := before_quantizing(model, actions)) is None:
        return None
    switches = {spec.name: data.probes[0].feeds[spec.name] for spec in original.signature.with_role(Role.CACHE_BRANCH)}
    samples, probes = (
        [sample for sample in part if all(np.all(sample.feeds[name] == on) for name, on in switches.items())]
        for part in (data.calibration, data.probes)
    )

    def distance(feeds: Feeds, want: np.ndarray, got: np.ndarray) -> float:
        if want.shape != got.shape:  # Noise changed a predicted duration.
            return 1.0
        return float(task.distances(task.units(feeds, want), task.units(feeds, got)).mean())

    try:
        with np.errstate(all="ignore"):
            return calibrate(
                program,
                samples,
                Probes(probes, task.output, distance),
                original.scratch(),
                bits=actions.bits,
                in_float16=in_float16,
                ids=actions.token_inputs,
                switches=switches,
                step=original.progress.step,
            )
    except Refused as refusal:
        raise InputError(f"cannot calibrate on {data.path}: {refusal}") from refusal
