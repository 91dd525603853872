"""Masks that overwrite a score with a mild number, such as -10000, where a fused operator can only add to it.

The two differ once real scores come near that number. After a norm, the scale of the scores is set by the weights and
not by the input, so verification sees it, and the key can simply be hidden. Otherwise the masked keys are zeroed, which
makes their score the fill exactly.
"""

from __future__ import annotations

import functools
import math

import onnx_ir as ir

from ...analysis.masks import is_absolute
from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import op
from ...graph.ops import NORMS
from ...graph.view import View, build
from .block import Adjustment, Block
from .heads import Heads

_NORMS = NORMS | {"core.GroupNorm", "InstanceNormalization", "LpNormalization", "ms.SkipLayerNormalization", "Tanh"}
_MOST_VALUES = 96


def is_mild(step: Adjustment, block: Block) -> bool:
    """A fill of 0 is a product with the mask, to which a bias is then added."""
    return step.kind in ("keep", "drop") and not is_absolute(step.number, block.dtype)


def is_normalized(block: Block) -> bool:
    """Whether no float input reaches the queries but through a norm. Keys of a KV cache were made the same way."""
    return _is_bounded(block.query.source, cache_too=False) and _is_bounded(block.key.source, cache_too=True)


def _is_bounded(value: ir.Value, cache_too: bool) -> bool:
    found = [value]
    for item in found:
        if facts.is_fixed(item) or not facts.is_float(item):
            continue
        if (node := item.producer()) is None or len(found) > _MOST_VALUES:
            return False
        is_cache = cache_too and item is value and op(node) == "Concat" and len(node.inputs) == 2
        sources = () if op(node) in _NORMS else node.inputs[1:] if is_cache else node.inputs
        found += [source for source in sources if source is not None and source not in found]
    return True


def with_exact_fills(
    g: Builder, block: Block, heads: Heads, views: list[View], bias: ir.Value | None
) -> tuple[list[View], ir.Value | None] | None:
    """Keys and values (batch, groups, keys, size) and a bias that give the scores exactly; None if those given do."""
    mild = [step for step in block.adjustments if is_mild(step, block)]
    if not mild or bias is None or is_normalized(block):
        return None
    conditions = [
        (step.kind, g.cast(build(g, heads.scores(step.operand)), ir.DataType.BOOL)) for step in mild if step.operand
    ]
    kept = functools.reduce(
        g.And, (condition if kind == "keep" else g.Not(condition) for kind, condition in conditions)
    )
    (batch, *others, count), (keys, values) = facts.shape(kept), (build(g, view) for view in views)
    zero = g.scalar(0, keys)
    if others == [1, 1]:
        return [View.of(g.Where(g.reshape(kept, (batch, 1, count, 1)), keys, zero)), views[1]], bias
    # Where it depends on the query, each key gets a twin of zeros, and each query sees one of the two.
    never = g.scalar(-math.inf, bias)
    halves = (g.Where(kept, bias, never), g.Where(kept, never, bias))
    halves_in_full = (g.expand(half, (*facts.shape(half)[:-1], views[0].shape[2])) for half in halves)
    doubled = (g.Concat(keys, g.expand(zero, facts.shape(keys)), axis=2), g.Concat(values, values, axis=2))
    return [View.of(value) for value in doubled], g.Concat(*halves_in_full, axis=-1)
