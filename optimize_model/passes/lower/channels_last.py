"""Image models on CUDA, whose GroupNorm kernel takes channels last.

Each such operator is written between two Transposes. The second one then sinks through whatever does not mind the
layout, until it meets the first one of the next layer, and they cancel.
"""

from __future__ import annotations

import onnx_ir as ir

from ...analysis.operands import aligned, data_inputs, on_data
from ...graph import facts
from ...graph.builder import Builder
from ...graph.driver import rewrite
from ...graph.nodes import Refusal, attribute, attributes, need, op, operands, optional, private_producer
from ...graph.ops import ELEMENTWISE
from ...graph.program import Program
from ...graph.rule import Replacement, RuleSet
from ...graph.view import plan, read_view
from ...targets.kernels import need_kernel, need_limits
from ..simplify import CANONICAL

lowering = RuleSet()
rules = RuleSet()

TO_LAST, TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_LAYOUT_BLIND = (ELEMENTWISE - {"Identity"}) | {"Concat", "Pad", "Resize"}


@lowering.on("core.GroupNorm", required=True)
def lower_group_norm(g: Builder, node: ir.Node) -> Replacement | None:
    """Only CUDA has a kernel. Elsewhere, InstanceNormalization with a Mul and an Add is as fast as any spelling."""
    x, gamma, beta = operands(node)
    need_kernel(g.program, "ms.GroupNorm", facts.dtype(x))
    need(facts.rank(x) == 4, "GroupNorm takes only 4-D tensors")
    result = g.op("ms.GroupNorm", g.transpose(x, TO_LAST), gamma, beta, **attributes(node), activation=0)
    return g.transpose(need_limits(result), TO_FIRST)


def keep_channels_last(program: Program) -> None:
    """Without a group norm nothing asks for this layout, and a model keeps its own."""
    if program.has("ms.GroupNorm"):
        rewrite(program, RuleSet(CANONICAL, rules))


@rules.on("ms.QuickGelu", name="group-norm")
def group_norm_with_silu(g: Builder, node: ir.Node) -> Replacement | None:
    """A group norm applies the SiLU after it by itself."""
    turn = private_producer(node.inputs[0], "Transpose")
    norm = None if turn is None else private_producer(turn.inputs[0], "ms.GroupNorm")
    if turn is None or norm is None or attribute(norm, "activation") or attribute(node, "alpha") != 1:
        return None
    return g.copy(turn, g.copy(norm, *norm.inputs, activation=1))


@rules.on("Conv", name="nhwc-conv")
def nhwc_conv(g: Builder, node: ir.Node) -> Replacement | None:
    """Runs convolutions, and the operators between them, in NHWC like the GroupNorms around them."""
    x, weight = operands(node)[:2]
    if facts.rank(weight) != 4 or not facts.is_fixed(weight) or not (_is_turned(g, x) or _is_turned_later(node)):
        return None
    need_kernel(g.program, "ms.NhwcConv", facts.dtype(x))
    turned = (g.transpose(value, TO_LAST) for value in (x, weight))
    return g.transpose(g.op("ms.NhwcConv", *turned, optional(node, 2), **attributes(node)), TO_FIRST)


@rules.on(*_LAYOUT_BLIND, name="nhwc-conv")
def sink_transpose(g: Builder, node: ir.Node) -> Replacement | None:
    """A step that does not mind the layout works on the channels-last form of its inputs."""
    data = operands(node) if op(node) == "Concat" else data_inputs(node)
    if facts.known_rank(node.outputs[0]) != 4:
        return None
    turned = [_is_turned(g, value) for value in data]
    if not any(turned) or not all(done or _is_free_to_turn(value) for done, value in zip(turned, data)):
        return None
    moved = [g.transpose(g.reshape(value, aligned(value, 4)), TO_LAST) for value in data]
    if op(node) == "Concat":
        result = g.Concat(*moved, axis=TO_LAST.index(facts.axis_of(node, 0)))
    elif op(node) in ("Pad", "Resize"):
        result = (_padded if op(node) == "Pad" else _resized)(g, node, moved[0])
    else:
        result = on_data(g, node, moved)
    return g.transpose(result, TO_FIRST)


def _padded(g: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    if (axes := optional(node, 3)) is not None:
        return g.copy(node, x, *node.inputs[1:3], [TO_LAST.index(axis % 4) for axis in facts.integers(axes)])
    return g.copy(node, x, g.Gather(node.inputs[1], [*TO_LAST, *(axis + 4 for axis in TO_LAST)]), optional(node, 2))


def _resized(g: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    need(attribute(node, "mode", "nearest") == "nearest", "CUDA interpolates only along the last axes")
    need(attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize", "it crops")
    if axes := attribute(node, "axes"):
        return g.copy(node, x, *node.inputs[1:], axes=[TO_LAST.index(axis % 4) for axis in axes])
    per_axis = (v if v is None or facts.shape(v) == (0,) else g.Gather(v, TO_LAST) for v in node.inputs[2:])
    return g.copy(node, x, node.inputs[1], *per_axis)


def _is_turned(g: Builder, value: ir.Value) -> bool:
    """Whether the value is a picture that is transposed from its channels-last form."""
    if facts.known_rank(value) != 4:
        return False
    view, chain = read_view(value, g.sizes)
    try:
        return any(op(node) == "Transpose" for node in chain) and plan(view.transposed(TO_LAST)).cost[0] == 0
    except Refusal:
        return False


def _is_free_to_turn(value: ir.Value) -> bool:
    _, channels, *sides = aligned(value, 4)
    return facts.is_constant(value) or channels == 1 or sides == [1, 1]


def _is_turned_later(conv: ir.Node) -> bool:
    """Whether the result gets its channels last anyway, after steps that could all be done that way."""
    reached = [conv]
    for node in reached:
        for reader in node.outputs[0].consumers():
            if op(reader) == "Transpose" and tuple(facts.permutation(reader)) == TO_LAST:
                return True
            if (op(reader) in _LAYOUT_BLIND or op(reader) == "Conv") and reader not in reached:
                reached.append(reader)
    return False
