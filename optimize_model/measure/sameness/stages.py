"""Compares two models stage by stage, where their final outputs are too unstable to compare. `cuts` says why."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from ...inputs.samples import nudged
from ...inputs.sampling import Run
from ...models.export import Source
from ...models.signature import Signature
from ...runtime.feeds import Feeds, Sample
from ...runtime.session import Edit, Outputs, Session
from ...storage import load_model
from .cuts import choose_cuts, cut, expose, fed_name
from .difference import NOISE_MARGIN, DifferenceTally
from .positions import Layout, covered, read_layouts
from .result import Comparison, Mismatch

_MOST_BYTES = 1 << 30  # of the original's tensors, over all samples


@dataclass(frozen=True)
class Agreement:
    cuts: list[str]
    samples: int
    largest: float | None
    unstable: list[str]
    """The tensors that were not compared, since the original differs from itself within their stage."""


@dataclass
class Stages:
    original: Source
    signature: Signature
    comparison: Comparison
    tolerance: float
    session: Callable[..., Session]
    """Loads a model with further edits and settings."""

    def compare(self, candidate: Source, runs: Sequence[Run], *, chaotic: bool) -> Agreement | None:
        """None if there is nowhere to cut. Raises Mismatch or Refused."""
        if not (names := choose_cuts(load_model(self.original), load_model(candidate), chaotic=chaotic)):
            return None
        recorded = self._record(names, runs, complete=not chaotic)
        layouts = read_layouts(self.signature, [(sample.feeds, outputs) for sample, outputs in recorded])
        cutting = partial(cut, types={name: ir.DataType.from_numpy(recorded[0][1][name].dtype) for name in names})
        errors = self._errors(self.session(candidate, cutting), recorded, layouts)
        suspects = [name for name, error in errors.items() if error > self.tolerance]
        noise = self._noise(cutting, recorded, layouts) if suspects and chaotic else {}
        for name in suspects:
            # A stage is excused only where rounding alone moves the original past the tolerance too.
            if noise.get(name, 0) * NOISE_MARGIN < min(errors[name], self.tolerance * NOISE_MARGIN):
                size = (
                    "in shape or labels"
                    if math.isinf(errors[name])
                    else f"by {errors[name]:.1e} of its largest magnitude"
                )
                raise Mismatch(f"tensor {name!r} differs {size} (tolerance {self.tolerance:g}) within one stage")
        largest = max((error for name, error in errors.items() if name not in suspects), default=None)
        return Agreement(names, len(recorded), largest, suspects)

    def _record(self, names: list[str], runs: Sequence[Run], *, complete: bool) -> list[Run]:
        """Each sample also feeds the tensors that it gave. Without `complete`, as many as fit in memory."""
        session, spent = self.session(self.original, partial(expose, names=names)), 0
        recorded: list[Run] = []
        for sample in sorted(_standalone(runs), key=lambda sample: not sample.from_user):
            outputs = session.run(session.cast(sample.feeds))
            recorded.append((replace(sample, feeds=sample.feeds | {fed_name(n): outputs[n] for n in names}), outputs))
            spent += sum(getattr(array, "nbytes", 0) for array in outputs.values())
            if spent > _MOST_BYTES and not complete:
                break
        return recorded

    def _noise(self, cutting: Edit, recorded: list[Run], layouts: dict[str, Layout]) -> dict[str, float]:
        """With the runtime's optimizations on, so that a fault of theirs does not pass for rounding."""
        session = self.session(self.original, cutting)
        return self._errors(
            session, ((nudged(sample), session.run(session.cast(sample.feeds))) for sample, _ in recorded), layouts
        )

    def _errors(self, session: Session, recorded: Iterable[Run], layouts: dict[str, Layout]) -> dict[str, float]:
        errors: dict[str, float] = {}
        for sample, expected in recorded:
            actual = session.run(session.cast(sample.feeds))
            for name, want in expected.items():
                errors[name] = max(errors.get(name, 0), self._error(sample.feeds, layouts[name], want, actual[name]))
        return errors

    def _error(self, feeds: Feeds, layout: Layout, want: Any, got: Any) -> float:
        tally, kept = DifferenceTally(math.inf), None
        if isinstance(want, np.ndarray):
            if self.comparison.last_token_logits and want.ndim == got.ndim == 3 and got.shape[1] == 1:
                want = want[:, -1:]
            kept = covered(self.signature, feeds, layout, want.shape, self.comparison.padding_zeroed)
        try:
            tally.compare("", want, got, kept)
        except Mismatch:
            return math.inf
        return tally.largest or 0.0


def _standalone(runs: Sequence[Run]) -> Iterable[Sample]:
    """Decode steps get the original's KV cache, so that they need no run before them."""
    carried: Feeds = {}
    previous: Outputs = {}
    for sample, outputs in runs:
        carried = (
            carried | {name: previous[output] for name, output in sample.fed_back.items()} if sample.fed_back else {}
        )
        previous = outputs
        yield replace(sample, feeds=sample.feeds | carried, fed_back={})
