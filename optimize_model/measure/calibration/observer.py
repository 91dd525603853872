"""Finds a program's weights, and gives each its choices from the activations that reach it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.program import Program
from ...passes.quantize.convolutions import find_convolutions
from ...passes.quantize.experts import expert_schemes, find_experts
from ...passes.quantize.plan import find_weights
from ...passes.quantize.schemes import Rows, table_schemes
from ...passes.quantize.smoothing import extra_passes
from ...runtime.feeds import Sample
from ...targets.operators import F16, F32
from .estimates import Estimator, offered_schemes, table_choices
from .experts import ExpertBlock
from .layers import Layer, Weight, find_layers
from .ranges import Ranges, ends
from .rounder import Rounder
from .statistics import Statistics
from .stream import stream

Watcher = Callable[[np.ndarray], object]


class Observer:
    """Turns each layer's statistics into its choices as soon as they are complete, and frees them."""

    def __init__(
        self, program: Program, folder: Path, ids: Collection[str], bits: int, rows: Rows, *, in_float16: bool
    ) -> None:
        self._program, self._folder, self._bits, self._rows = program, folder, bits, rows
        self._dtype, self.rounder = F16 if in_float16 else None, Rounder(folder)
        self._layers = _reachable(program, find_layers(find_weights(program, ids), one_form_each=bits == 8))
        found = {} if in_float16 else find_convolutions(program)
        self._convolutions = [Weight({node: [matrix]}) for node, matrix in found.items()]
        for number, (node, stacks) in enumerate(find_experts(program, self._dtype).items()):
            if node.graph is program.graph:
                block = ExpertBlock(node, stacks, folder / f"experts {number}.npz")
                self.rounder.experts[block.weight] = block
        # Now, since the norms may be written out before the model runs.
        self._passes = {
            layer: {
                centred: max(extra_passes(x, is_centred=centred) for x in layer.inputs) for centred in (False, True)
            }
            for layer in self._layers
            if layer.inputs
        }

    def observe(
        self, model: ir.Model, samples: Sequence[Sample], padded: Sequence[Sample], progress: Callable[[str], object]
    ) -> list[Weight]:
        """The weights that have a choice. Raises Refused."""
        maps = {value: Statistics() for weight in self._convolutions for value in ends(weight.products[0])}
        watchers = defaultdict[ir.Value, list[Watcher]](list, {x: [found.add_positions] for x, found in maps.items()})
        wideners: dict[ir.Value, Watcher] = {}
        waiting: list[tuple[list[ir.Value], Callable[[], None]]] = []
        for layer in (layer for layer in self._passes if maps.keys().isdisjoint(layer.inputs)):
            waiting.append((layer.inputs, partial(self._estimate, layer)))
            for x in layer.inputs:
                watchers[x].append(layer.statistics.add_tokens)
                wideners[x] = layer.statistics.widen
        for block in self.rounder.experts.values():
            waiting.append((block.inputs, partial(self._estimate_experts, block)))
            for slot, x in enumerate(block.inputs):
                watchers[x].append(partial(block.see, slot))

        def tap(value: ir.Value, activations: np.ndarray, at: int) -> None:
            if at < len(samples):
                for watcher in watchers[value]:
                    watcher(activations)
            elif value in wideners:
                wideners[value](activations)

        seen, target = set[ir.Value](), self._program.target
        for values in stream(model, watchers, tap, [*samples, *padded], target, self._folder, progress):
            seen.update(values)
            for complete in [entry for entry in waiting if seen.issuperset(entry[0])]:
                waiting.remove(complete)
                complete[1]()
        weights = [weight for layer in self._layers for weight in layer.weights]
        for weight in weights:
            if not weight.products and weight.is_finite:
                weight.choices = table_choices(weight, table_schemes(self._program, self._bits))
        self._estimate_convolutions(maps)
        return [weight for weight in (*weights, *self._convolutions, *self.rounder.experts) if weight.choices]

    def _estimate(self, layer: Layer) -> None:
        layer.statistics.flush()
        if layer.statistics.is_usable and all(weight.is_finite for weight in layer.weights):
            dtype = self._dtype or facts.dtype(layer.weights[0].matrices[0].stored)
            # Smoothing could take activations out of float16's range.
            in_integers = dtype == F32 and not self._program.target.on_gpu
            offered = partial(offered_schemes, self._program, dtype, self._bits, self._rows)
            # A step has one row, but the encoder's states have many.
            rows: Rows = "many" if all(x.is_graph_input() for x in layer.inputs) else self._rows
            estimator = Estimator(layer, self._passes[layer], rows, rounds_activations=in_integers)
            estimator.choices(offered, may_smooth=in_integers)
            self.rounder.keep(layer.weights, estimator.moments, estimator.sizes)
        layer.statistics.forget()

    def _estimate_experts(self, block: ExpertBlock) -> None:
        schemes = expert_schemes(self._program, block.weight.products[0], self._bits, self._dtype)
        block.estimate(schemes, rounds_activations=not self._program.target.on_gpu)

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


def _reachable(program: Program, layers: list[Layer]) -> list[Layer]:
    for layer in layers:
        layer.weights = [w for w in layer.weights if all(node.graph is program.graph for node in w.products)]
    return [layer for layer in layers if layer.weights]
