"""Masks that overwrite a score with a mild number, such as -10000, where a fused operator can only add to it.

The two differ once real scores come near that number. After a norm, the scale of the scores is set by the weights and
not by the input, so verification sees it, and the key can simply be hidden. Otherwise the masked keys are zeroed, which
makes their score the fill exactly.
"""

from __future__ import annotations

import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import need, op
from ...graph.ops import NORMS
from ...graph.view import View, build
from ...readers.masks import is_absolute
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


def keys_for_fills(g: Builder, block: Block, heads: Heads, keys: View) -> View:
    """The keys (batch, groups, keys, size), with zeros where a mild fill overwrites their scores."""
    mild = [step for step in block.adjustments if is_mild(step, block)]
    for step in () if not mild or is_normalized(block) else mild:
        assert step.operand is not None
        condition = build(g, heads.scores(step.operand))
        batch, *others, count = facts.shape(condition)
        reason = "its mask overwrites scores with a number that its unnormalized scores could go below"
        need(others == [1, 1], reason)
        kept, x = g.cast(g.reshape(condition, (batch, 1, count, 1)), ir.DataType.BOOL), build(g, keys)
        keys = View.of(g.Where(kept, *[x, g.constant(0, facts.dtype(x))][:: 1 if step.kind == "keep" else -1]))
    return keys
