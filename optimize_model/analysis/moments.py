"""Reads the means and variances that a norm is made of."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ..graph import facts
from ..graph.dims import Shape
from ..graph.nodes import both_orders, op, operands, producer
from ..graph.ops import RESHAPES
from .algebra import agree
from .operands import scaled


@dataclass(frozen=True)
class Moment:
    """`factor` times the mean of `x`, or of its square, over some axes."""

    x: ir.Value
    axes: list[int]
    factor: float


@dataclass(frozen=True)
class Spread:
    """What a norm takes the root of: `moment` of the squared distance from `mean` (or from 0), plus `epsilon`."""

    moment: Moment
    mean: ir.Value | None
    epsilon: float


def read_spreads(value: ir.Value) -> Iterator[Spread]:
    """Each way to read the value as what a norm takes the root of."""
    node = producer(value, "Add")
    for variance, constant in both_orders(node) if node else ():
        epsilon = facts.scalar_for(constant, variance)
        if epsilon is None or not 0 < epsilon < math.inf:
            continue
        if (moment := mean_square(variance)) is not None:
            yield of_centred(moment, epsilon) or Spread(moment, None, epsilon)
        elif (spread := _difference_of_moments(variance, epsilon)) is not None:
            yield spread
            if (shifted := of_centred(spread.moment, epsilon)) is not None:  # a shift leaves the variance as it is
                yield shifted


def of_centred(moment: Moment, epsilon: float) -> Spread | None:
    if (centring := producer(moment.x, "Sub")) is None:
        return None
    x, mean = operands(centring)
    return Spread(Moment(x, moment.axes, moment.factor), mean, epsilon) if is_mean(mean, x, moment.axes) else None


def _difference_of_moments(variance: ir.Value, epsilon: float) -> Spread | None:
    """The mean square less the squared mean, perhaps kept from going below 0 by rounding."""
    if (clamp := producer(variance, "Relu", "Max")) is not None:
        kept = [value for value in operands(clamp) if facts.scalar_for(value, variance) != 0]
        variance = kept[0] if len(kept) == 1 else variance
    if (node := producer(variance, "Sub")) is None:
        return None
    moment, mean = mean_square(operands(node)[0]), _base_of_square(operands(node)[1])
    if moment is None or mean is None or not agree(moment.factor, 1, variance):
        return None
    return Spread(moment, mean, epsilon) if is_mean(mean, moment.x, moment.axes) else None


def is_mean(value: ir.Value, x: ir.Value, axes: list[int]) -> bool:
    moment = _reduced(value, "ReduceMean", "ReduceSum")
    return moment is not None and moment.x is x and moment.axes == axes and agree(moment.factor, 1, x)


def mean_square(value: ir.Value) -> Moment | None:
    if (moment := _reduced(value, "ReduceMean", "ReduceSum")) is None:
        return _reduced(value, "ReduceSumSquare")
    base = _base_of_square(moment.x)
    return None if base is None else Moment(base, moment.axes, moment.factor)


def _reduced(value: ir.Value, *reductions: str) -> Moment | None:
    factor, dims = 1.0, facts.fact(value).shape
    while (step := scaled(value) or _before_reshape(value)) is not None:
        value, factor = step[0], factor * step[1]
    node = producer(value, *reductions)
    if node is None or not (axes := facts.reduced_axes(node)) or dims != kept_shape(x := operands(node)[0], axes):
        return None
    if op(node) != "ReduceMean":
        factor *= math.prod(facts.static(facts.shape(x)[axis], "the normalized size") for axis in axes)
    return Moment(x, axes, factor) if 0 < factor < math.inf else None


def _before_reshape(value: ir.Value) -> tuple[ir.Value, float] | None:
    node = producer(value, *RESHAPES)
    return None if node is None else (operands(node)[0], 1.0)


def kept_shape(x: ir.Value, axes: list[int]) -> Shape:
    """The shape of a statistic that broadcasts against the data."""
    return tuple(1 if axis in axes else dim for axis, dim in enumerate(facts.shape(x)))


def _base_of_square(value: ir.Value) -> ir.Value | None:
    if (node := producer(value, "Pow", "Mul")) is None:
        return None
    base, other = operands(node)
    return base if (other is base if op(node) == "Mul" else facts.scalar_for(other, base) == 2) else None
