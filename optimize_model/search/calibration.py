"""Gives a calibrated Config its recipes. Configs that differ only after quantization share one calibration."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..config import Config
from ..errors import InputError
from ..graph.program import Program
from ..measure.calibration import Calibration, NeuronOrder, Probes, calibrate, order_neurons
from ..measure.loss import LayerCost
from ..models.signature import Role
from ..passes import tradeoffs
from ..passes.actions import Actions
from ..passes.prune import neurons
from ..passes.prune.neurons import Narrowings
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
    base = replace(_before_quantizing(config), dropped_neurons=config.dropped_neurons)
    if (key := (base, config.float16)) not in original.calibrations:
        original.calibrations[key] = _calibrate(original, base, config.float16)
    return original.calibrations[key]


def narrowings(original: Original, config: Config) -> Narrowings | None:
    """None unless the Config drops neurons."""
    if not config.quantize or not config.dropped_neurons or tradeoffs.is_disabled(config, neurons.NAME):
        return None
    if (base := _before_quantizing(config)) not in original.neuron_orders:
        original.neuron_orders[base] = _order_neurons(original, base)
    order = original.neuron_orders[base]
    return order.narrowings(config.dropped_neurons / 100) if order else {}


def _before_quantizing(config: Config) -> Config:
    """Every token is a prediction to learn from, so calibration runs behind the original's interface."""
    later = names_after_quantizing()
    return replace(
        tradeoffs.exact(config),
        quantize=config.quantize,
        last_token_logits=False,
        genai=False,
        context_length=None,
        disable=set(config.disable) - later,
        enable=set(config.enable) - later,
    )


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
    meter, actions = original.meter, Actions(config, original.signature, narrowings=narrowings(original, config))
    samples, probes, distance = meter.samples(original.part), meter.probes(original.part), meter.distance(original.part)
    switches = {spec.name: probes[0].feeds[spec.name] for spec in original.signature.with_role(Role.CACHE_BRANCH)}
    samples, probes, padded = (
        [sample for sample in part if all(np.all(sample.feeds[name] == on) for name, on in switches.items())]
        for part in (samples, probes, meter.padded(original.part))
    )
    with _prepared(original, actions) as program:
        if program is None:
            return None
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


def _order_neurons(original: Original, config: Config) -> NeuronOrder | None:
    meter, part = original.meter, original.part
    samples, probes = (
        meter.samples(part),
        Probes(meter.probes(part), meter.distance(part).outputs, meter.distance(part)),
    )
    with _prepared(original, Actions(config, original.signature)) as program:
        if program is None:
            return None
        return order_neurons(program, samples, probes, original.scratch(), original.progress.step)


@contextlib.contextmanager
def _prepared(original: Original, actions: Actions) -> Iterator[Program | None]:
    original.progress("preparing calibration")
    fix_noise(model := original.load())  # calibration needs the same numbers in every run
    program = before_quantizing(model, actions)
    try:
        with np.errstate(all="ignore"):
            yield program
    except Refused as refusal:
        raise InputError(f"cannot calibrate: {refusal}") from refusal
