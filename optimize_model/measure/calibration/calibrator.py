"""The steps of calibration: statistics layer by layer, then sensitivities, then the order of all choices."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...graph.driver import rewrite
from ...graph.program import Program
from ...graph.rule import RuleSet
from ...passes.quantize.recipes import Recipes, recipe_key
from ...passes.quantize.schemes import Rows
from ...passes.quantize.weights import Matrix
from ...passes.simplify.folding import take_branch
from ...runtime.feeds import Feeds, Sample
from .allocation import Allocation
from .observer import Observer
from .rounder import Rounder
from .segments import runnable
from .sensitivity import Probes, measure_sensitivities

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
    observer = Observer(program, folder, ids, bits, rows, in_float16=in_float16)
    model = runnable(program)
    if not (weights := observer.observe(model, samples, padded, step("calibrating"))):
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
