"""Writes a block as `core.Attention`, which `graph/attention.py` describes."""

from __future__ import annotations

import math
from typing import NamedTuple

import onnx_ir as ir

from ...analysis.masks import HIDES, floor_of, floored, lower_bound
from ...analysis.operands import aligned
from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import Dim, Shape, product
from ...graph.heads import HEADS_FIRST
from ...graph.nodes import both_orders, describe, need, op, operands, producer
from ...graph.ops import LAYOUT
from ...graph.view import View, build, coalesce, size_of
from .block import Adjustment, Block, reshaped
from .fills import is_mild, is_normalized, with_exact_fills
from .heads import Heads, read_heads
from .masks import Mask, hides_zeros, read_mask
from .sinks import by_head

_SCALES = (1e-30, 1e30)  # the attribute is a float32, and must leave room for the scores


class _Cache(NamedTuple):
    present: ir.Value
    past: ir.Value
    new: ir.Value


def write(g: Builder, block: Block, result_type: ir.DataType) -> tuple[View, dict[ir.Value, ir.Value]]:
    """The result, (rows..., value size), and what takes the place of the caches that the operator now appends to."""
    heads = read_heads(block, g.sizes)
    size, value_size = (facts.static(view.shape[-1], "the head size") for view in (block.query, block.value))
    need(block.key.shape[-1] == size, "its queries and keys may differ in size")
    dtype = block.dtype
    need(dtype in facts.FLOAT_TYPES, "its scores are not floats")
    need(_SCALES[0] < abs(block.scale) < _SCALES[1], "its combined scale is out of range")
    query, bias = _adjusted(g, block, heads, g.cast(build(g, heads.query(block.query)), dtype))
    batch, queries, _ = facts.shape(query)
    views = [heads.keys(block.key), heads.keys(block.value)]
    exact = with_exact_fills(g, block, heads, views, bias)
    views, bias = exact or (views, bias)
    keys = views[0].shape[2]

    caches = [cache for view in views if facts.dtype(view.source) == dtype and (cache := _cache(g, view, queries))]
    if not exact and len(caches) == 2 and caches[0].present is not caches[1].present:
        views = [
            reshaped(View.of(cache.new), (*view.shape[:2], queries, view.shape[3]))
            for cache, view in zip(caches, views)
        ]
        pasts = [g.reshape(c.past, (*v.shape[:2], keys - queries, v.shape[3])) for c, v in zip(caches, views)]
    else:
        caches, pasts = [], []
    merged = [view.with_axes([view.axes[0], view.axes[2], view.axes[1] + view.axes[3]]) for view in views]
    if pasts or sum(map(_is_in_order, merged)) >= sum(map(_is_in_order, views)):
        views = merged

    generates = bool(pasts) or all(_is_output(view.source) for view in (block.key, block.value))
    # As with any guard, the zeros are given up in a model that generates, and beside a bias for each head.
    if block.seen and bias is not None and not generates and aligned(bias, 4)[1] == 1:
        seen = g.cast(build(g, heads.scores(block.seen)), ir.DataType.BOOL)
        bias = g.Where(seen, bias, g.constant(-math.inf, dtype))
    guarded = block.guarded and not block.sink and bias is not None and lower_bound(bias) == -math.inf
    dims = (batch, heads.count, queries, keys)
    # A first step gains from flags only if they leave no bias at all.
    if generates and not pasts and bias is not None and (mask := read_mask(g, bias, dims)) is not None:
        bias = None
    else:
        bias, mask = cheapest_mask(g, bias, dims, cached=bool(pasts), splits=not guarded)
    if block.scale < 0:
        query = g.Neg(query)
    result, *presents = g.multi(
        "core.Attention",
        1 + len(pasts),
        query,
        *(g.cast(build(g, view), dtype) for view in views),
        bias and g.reshape(bias, aligned(bias, 4)),
        mask.keys,
        *pasts,
        heads=heads.count,
        kv_heads=heads.kv_count,
        scale=abs(block.scale),
        softcap=float(block.softcap),
        **mask.attributes(dtype),
        guarded=int(guarded and bias is not None),
        sinks=block.sink and by_head(heads.scores(block.sink), heads.count),
    )
    replaced = {cache.present: g.reshape(new, facts.shape(cache.present)) for cache, new in zip(caches, presents)}
    return heads.result(View.of(g.cast(result, result_type)), value_size), replaced


def _is_output(value: ir.Value) -> bool:
    """In any layout, as the keys and values of a first step are."""
    moved = (reader.outputs[0] for reader, slot in value.uses() if op(reader) in LAYOUT and slot == 0)
    return value.is_graph_output() or any(map(_is_output, moved))


def _is_in_order(view: View) -> bool:
    runs = coalesce(view.factors)
    return len(runs) <= 1 and size_of(runs) == product(facts.shape(view.source)) and all(r.stride == 1 for r in runs)


def _cache(g: Builder, view: View, queries: Dim) -> _Cache | None:
    """The keys or values (batch, groups, keys, size), if they are earlier ones followed by one for each query."""
    node = producer(view.source, "Concat")
    if node is None or len(node.inputs) != 2 or node.graph not in (None, g.scope.graph) or not _is_in_order(view):
        return None
    (past, new), axis, dims = operands(node), facts.axis_of(node, 0), facts.shape(view.source)
    if (dims[axis], product(dims[axis + 1 :])) != view.shape[2:] or facts.shape(new)[axis] != queries:
        return None
    return _Cache(view.source, past, new)


def _adjusted(g: Builder, block: Block, heads: Heads, query: ir.Value) -> tuple[ir.Value, ir.Value | None]:
    """Does to a bias of zeros what the graph does to the scores. Factors for each row go into the query."""
    bias, dtype, zeroed = None, facts.dtype(query), []
    lowest, zero = float(dtype.min), g.constant(0, dtype)
    for step in block.adjustments:
        operand = None if step.operand is None else build(g, heads.scores(step.operand))
        if operand is not None and facts.is_float(operand):
            narrows = facts.dtype(operand).itemsize > dtype.itemsize and step.kind == "Add"
            operand = g.cast(floored(g, operand, lowest) if narrows else operand, dtype)
        if operand is None:
            if step.kind == "Mul":
                need(
                    all(_fill(earlier) * step.number <= HIDES for earlier in block.adjustments), "its mask is too weak"
                )
            bias = bias and g.op(step.kind, bias, g.constant(max(step.number, lowest), dtype))
        elif step.kind in ("keep", "drop") and step.number == 0:
            zeroed.append(g.cast(operand if step.kind == "keep" else g.Not(operand), dtype))
            bias = bias and g.Mul(bias, zeroed[-1])
        elif step.kind in ("keep", "drop"):
            # An overwritten score no longer counts, so the bias must drown it.
            drowning = step.number if step.number == -math.inf else max(min(step.number, floor_of(dtype)), lowest)
            fill = step.number if is_mild(step, block) and not is_normalized(block) else drowning
            bias = g.Where(operand, *[bias or zero, g.constant(fill, dtype)][:: 1 if step.kind == "keep" else -1])
        elif step.kind in ("Mul", "Div"):
            dims = facts.shape(query)
            apart = g.reshape(query, (*dims[:2], heads.count, block.query.shape[-1]))
            query = g.reshape(g.op(step.kind, apart, g.transpose(operand, HEADS_FIRST)), dims)
            bias = bias and g.op(step.kind, bias, operand)
        elif bias is None:
            bias = operand if step.kind == "Add" else g.Neg(operand)
        else:
            bias = g.op(step.kind, bias, operand)
    for factor in zeroed:
        hides = bias is not None and hides_zeros(g, factor, bias)
        need(hides, f"its scores are multiplied by {describe(factor)}, which cannot be proved to be a mask")
        if is_normalized(block):
            bias = g.Where(g.cast(factor, ir.DataType.BOOL), bias, g.Min(bias, g.constant(floor_of(dtype), dtype)))
    return query, bias


def _fill(step: Adjustment) -> float:
    return step.number if step.kind in ("keep", "drop") and step.number else -math.inf


def cheapest_mask(
    g: Builder, bias: ir.Value | None, dims: Shape, cached: bool, splits: bool
) -> tuple[ir.Value | None, Mask]:
    """What is left of the bias, and the flags and the key mask that stand for the rest."""
    if bias is None:
        return None, Mask()
    if (mask := read_mask(g, bias, dims)) is not None:
        # Causality and padding can leave a query nothing to see. With the bias, even that row comes out as before;
        # only where a cache says that the model generates is it sure that nobody reads it.
        starves = mask.causal and mask.keys is not None and not (g.program.right_padding and not mask.window)
        return (bias, Mask()) if starves and not cached else (None, mask)
    for rest, term in both_orders(add) if splits and (add := producer(bias, "Add")) is not None else ():
        if (mask := read_mask(g, term, dims)) is not None and (cached or not mask.causal):
            return rest, mask
    return bias, Mask()
