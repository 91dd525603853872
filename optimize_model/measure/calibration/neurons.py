"""Orders the neurons of feed-forward blocks by how little the data needs them (optimal brain surgeon)."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...graph.nodes import operands
from ...graph.program import Program
from ...passes.prune.neurons import Narrowing, Narrowings, find_feed_forwards
from ...passes.quantize.weights import Matrix
from ...runtime.feeds import Sample
from .layers import Weight
from .segments import runnable
from .sensitivity import Probes, measure_sensitivities
from .statistics import Statistics
from .stream import stream

_GROUP = 32  # Widths stay multiples of it, which rotations and blocks need.
_STEPS = 16
# Of each neuron's variance: the ridge of the refit, and more of it where there are few rows for each neuron.
_RIDGE, _RIDGE_A_NEURON_A_ROW = 0.02, 0.1


class _Hidden(NamedTuple):
    key: bytes
    matrix: Matrix
    mean: np.ndarray
    covariance: Path
    drops: list[np.ndarray]
    """The neurons that go in each step."""

    def narrowed(self, steps: int) -> Narrowing:
        """The least-squares fit of the whole layer's result."""
        covariance, weight = np.load(self.covariance), self.matrix.read().T
        kept = np.setdiff1d(np.arange(len(weight)), np.concatenate(self.drops[:steps]))
        fitted = np.linalg.solve(covariance[np.ix_(kept, kept)], covariance[kept] @ weight)
        return Narrowing(kept, fitted, self.mean @ weight - self.mean[kept] @ fitted)


@dataclass(frozen=True)
class NeuronOrder:
    _layers: list[_Hidden]
    _steps: list[tuple[int, float]]
    """From the most harmless: the number of a layer, and the share of all blocks' work that its next step saves."""

    def narrowings(self, share: float) -> Narrowings:
        counts = Counter[int]()
        for number, saved in self._steps:
            if (share := share - saved) < -saved / 2:
                break
            counts[number] += 1
        return {self._layers[number].key: self._layers[number].narrowed(count) for number, count in counts.items()}


def order_neurons(
    program: Program,
    samples: Sequence[Sample],
    probes: Probes,
    folder: Path,
    step: Callable[[str], Callable[[str], object]],
) -> NeuronOrder:
    """Consumes a program that is ready to be quantized. Raises Refused."""
    blocks = {operands(block.down)[0]: (key, block) for key, block in find_feed_forwards(program).items()}
    model, observed = runnable(program), {value: Statistics() for value in blocks}
    layers, weights, errors, works = list[_Hidden](), [], [], []
    progress = step("looking for neurons to drop")
    for values in stream(
        model,
        blocks,
        lambda value, rows, _: observed[value].add_tokens(rows),
        samples,
        program.target,
        folder,
        progress,
    ):
        for value in values:
            (statistics := observed.pop(value)).flush()
            key, block = blocks[value]
            weight = Weight({block.down: [block.matrix]}, rows=statistics.rows)
            if not statistics.is_usable or not weight.is_finite:
                continue
            weight.energy, (mean, covariance) = statistics.energy(), _ridged(statistics)
            np.save(file := folder / f"neurons {len(layers)}.npy", covariance)
            found = list(drops(covariance, block.matrix.read().T))
            layers.append(_Hidden(key, block.matrix, mean, file, [neurons for neurons, _ in found]))
            weights.append(weight)
            errors.append(np.maximum.accumulate([error / len(neurons) for neurons, error in found]))
            works.append(statistics.rows * block.weights_a_neuron)
    if weights:
        measure_sensitivities(
            model, weights, probes, program.target, folder, step("measuring each block's sensitivity")
        )
    total = sum(work * weight.matrices[0].depth for work, weight in zip(works, weights))
    ranked = sorted(
        (weight.sensitivities["weights"] * error / work, number, at, len(layers[number].drops[at]) * work / total)
        for number, (weight, work) in enumerate(zip(weights, works))
        for at, error in enumerate(errors[number])
    )
    return NeuronOrder(layers, [(number, saved) for _, number, _, saved in ranked])


def _ridged(statistics: Statistics) -> tuple[np.ndarray, np.ndarray]:
    hessian, first, mass, _ = statistics.moments()
    covariance = hessian / mass - np.outer(mean := first / mass, mean)
    variances = np.maximum(covariance.diagonal(), 1e-4 * hessian.diagonal())
    ridge = _RIDGE + _RIDGE_A_NEURON_A_ROW * len(mean) / statistics.rows
    np.fill_diagonal(covariance, variances + ridge * (variances + variances.mean() / 100) + 1e-20)
    return mean, covariance


def drops(covariance: np.ndarray, weight: np.ndarray) -> Iterator[tuple[np.ndarray, float]]:
    """Step by step: the neurons that the others replace best, and the squared error that this adds to a row."""
    sizes, left = np.sqrt(covariance.diagonal()), np.arange(len(covariance))
    precision, weight = np.linalg.inv(covariance / sizes / sizes[:, None]), weight * sizes[:, None]
    count = max(len(left) // _STEPS // _GROUP, 1) * _GROUP
    while len(left) >= 2 * count:
        pool = np.argsort(np.square(weight).sum(axis=1) / precision.diagonal(), kind="stable")[: 2 * count]
        gone = pool[_cheapest(precision[np.ix_(pool, pool)], weight[pool], count)]
        kept = np.setdiff1d(np.arange(len(left)), gone)
        inverse, cross = np.linalg.inv(precision[np.ix_(gone, gone)]), precision[np.ix_(kept, gone)]
        yield left[gone], float(np.sum((moved := inverse @ weight[gone]) * weight[gone]))
        precision = precision.take(kept, axis=0).take(kept, axis=1) - cross @ inverse @ cross.T
        weight, left = weight[kept] - cross @ moved, left[kept]


def _cheapest(precision: np.ndarray, weight: np.ndarray, count: int) -> list[int]:
    """One after another, since of two twins each looks needless."""
    chosen: list[int] = []
    for _ in range(count):
        costs = np.einsum("ij,ij->i", weight, weight) / np.maximum(precision.diagonal(), 1e-30)
        costs[chosen] = np.inf
        chosen.append(at := int(costs.argmin()))
        column = precision[:, at, None] / precision[at, at]
        weight, precision = weight - column * weight[at], precision - column * precision[at]
    return chosen
