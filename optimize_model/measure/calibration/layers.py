"""The weights of a model in groups: those that get one form, and those that read the same activations."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...graph.nodes import describe, op, operands
from ...passes.quantize.plan import PRODUCTS, WeightPlan, connected
from ...passes.quantize.recipes import Range, Smoothing
from ...passes.quantize.schemes import Scheme
from ...passes.quantize.weights import Matrix
from .statistics import Statistics


class Choice(NamedTuple):
    """One way to store a weight. Errors are squared, for one row of the result."""

    scheme: Scheme | None
    time: float
    """Relative to the float product, with the passes over its input and output."""
    error: float = 0.0
    lookup_error: float = 0.0
    smoothing: Smoothing | None = None
    ranges: tuple[Range, Range] | None = None


@dataclass(eq=False)
class Weight:
    """Matrices that get one form."""

    matrices: list[Matrix]
    products: list[ir.Node]
    lookups: list[ir.Node]
    choices: list[Choice] = field(default_factory=list)
    rows: int = 0
    """That it multiplied during calibration."""
    energy: np.ndarray = field(default_factory=lambda: np.ones(1))
    """The mean square of each input."""
    sensitivity: float = 0.0
    lookup_sensitivity: float = 0.0
    """The model's loss for each unit of error."""

    @property
    def name(self) -> str:
        first, *others = self.products or self.lookups
        return describe(first) + (f" and {len(others)} more" if others else "")

    @property
    def size(self) -> int:
        return sum(matrix.channels * matrix.depth for matrix in self.matrices)

    def loss(self, choice: Choice) -> float:
        return self.sensitivity * choice.error + self.lookup_sensitivity * choice.lookup_error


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
        weights = []
        for group in together:
            nodes = list(dict.fromkeys(node for matrix in group for node in readers[matrix]))
            products, lookups = ([node for node in nodes if op(node) in ops] for ops in (PRODUCTS, ("Gather",)))
            weights.append(Weight(group, products, lookups))
        layers.append(Layer(weights))
    return layers
