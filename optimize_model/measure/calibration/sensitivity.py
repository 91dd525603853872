"""Measures how much each weight's errors matter, in a number of passes that does not grow with the model.

A *lane* is a disturbed copy of the activations. Each noise starts one in its own segment. As lanes age they are merged,
on the assumption that disturbances of one size and about one age go on to do the same harm.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...graph.nodes import operands
from ...runtime.feeds import Feeds, Sample
from ...runtime.session import Outputs
from ...storage import UniqueNames
from ...targets import Target
from .layers import Weight
from .noise import STRENGTH, Injector, Noise, Site, noises
from .segments import LoadedSegment, Segment, Shelf, cut

_LANES = 12  # that go on from one segment to the next


class Probes(NamedTuple):
    samples: Sequence[Sample]
    outputs: Collection[str]
    distance: Callable[[Feeds, Outputs, Outputs], float]
    """From those outputs without noise to those with it."""


@dataclass(eq=False)
class _Lane:
    members: list[tuple[Noise, float]]
    """Each with its sensitivity for each unit of this lane's loss."""
    parts: dict[int, float] = field(default_factory=dict)
    """The disturbance is the sum of these shelved ones, each times its factor."""

    def merged(self, other: _Lane) -> _Lane:
        members = self.members + other.members
        shares = {lane: (len(lane.members) / len(members)) ** 0.5 for lane in (self, other)}
        return _Lane(members, {key: share * own for lane, share in shares.items() for key, own in lane.parts.items()})

    def end(self, loss: float) -> None:
        for noise, gain in self.members:
            for kind in noise.kinds:
                noise.weight.sensitivities[kind] += gain * loss


def measure_sensitivities(
    model: ir.Model,
    weights: list[Weight],
    probes: Probes,
    target: Target,
    folder: Path,
    progress: Callable[[str], object],
) -> None:
    """Raises Refused."""
    results = [value for value in model.graph.outputs if value.name in probes.outputs]
    segments = cut(model.graph, {operands(node)[0] for weight in weights for node in weight.products}, results)
    sources = [noise for weight in weights for noise in noises(weight)]
    traffic = _Traffic(model, probes, target, folder)
    for number, segment in enumerate(segments, 1):
        progress(f"segment {number} of {len(segments)}")
        nodes = set(segment.nodes)
        here = (noise._replace(sites=[site for site in noise.sites if site.node in nodes]) for noise in sources)
        traffic.cross(segment, [noise for noise in here if noise.sites], is_last=number == len(segments))


class _Traffic:
    def __init__(self, model: ir.Model, probes: Probes, target: Target, folder: Path) -> None:
        self._model, self._probes, self._target, self._folder = model, probes, target, folder
        self._shelf, self._keys, self._rng = Shelf(folder), itertools.count(), np.random.default_rng(0)
        self._lanes: list[_Lane] = []
        self._exact: list[Outputs] = [{} for _ in probes.samples]
        self._names = UniqueNames([*ir.convenience.create_value_mapping(model.graph), *(n.name for n in model.graph)])

    def cross(self, segment: Segment, sources: list[Noise], *, is_last: bool) -> None:
        if (copy := segment.extracted(self._model)) is None:
            return
        injector = Injector(copy, [site for noise in sources for site in noise.sites], self._names)
        loaded, live = LoadedSegment(copy, self._target, self._folder), [str(value.name) for value in segment.live]
        lanes = {lane: list[Site]() for lane in self._lanes}
        lanes |= {_Lane([(noise, 1 / max(noise.error, 1e-30))]): noise.sites for noise in sources}
        keys, figures = {lane: next(self._keys) for lane in lanes}, dict.fromkeys(lanes, 0.0)
        for at, sample in enumerate(self._probes.samples):
            known = sample.feeds | self._exact[at] | injector.silence()
            exact = loaded.run(known, sample.label)
            self._exact[at] = want = {name: exact[name] for name in live}
            for lane, sites in lanes.items():
                disturbed = known | injector.drawn(sites, exact, self._rng)
                for key, factor in lane.parts.items():
                    for name, deviation in self._shelf.take((key, at)).items():
                        disturbed[name] = disturbed[name] + deviation * factor
                got = loaded.run(disturbed, sample.label)
                if any(np.shape(got[name]) != np.shape(want[name]) for name in live):  # a predicted duration
                    figures[lane] = np.inf
                elif is_last:
                    figures[lane] += self._probes.distance(sample.feeds, want, {name: got[name] for name in live})
                else:
                    deviations = {name: got[name] - want[name] for name in live if want[name].dtype.kind == "f"}
                    deviations = {name: np.nan_to_num(found) for name, found in deviations.items() if found.any()}
                    figures[lane] += sum(_relative_energy(found, want[name]) for name, found in deviations.items())
                    self._shelf.put((keys[lane], at), deviations)
        self._lanes = []
        for lane, total in figures.items():
            if not np.isfinite(figure := total / len(self._probes.samples)):
                lane.end(1.0)
            elif is_last:
                lane.end(figure)
            elif figure:  # Each lane goes on at the same size.
                growth = figure / STRENGTH**2
                members = [(noise, gain * growth) for noise, gain in lane.members]
                self._lanes.append(_Lane(members, {keys[lane]: growth**-0.5}))
        while len(self._lanes) > _LANES:
            at = int(np.argmin([len(a.members) + len(b.members) for a, b in itertools.pairwise(self._lanes)]))
            self._lanes[at : at + 2] = [self._lanes[at].merged(self._lanes[at + 1])]


def _relative_energy(deviation: np.ndarray, exact: np.ndarray) -> float:
    """Row by row, as a norm will see it. Feature maps have their channels first."""
    axis = 1 if exact.ndim > 3 else -1
    found, whole = (np.square(np.atleast_1d(side), dtype=np.float32).sum(axis) for side in (deviation, exact))
    return float(np.mean(found / (np.maximum(whole, np.median(whole) / 10) + whole.mean() * 1e-9 + 1e-30)))
