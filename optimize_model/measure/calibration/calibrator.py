"""The steps of calibration: statistics layer by layer, then sensitivities, then the order of all choices."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ...fusions import rms_norm
from ...graph import facts
from ...graph.driver import rewrite
from ...graph.finish import finish
from ...graph.program import Program
from ...graph.rule import RuleSet
from ...passes.quantize.convolutions import find_convolutions
from ...passes.quantize.experts import expert_schemes, find_experts
from ...passes.quantize.plan import find_weights
from ...passes.quantize.recipes import Recipes, recipe_key
from ...passes.quantize.schemes import Rows, table_schemes
from ...passes.quantize.smoothing import extra_passes
from ...passes.quantize.weights import Matrix
from ...passes.simplify.folding import take_branch
from ...runtime.feeds import Feeds, Sample
from ...storage import drop_contradicted_records
from ...targets.operators import F16, F32
from .allocation import Allocation
from .estimates import Estimator, offered_schemes, table_choices
from .experts import ExpertBlock
from .layers import Layer, Weight, find_layers
from .ranges import Ranges, ends
from .rounder import Rounder
from .sensitivity import Probes, measure_sensitivities
from .statistics import Statistics
from .stream import Tap, stream

Report = Callable[[str], object]


@dataclass(frozen=True)
class Calibration:
    allocation: Allocation
    _keys: dict[Matrix, bytes]
    _rounder: Rounder

    def recipes(self, level: int, progress: Report) -> Recipes:
        choices, recipes = self.allocation.choices(level), {}
        for at, (weight, choice) in enumerate(choices.items()):
            progress(f"weight {at + 1} of {len(choices)}")
            for matrix in filter(self._keys.__contains__, weight.matrices):
                recipes[self._keys[matrix]] = self._rounder.recipe(weight, matrix, choice)
        return recipes


def calibrate(
    program: Program,
    samples: Sequence[Sample],
    probes: Probes,
    folder: Path,
    *,
    bits: int,
    rows: Rows,
    in_float16: bool,
    ids: Collection[str],
    switches: Feeds,
    step: Callable[[str], Report],
    padded: Sequence[Sample] = (),
) -> Calibration | None:
    """Consumes a program that is ready to be quantized. None if it has no weight for that. Raises Refused.

    `switches` are the inputs that choose a branch, with their values in all samples. `step` starts a step of the
    progress, and returns where to report on it. `padded` batches only widen the ranges.
    """
    _take_branches(program, switches)
    layers = _reachable(program, find_layers(find_weights(program, ids), one_form_each=bits == 8))
    convolutions = {} if in_float16 else find_convolutions(program)
    observer = _Observer(program, layers, [Weight({node: [matrix]}) for node, matrix in convolutions.items()], folder)
    found = find_experts(program, F16 if in_float16 else None)
    observer.add_experts({node: stacks for node, stacks in found.items() if node.graph is program.graph})
    rewrite(program, rms_norm.rules)
    drop_contradicted_records(model := finish(program))
    observer.observe(model, samples, padded, bits, rows, in_float16, step("calibrating"))
    if not (weights := [weight for weight in observer.weights if weight.choices]):
        return None
    keys = {matrix: recipe_key(matrix) for weight in weights for matrix in weight.matrices}
    counts = Counter(keys.values())
    measure_sensitivities(model, weights, probes, program.target, folder, step("measuring each layer's sensitivity"))
    distinct = {matrix: key for matrix, key in keys.items() if counts[key] == 1}
    return Calibration(Allocation.of(weights, bits), distinct, observer.rounder)


def _take_branches(program: Program, switches: Feeds) -> None:
    """Only the main graph's values can be observed."""
    for value in program.graph.inputs:
        if value.name in switches:
            value.replace_all_uses_with(program.constants.of_array(switches[value.name]))
    rules = RuleSet()
    rules.on("If", required=True)(take_branch)
    rewrite(program, rules)


def _reachable(program: Program, layers: list[Layer]) -> list[Layer]:
    for layer in layers:
        layer.weights = [w for w in layer.weights if all(node.graph is program.graph for node in w.products)]
    return [layer for layer in layers if layer.weights]


def _both(first: Tap | None, second: Tap) -> Tap:
    return lambda activations, at: (first and first(activations, at), second(activations, at))


class _Observer:
    """Turns each layer's statistics into its choices as soon as they are complete, and frees them."""

    def __init__(self, program: Program, layers: list[Layer], convolutions: list[Weight], folder: Path) -> None:
        self._program, self._layers, self._convolutions, self._folder = program, layers, convolutions, folder
        self.weights = [*(weight for layer in layers for weight in layer.weights), *convolutions]
        self.rounder = Rounder(folder)
        # Now, since the norms may be written out before the model runs.
        self._passes = {
            layer: {
                centred: max(extra_passes(x, is_centred=centred) for x in layer.inputs) for centred in (False, True)
            }
            for layer in layers
            if layer.inputs
        }

    def add_experts(self, found: dict[ir.Node, list[Matrix]]) -> None:
        for number, (node, stacks) in enumerate(found.items()):
            block = ExpertBlock(node, stacks, self._folder / f"experts {number}.npz")
            self.rounder.experts[block.weight] = block
            self.weights.append(block.weight)

    def observe(
        self,
        model: ir.Model,
        samples: Sequence[Sample],
        padded: Sequence[Sample],
        bits: int,
        rows: Rows,
        in_float16: bool,
        progress: Report,
    ) -> None:
        maps = {value: Statistics() for weight in self._convolutions for value in ends(weight.products[0])}

        def tap(add: Callable[[np.ndarray], None], widen: Callable[[np.ndarray], None] | None = None) -> Tap:
            return lambda activations, at: add(activations) if at < len(samples) else widen and widen(activations)

        taps = {value: tap(statistics.add_positions) for value, statistics in maps.items()}
        waiting = [layer for layer in self._passes if not any(x in maps for x in layer.inputs)]
        taps |= {x: tap(layer.statistics.add_tokens, layer.statistics.widen) for layer in waiting for x in layer.inputs}
        blocks = list(self.rounder.experts.values())
        for block in blocks:
            for slot, value in enumerate(block.inputs):
                taps[value] = _both(taps.get(value), tap(partial(block.see, slot)))
        seen: set[ir.Value] = set()
        for values in (
            stream(model, taps, [*samples, *padded], self._program.target, self._folder, progress) if taps else ()
        ):
            seen.update(values)
            for layer in [layer for layer in waiting if seen.issuperset(layer.inputs)]:
                waiting.remove(layer)
                self._estimate(layer, bits, rows, in_float16)
                layer.statistics.forget()
            for block in [block for block in blocks if seen.issuperset(block.inputs)]:
                blocks.remove(block)
                schemes = expert_schemes(self._program, block.weight.products[0], bits, F16 if in_float16 else None)
                block.estimate(schemes, rounds_activations=not self._program.target.on_gpu)
        for weight in self.weights:
            if not weight.products:
                weight.choices = table_choices(weight, table_schemes(self._program, bits))
        self._estimate_convolutions(maps)

    def _estimate(self, layer: Layer, bits: int, rows: Rows, in_float16: bool) -> None:
        layer.statistics.flush()
        if not layer.statistics.is_usable or not all(weight.is_finite for weight in layer.weights):
            return
        dtype = F16 if in_float16 else facts.dtype(layer.weights[0].matrices[0].stored)
        # Smoothing could take activations out of float16's range.
        in_integers = dtype == F32 and not self._program.target.on_gpu
        estimator = Estimator(layer, self._passes[layer], rows, rounds_activations=in_integers)
        estimator.choices(partial(offered_schemes, self._program, dtype, bits, rows), may_smooth=in_integers)
        self.rounder.keep(layer.weights, estimator.moments, estimator.sizes)

    def _estimate_convolutions(self, maps: dict[ir.Value, Statistics]) -> None:
        for statistics in maps.values():
            statistics.flush()
        maps = {value: statistics for value, statistics in maps.items() if statistics.is_usable}
        usable = [w for w in self._convolutions if all(value in maps for value in ends(w.products[0])) and w.is_finite]
        if not usable:
            return
        ranges = Ranges((weight.products[0] for weight in usable), maps)
        for weight in usable:
            ranges.choose(weight)
            inputs = maps[ends(weight.products[0])[0]]
            self.rounder.keep([weight], inputs.moments(), np.ones_like(inputs.mean))
