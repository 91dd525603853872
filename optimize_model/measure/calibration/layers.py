"""The weights of a model in groups: those that get one form, and those that read the same activations."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from ...graph.nodes import describe, op, operands
from ...passes.quantize.plan import PRODUCTS, WeightPlan, connected
from ...passes.quantize.recipes import Range, Smoothing
from ...passes.quantize.schemes import Scheme
from ...passes.quantize.weights import Matrix
from .statistics import Statistics

Kind = Literal["weights", "activations", "lookups"]
"""Of an error: from rounding the weight of a product, from rounding its input, or in a row that is looked up."""


class Choice(NamedTuple):
    """One way to store a weight."""

    scheme: Scheme | None
    time: float
    """Relative to the float product, with the passes over its input and output."""
    errors: dict[Kind, float]
    """Squared, for one row of the result."""
    smoothing: Smoothing | None = None
    ranges: tuple[Range, Range] | None = None


@dataclass(eq=False)
class Weight:
    """Matrices that get one scheme."""

    readers: dict[ir.Node, list[Matrix]]
    choices: list[Choice] = field(default_factory=list)
    rows: int = 0
    """That it multiplied during calibration."""
    energy: np.ndarray = field(default_factory=lambda: np.ones(1))
    """The mean square of each input."""
    sensitivities: dict[Kind, float] = field(default_factory=lambda: defaultdict(float))
    """The model's loss for each unit of error."""

    @cached_property
    def matrices(self) -> list[Matrix]:
        return list(dict.fromkeys(matrix for matrices in self.readers.values() for matrix in matrices))

    @cached_property
    def products(self) -> list[ir.Node]:
        return [node for node in self.readers if op(node) != "Gather"]

    @cached_property
    def lookups(self) -> list[ir.Node]:
        return [node for node in self.readers if op(node) == "Gather"]

    @cached_property
    def squares(self) -> dict[Matrix, np.ndarray]:
        """Summed over each channel."""
        found = {}
        for matrix in self.matrices:
            with matrix.mapped() as weights:
                found[matrix] = np.einsum("ij,ij->i", weights, weights, dtype=np.float32, casting="same_kind")
        return found

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(squares).all() for squares in self.squares.values())

    @property
    def name(self) -> str:
        first, *others = self.products or self.lookups
        return describe(first) + (f" and {len(others)} more" if others else "")

    @cached_property
    def size(self) -> int:
        return sum(matrix.channels * matrix.depth for matrix in self.matrices)

    def loss(self, choice: Choice) -> float:
        return sum(self.sensitivities[kind] * error for kind, error in choice.errors.items())


@dataclass(eq=False)
class Layer:
    """Weights that share their inputs, and so their statistics and their smoothing."""

    weights: list[Weight]
    statistics: Statistics = field(default_factory=Statistics)

    @property
    def inputs(self) -> list[ir.Value]:
        return list(dict.fromkeys(operands(node)[0] for weight in self.weights for node in weight.products))


def find_layers(plan: WeightPlan, *, one_form_each: bool) -> list[Layer]:
    """With `one_form_each`, the products of one input get the same form, and so round that input only once."""
    readers: dict[Matrix, list[ir.Node]] = {}
    for node, matrices in plan.readers.items():
        for matrix in matrices:
            readers.setdefault(matrix, []).append(node)
    layers = []
    for members in connected(
        [*matrices, *(operands(node)[:1] if op(node) in PRODUCTS else ())] for node, matrices in plan.readers.items()
    ):
        matrices = [member for member in members if isinstance(member, Matrix)]
        together = [matrices] if one_form_each else connected(plan.readers[n] for m in matrices for n in readers[m])
        layers.append(Layer([Weight({n: plan.readers[n] for m in group for n in readers[m]}) for group in together]))
    return layers
