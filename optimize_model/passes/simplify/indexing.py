"""Gathers and scatters whose indices only count along the axes, as exporters write `x[:, :n]`."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.elements import addressed, source_of
from ...graph.nodes import attribute, op, operands, producer
from ...graph.ops import RESHAPES
from ...graph.positions import Place, Positions
from ...graph.rule import Replacement, RuleSet
from .folding import SMALL

rules = RuleSet()


@rules.on("Gather", "GatherND", "GatherElements")
def gather_is_slice(g: Builder, node: ir.Node) -> Replacement | None:
    """Gathering at indices that count along the axes is slicing."""
    (data, indices), result = operands(node), node.outputs[0]
    # Constant indices cost nothing to compute, and the fusions read a lookup in a stored table as it is.
    if facts.is_constant(indices) or (op(node) == "Gather" and facts.is_fixed(data)):
        return None
    positions = Positions(facts.shape(result), g.sizes)
    place = source_of(Place(result, positions.index), positions)
    if all(g.sizes.at_most(1, dim) for dim in positions.dims):
        for entry, dim in zip(place.at, facts.shape(data)):
            if (least := positions.least(-entry)) is not None:
                g.sizes.learn_at_most(1 - least, dim)  # or else the original fails
    if producer(data, *RESHAPES) is not None and len(set(place.at) - {0}) < len(set(positions.index) - {0}):
        place = source_of(place, positions)  # one flat index, made of several
    return g.expand(positions.gather(g, place), positions.dims)


@rules.on("NonZero")
def fold_non_zero(g: Builder, node: ir.Node) -> Replacement | None:
    """Where a small constant is not zero is known now."""
    (x,) = operands(node)
    if not facts.is_constant(x) or not facts.rank(x) or facts.array(x).size > SMALL:
        return None
    return g.constant(np.argwhere(facts.array(x)).T.astype(np.int64))


@rules.on("GatherND")
def gather_is_reshape(g: Builder, node: ir.Node) -> Replacement | None:
    """Gathering at every position in order, as TorchScript writes `repeat_interleave`, is reshaping."""
    data, indices = operands(node)
    if not facts.is_constant(indices) or attribute(node, "batch_dims", 0):
        return None
    dims = [facts.static(dim) for dim in facts.shape(data)[: facts.width(indices)]]
    listed = facts.array(indices).reshape(-1, len(dims))
    if len(listed) != math.prod(dims) or not np.array_equal(listed, np.argwhere(np.ones(dims))):
        return None
    return g.reshape(data, facts.shape(node.outputs[0]))


@rules.on("ScatterND")
def scatter_replaces_all(g: Builder, node: ir.Node) -> Replacement | None:
    """Scattering to every position in order gives the updates."""
    data, indices, updates = operands(node)
    dims, depth = facts.shape(data), facts.width(indices)
    if attribute(node, "reduction", "none") != "none" or facts.shape(updates) != dims:
        return None
    if facts.shape(indices)[:-1] != dims[:depth]:
        return None
    positions = Positions(dims[:depth], g.sizes)
    return updates if addressed(indices, positions) == positions.index else None
