"""Gives a calibrated Config its recipes. Configs that differ only after quantization share one calibration."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..config import Config
from ..errors import InputError
from ..measure.calibration import Calibration, Probes, calibrate
from ..measure.loss import LayerCost
from ..models.signature import Role
from ..passes import tradeoffs
from ..passes.actions import Actions
from ..passes.quantize.recipes import Recipes
from ..passes.rewriting import before_quantizing
from ..passes.table import names_after_quantizing
from ..runtime.noise import fix_noise
from ..runtime.process import Refused
from .original import Original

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
        speculate=False,
        disable=set(config.disable) - later,
        enable=set(config.enable) - later,
    )
    if (key := (base, config.float16)) not in original.calibrations:
        original.calibrations[key] = _calibrate(original, base, config.float16)
    return original.calibrations[key]


def level_of(original: Original, config: Config, calibration: Calibration) -> int:
    if config.level is None:
        return calibration.allocation.balanced(original.meter.distance(original.part).negligible)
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


def most_precise_layers(original: Original, config: Config) -> str:
    """Those that have not got their cheapest form, the costliest first."""
    if (calibration := calibration_for(original, config)) is None:
        return ""
    cheapest, chosen = map(calibration.allocation.choices, (0, level_of(original, config, calibration)))
    raised = [weight for weight in chosen if chosen[weight] is not cheapest[weight]]
    raised.sort(key=lambda weight: -weight.loss(cheapest[weight]))
    named = [f"{weight.name} ({chosen[weight].scheme or 'float'})" for weight in raised[:_COSTLIEST_SHOWN]]
    return ", ".join(named) + (f", and {len(raised) - len(named)} more" if raised[len(named) :] else "")


def _calibrate(original: Original, config: Config, in_float16: bool) -> Calibration | None:
    meter, actions = original.meter, Actions(config, original.signature)
    samples, probes, distance = meter.samples(original.part), meter.probes(original.part), meter.distance(original.part)
    original.progress("preparing calibration")
    fix_noise(model := original.load())  # calibration needs the same numbers in every run
    if (program := before_quantizing(model, actions)) is None:
        return None
    switches = {spec.name: probes[0].feeds[spec.name] for spec in original.signature.with_role(Role.CACHE_BRANCH)}
    samples, probes, padded = (
        [sample for sample in part if all(np.all(sample.feeds[name] == on) for name, on in switches.items())]
        for part in (samples, probes, meter.padded(original.part))
    )
    try:
        with np.errstate(all="ignore"):
            return calibrate(
                program,
                samples,
                Probes(probes, distance.outputs, distance),
                original.scratch(),
                bits=actions.bits,
                rows=actions.rows,
                in_float16=in_float16,
                ids=actions.token_inputs,
                switches=switches,
                step=original.progress.step,
                padded=padded,
            )
    except Refused as refusal:
        raise InputError(f"cannot calibrate: {refusal}") from refusal
