"""Group normalization, as `core.GroupNorm`: x is (B, C, ...), and gamma and beta are float32 constants of shape (C)."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..analysis.operands import aligned, need_in_range
from ..graph import facts
from ..graph.builder import Builder
from ..graph.dims import Shape
from ..graph.nodes import attribute, both_orders, need, op, operands, private_producer, producer
from ..graph.ops import RESHAPES
from ..graph.rule import Replacement, RuleSet

rules = RuleSet()


@rules.on(*RESHAPES, "GroupNormalization", "Mul", "Add", name="group-norm")
def fuse_group_norm(g: Builder, node: ir.Node) -> Replacement | None:
    """Fuses GroupNorm, with its per-channel scale and bias."""
    if op(node) in ("Mul", "Add"):
        return _absorb(g, node)
    if op(node) == "GroupNormalization":
        return _group_norm(g, node, attribute(node, "num_groups"), node.outputs[0])
    norm = private_producer(node.inputs[0], "InstanceNormalization")
    if norm is None or min(map(facts.rank, (*node.outputs, *norm.outputs))) < 3:
        return None
    batch, groups = facts.shape(norm.outputs[0])[:2]
    need(facts.shape(node.outputs[0])[0] == batch, "the normalized rows are not those of the batch")
    return _group_norm(g, norm, facts.static(groups, "the number of groups"), node.outputs[0])


def _group_norm(g: Builder, norm: ir.Node, groups: int, result: ir.Value) -> ir.Value:
    x, dims = operands(norm)[0], facts.shape(result)
    channels = facts.static(dims[1], "the number of channels")
    need(channels % groups == 0, "a channel lies in two groups")
    need(attribute(norm, "stash_type", 1) == 1, "its statistics are not computed in float32")
    # A picture may be flattened on its way out of the norm, and it is the picture that kernels take.
    while (reshape := producer(x, *RESHAPES)) is not None and not _is_picture(x, dims[:2]):
        x = operands(reshape)[0]
    x = x if _is_picture(x, dims[:2]) else g.reshape(x, dims)
    given = (facts.array(value) for value in norm.inputs[1:])  # for each group, or for each channel
    gamma, beta = (np.repeat(values.astype(np.float32), channels // values.size) for values in given)
    return g.reshape(
        g.op("core.GroupNorm", x, gamma, beta, groups=groups, epsilon=attribute(norm, "epsilon", 1e-5)), dims
    )


def _is_picture(value: ir.Value, batch_and_channels: Shape) -> bool:
    dims = facts.fact(value).shape or ()
    return len(dims) == 4 and dims[:2] == batch_and_channels


def _absorb(g: Builder, node: ir.Node) -> ir.Value | None:
    for value, other in both_orders(node):
        reshape = private_producer(value, *RESHAPES)
        norm = private_producer(value if reshape is None else reshape.inputs[0], "core.GroupNorm")
        if norm is None or not facts.is_constant(other):
            continue
        (x, *affine), dims = operands(norm), facts.shape(value)
        spread = aligned(other, len(dims))
        if dims[:2] != facts.shape(x)[:2] or len(spread) != len(dims) or {spread[0], *spread[2:]} != {1}:
            continue
        (gamma, beta), term = map(facts.array, affine), facts.array(other).astype(np.float32).ravel()
        if op(node) == "Mul":
            need_in_range(gamma, term, ir.DataType.FLOAT)
        gamma, beta = (gamma * term, beta * term) if op(node) == "Mul" else (gamma, beta + term)
        return g.reshape(g.copy(norm, x, gamma, beta), dims)
    return None
