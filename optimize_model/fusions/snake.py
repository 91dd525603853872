"""The Snake activation of vocoders, x + sin(a x)^2 / a. The runtime has no operator for it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..analysis.algebra import Polynomial, Term, polynomial, power_of, upstream
from ..analysis.operands import aligned, need_free_rounding
from ..graph import facts
from ..graph.builder import Builder
from ..graph.nodes import attribute, is_private, need, operands, producer
from ..graph.rule import Replacement, RuleSet

rules = RuleSet()

_SINE_DISTANCE = 4  # nodes
_MOST_SCALE = 1e6  # of a frequency or its inverse, so that neither the signal nor a weight leaves the range of floats


@rules.on("Conv")
def snake(g: Builder, node: ir.Node) -> Replacement | None:
    """Snake is (u + sin(u)^2) / a for u = a x, and the convolution after it takes the division into its weights."""
    activated, weight = operands(node)[:2]
    sine = next((value for value in upstream(activated, _SINE_DISTANCE) if producer(value, "Sin")), None)
    if sine is None or facts.dtype(activated) != ir.DataType.FLOAT or not is_private(activated):
        return None
    angle = operands(producer(sine, "Sin") or node)[0]
    divisors = (quotient.inputs[1] for value in upstream(activated) if (quotient := producer(value, "Div")))
    divisor = next(filter(facts.is_constant, divisors), None)
    for x in upstream(angle):
        whole = polynomial(activated, x, sine, positive=divisor)
        if x is angle or whole.pop(power_of(x), 0) != 1 or facts.shape(x) != facts.shape(activated):
            continue
        frequency = _per_channel(polynomial(angle, x), power_of(x), x)
        amplitude = _per_channel(whole, power_of(sine, 2), x)
        need(np.all(np.abs(frequency) < _MOST_SCALE) and np.all(np.abs(frequency) > 1 / _MOST_SCALE), "a is extreme")
        need(np.allclose(frequency * amplitude, 1, rtol=2.5e-7, atol=0), "the sine has an amplitude of its own")
        need(facts.is_constant(weight) and is_private(weight), "the weight is shared, or no constant")
        need(attribute(node, "group", 1) == 1, "the convolution is grouped")
        need_free_rounding(node.outputs[0])
        scaled = g.Mul(weight, g.constant(1 / frequency, ir.DataType.FLOAT))
        return g.copy(node, g.Add(angle, g.Mul(sine, sine)), scaled, *node.inputs[2:])
    return None


def _per_channel(terms: Polynomial, variable: Term, x: ir.Value) -> np.ndarray:
    """The constant that the variable is multiplied by, in a polynomial that has no other term."""
    need(len(terms) == 1 and all(variable <= term for term in terms), "it is no Snake")
    ((term, coefficient),) = terms.items()
    factor = np.full((1,) * facts.rank(x), coefficient, float)
    for value, exponent in term - variable:
        batch, _, *sides = aligned(value, facts.rank(x))
        need({batch, *sides} == {1}, "a constant varies within a channel")
        with np.errstate(all="ignore"):
            factor = factor * facts.array(value).astype(float) ** exponent
    return factor
