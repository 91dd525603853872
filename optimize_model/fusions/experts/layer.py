"""Reads what an expert adds to a token as a feed-forward layer, times the token's weight for it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from ...graph import facts
from ...graph.dims import Atom, product, terms_of
from ...graph.nodes import Refusal, attribute, describe, need, operands
from .slots import Slots
from .terms import Apply, Read, Term, Total, blame, channels_of, number_in, operands_of

_NO_LAYER = "is no step of a feed-forward layer"


class Strided(NamedTuple):
    """A matrix or a vector inside a stored weight."""

    stored: ir.Value
    start: int
    dims: tuple[int, ...]
    strides: tuple[int, ...]


class Linear(NamedTuple):
    weight: Strided  # (outputs, inputs)
    bias: Strided | None
    channel: Atom  # of its input
    factors: list[Term]  # of its input


class Activation(NamedTuple):
    """As the attributes of `core.Experts`."""

    activation: str
    gated: int = 0
    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None


@dataclass(frozen=True)
class Expert:
    x: ir.Value
    first: tuple[Linear, ...]  # the gate's and the linear half's, or the only one
    activation: Activation
    second: Linear
    weights: list[Term]  # factors of its result
    input_weights: list[Term]


def read_expert(slots: Slots, term: Term, column: Atom, dtype: ir.DataType) -> Expert:
    """`dtype` is that of the sum; a Cast to any narrower type would be a rounding."""
    reader = _LayerReader(slots, dtype)
    weights, (layer, *others) = reader.factors(term)
    need(not others, blame(term, _NO_LAYER))
    second = reader.linear(layer, column)
    inner_weights, hidden = reader.factors(*second.factors)
    need(not inner_weights or second.bias is None, blame(layer, "adds a bias that is not weighted"))
    activation, halves = reader.activation(hidden)
    first = tuple(reader.linear(half, second.channel) for half in halves)
    (input_weights, x), *other = (reader.input_of(linear) for linear in first)
    need(all(same is x and scales == input_weights for scales, same in other), "its gate reads another input")
    return Expert(x, first, activation, second, weights + inner_weights, input_weights)


@dataclass(frozen=True)
class _LayerReader:
    slots: Slots
    dtype: ir.DataType

    def uncast(self, term: Term) -> Term:
        while isinstance(term, Apply) and term.name == "Cast" and term.channels and term.args[0] is not None:
            cast = term.node.outputs[0]
            is_exact = facts.is_float(cast) and facts.is_float(operands(term.node)[0])
            if not is_exact or (facts.dtype(cast) != self.dtype and facts.dtype(cast).itemsize <= self.dtype.itemsize):
                break
            term = term.args[0]
        return term

    def operands(self, term: Term, name: str) -> list[Term]:
        parts = operands_of(term := self.uncast(term), name)
        return parts if parts[0] is term else [found for part in parts for found in self.operands(part, name)]

    def factors(self, *terms: Term) -> tuple[list[Term], list[Term]]:
        """Those that are the same in every channel, and the others."""
        found = [factor for term in terms for factor in self.operands(term, "Mul")]
        varying = [factor for factor in found if channels_of(factor)]
        need(varying, blame(terms[0] if terms else None, _NO_LAYER))
        return [factor for factor in found if not channels_of(factor)], varying

    def stored(self, term: Term, *channels: Atom) -> Strided | None:
        if not isinstance(term, Read) or not facts.is_constant(term.value) or not facts.is_float(term.value):
            return None
        steps = terms_of(term.offset)
        if set(steps) - {()} != {(channel,) for channel in channels}:
            return None
        need(self.slots.fits(term.offset, product(facts.shape(term.value))), "it is out of range")
        dims = tuple(facts.static(self.slots.size_of(channel)) for channel in channels)
        return Strided(term.value, steps.get((), 0), dims, tuple(steps[(channel,)] for channel in channels))

    def linear(self, term: Term, column: Atom) -> Linear:
        parts = self.operands(term, "Add")
        biases = [bias for part in parts if (bias := self.stored(part, column))]
        totals = [part for part in parts if isinstance(part, Total)]
        need(len(totals) == 1 and len(biases) == len(parts) - 1 <= 1, blame(term, _NO_LAYER))
        (total,) = totals
        factors = self.operands(total.term, "Mul")
        weights = [weight for factor in factors if (weight := self.stored(factor, column, total.channel))]
        inputs = [factor for factor in factors if column not in channels_of(factor)]
        if not len(weights) == len(factors) - len(inputs) == 1:
            raise Refusal(f"{describe(total.node)} does not multiply by one stored float matrix")
        return Linear(weights[0], biases[0] if biases else None, total.channel, inputs)

    def input_of(self, linear: Linear) -> tuple[list[Term], ir.Value]:
        weights, (row, *others) = self.factors(*linear.factors)
        width, tokens = self.slots.size_of(linear.channel), self.slots.router.tokens
        in_order = self.slots.token * width + linear.channel.dim, tokens * width
        if isinstance(row, Read) and not others and (row.offset, product(facts.shape(row.value))) == in_order:
            return weights, row.value
        raise Refusal(blame(others[0] if others else row, "does not give an expert its own token"))

    def activation(self, factors: list[Term]) -> tuple[Activation, list[Term]]:
        """With the gate's argument, and then the linear half."""
        named = [(factor, found) for factor in factors if (found := _activation_of(factor))]
        if not named and len(factors) == 1:
            return Activation("identity"), factors
        need(len(named) == 1 and len(factors) <= 2, blame(factors[0], "is no activation that a kernel has"))
        ((gate, activation),) = named
        assert isinstance(gate, Apply) and gate.args[0] is not None
        if len(factors) == 1:
            return activation, [gate.args[0]]
        half, beta = self.shifted(next(factor for factor in factors if factor is not gate))
        (argument, floor, limit), (half, low, high) = self.clamped(gate.args[0]), self.clamped(half)
        need((floor, low, high) == (-math.inf, -limit, limit), blame(gate, "and its linear half are clamped unlike"))
        limits = None if limit == math.inf else limit
        return activation._replace(gated=1, beta=beta, limit=limits), [argument, half]

    def shifted(self, term: Term) -> tuple[Term, float]:
        if isinstance(term, Apply) and term.name == "Add":
            for x, other in (term.args, term.args[::-1]):
                if x is not None and (shift := number_in(other)) is not None:
                    return x, float(shift)
        return term, 0.0

    def clamped(self, term: Term) -> tuple[Term, float, float]:
        term = self.uncast(term)
        if not isinstance(term, Apply) or term.name not in ("Clip", "Min", "Max"):
            return term, -math.inf, math.inf
        x, *bounds = term.args if term.name == "Clip" else sorted(term.args, key=lambda arg: not channels_of(arg))
        low, high, *_ = [None] * (term.name == "Min") + bounds + [None] * 2
        if x is None or any(bound is not None and number_in(bound) is None for bound in bounds):
            return term, -math.inf, math.inf
        need(term.name == "Clip" or len(bounds) == 1, blame(term, _NO_LAYER))
        x, floor, ceiling = self.clamped(x)
        floor, ceiling = max(floor, _bound(low, -math.inf)), min(ceiling, _bound(high, math.inf))
        need(floor < ceiling, blame(term, "leaves one number"))
        return x, floor, ceiling


def _bound(term: Term | None, default: float) -> float:
    number = number_in(term)
    return default if number is None or number * math.copysign(1, default) > 1e38 else float(number)


def _activation_of(term: Term) -> Activation | None:
    if not isinstance(term, Apply):
        return None
    if term.name == "core.Swish":
        return Activation("swish", alpha=attribute(term.node, "alpha"))
    if term.name == "Gelu":
        return Activation("gelu-tanh" if attribute(term.node, "approximate") == "tanh" else "gelu")
    return Activation("relu") if term.name == "Relu" else None
