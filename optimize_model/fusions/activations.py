"""GELU and its kin: x times a gate that rises from 0 to 1."""

from __future__ import annotations

import math

import onnx_ir as ir

from ..analysis.algebra import Polynomial, agree, mentions, multiplied, polynomial, power_of, times_term, upstream
from ..graph import facts
from ..graph.builder import Builder
from ..graph.nodes import attribute, is_private, op, operands, optional, producer
from ..graph.rule import Replacement, RuleSet
from ..targets.kernels import has_kernel, need_kernel

rules = RuleSet()
approximation = RuleSet()

_GATE_DISTANCE = 4  # nodes
_TANH_SLOPE = math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715


@rules.on("Mul", "Add", "Sub", name="gelu")
def fuse_activation(g: Builder, node: ir.Node) -> Replacement | None:
    """Fuses GELU, its tanh approximation, SiLU and QuickGelu."""
    result = node.outputs[0]
    for value in upstream(result, _GATE_DISTANCE) if facts.is_float(result) else ():
        if (gate := producer(value, "Erf", "Tanh", "Sigmoid")) is None or not is_private(value):
            continue
        for x in upstream(operands(gate)[0]):
            if (fused := _read_gated(g, result, gate, x)) is not None:
                return fused
    return None


def _read_gated(g: Builder, result: ir.Value, gate: ir.Node, x: ir.Value) -> ir.Value | None:
    """`result` as an activation of `x`, times any other factors."""
    argument, opened = polynomial(operands(gate)[0], x), gate.outputs[0]
    whole = polynomial(result, x, opened)
    gated = [term for term in whole if mentions(term, [opened])]
    slope = argument.get(power_of(x))
    if slope is None or len(gated) != 1 or not power_of(opened) <= gated[0] or not mentions(gated[0], [x]):
        return None
    plain = multiplied(gated[0], power_of(opened, -1))
    if not set(whole) <= {plain, gated[0]}:
        return None
    # An odd function t gates as (1 + t) / 2. With a falling argument each gate is 1 minus the rising one.
    weight, offset = whole[gated[0]], whole.get(plain, 0)
    if op(gate) != "Sigmoid":
        weight, offset = 2 * weight, offset - weight
    if slope < 0 and agree(offset, -weight, x):
        weight, argument = -weight, {term: -coefficient for term, coefficient in argument.items()}
    elif abs(offset) > abs(weight) * float(facts.dtype(x).eps):
        return None
    activation = _activation(g, op(gate), argument, x)
    return None if activation is None else times_term(g, activation, multiplied(plain, power_of(x, -1)), weight, result)


def _activation(g: Builder, gate: str, argument: Polynomial, x: ir.Value) -> ir.Value | None:
    linear, cubic = power_of(x), power_of(x, 3)
    if gate == "Erf":
        return _gelu(g, x, "none") if set(argument) == {linear} and agree(argument[linear], 0.5**0.5, x) else None
    unit = 1 if gate == "Tanh" else 2  # the gate of tanh(u) is sigmoid(2u)
    if set(argument) == {linear}:
        need_kernel(g.program, "ms.QuickGelu", facts.dtype(x))
        return g.op("core.Swish", x, alpha=float(2 * argument[linear] / unit))
    wanted = {linear: unit * _TANH_SLOPE, cubic: unit * _TANH_SLOPE * _TANH_CUBIC}
    matches = set(argument) == set(wanted) and all(agree(argument[term], wanted[term], x) for term in wanted)
    return _gelu(g, x, "tanh") if matches else None


def _gelu(g: Builder, x: ir.Value, form: str) -> ir.Value:
    if not has_kernel(g.program, "ms.Gelu", facts.dtype(x)):
        need_kernel(g.program, "Gelu", facts.dtype(x))
    return g.Gelu(x, approximate=form)


@rules.on("Swish", name="gelu")
def read_swish(g: Builder, node: ir.Node) -> Replacement | None:
    """The standard Swish is the neutral one, so each target picks its own operator for it."""
    need_kernel(g.program, "ms.QuickGelu", facts.dtype(node.outputs[0]))
    return g.op("core.Swish", node.inputs[0], alpha=attribute(node, "alpha", 1.0))


@rules.on("ms.Gelu", "ms.BiasGelu", "ms.FastGelu", "ms.QuickGelu", required=True)
def standard_activation(g: Builder, node: ir.Node) -> Replacement | None:
    """The onnx target has none of ONNX Runtime's own activations."""
    if not g.program.target.standard_only:
        return None
    x, bias = operands(node)[0], optional(node, 1)
    if op(node) == "ms.QuickGelu":
        return g.op("core.Swish", x, alpha=attribute(node, "alpha", 1.702))
    return _gelu(g, g.add_bias(x, bias), "tanh" if op(node) == "ms.FastGelu" else "none")


@approximation.on("Gelu", "ms.Gelu", "ms.BiasGelu", name="gelu-approximation")
def approximate_gelu(g: Builder, node: ir.Node) -> Replacement | None:
    """The tanh form of GELU is within 0.0005 of the exact one."""
    if op(node) != "Gelu":
        return g.op("ms.FastGelu", *node.inputs)
    if attribute(node, "approximate", "none") == "tanh":
        return None
    return g.Gelu(node.inputs[0], approximate="tanh")
