"""GroupQueryAttention that appends to a KV buffer in place, and is told each row's length in place of a mask."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ....analysis.masks import floor_of, floored
from ....graph import facts
from ....graph.attention import BIAS, KEY, QUERY, VALUE
from ....graph.builder import Builder
from ....graph.nodes import attribute, describe, need, operands, optional, producer
from ....targets.cuda_kernels import HEAD_MULTIPLE
from ....targets.kernels import has_kernel, need_kernel
from ....targets.operators import OPERATORS
from ....targets.operators.attention_forms import QUERY_LENGTHS
from ....targets.operators.record import INT32

_OPERATOR = "ms.GroupQueryAttention"
ROTARIES = ("core.Rotary", "RotaryEmbedding")
_ROTARY_MULTIPLE = 16  # of the head size, and of the columns that turn


class Rotation(NamedTuple):
    cos: np.ndarray  # (positions, half of the columns that turn)
    sin: np.ndarray
    interleaved: int
    turns: tuple[ir.Node, ir.Node]  # those of the queries and of the keys, which the operator replaces


class Lengths(NamedTuple):
    real: ir.Value  # for each row, its real tokens, old and new
    new: ir.Value  # the same of the new ones
    total: ir.Value  # the length of the mask


def _head_sizes(node: ir.Node) -> list[int]:
    """Of the queries, the keys and the values."""
    counts = [attribute(node, name) for name in ("heads", "kv_heads", "kv_heads")]
    return [facts.width(value) // count for value, count in zip(operands(node), counts)]


def head_size(node: ir.Node) -> int:
    """That of the cache. The kernel needs one size for keys and values, and zeros make up the difference."""
    return -(-max(_head_sizes(node)) // HEAD_MULTIPLE) * HEAD_MULTIPLE


def can_rotate(node: ir.Node, pairs: int) -> bool:
    return head_size(node) % _ROTARY_MULTIPLE == 0 and 2 * pairs % _ROTARY_MULTIPLE == 0


def need_support(g: Builder, node: ir.Node, dtype: ir.DataType) -> None:
    target = g.program.target
    need(not target.on_gpu or dtype in facts.HALF_TYPES, "on CUDA, a shared buffer needs --float16")
    need_kernel(g.program, _OPERATOR, dtype)
    need(facts.rank(operands(node)[KEY]) == 3, f"{describe(node)} has its keys in another layout than its queries")
    has_bias, has_sinks = optional(node, BIAS) is not None, bool(attribute(node, "sinks"))
    need(not (target.on_gpu and has_bias and has_sinks), "CUDA's kernel takes no sinks beside a bias")
    used = {
        "several tokens after a past": True,
        "softcap": attribute(node, "softcap"),
        "attention_bias": has_bias,
        "head_sink": has_sinks,
        "local_window_size": attribute(node, "window"),
    }
    for form in OPERATORS[_OPERATOR].forms:
        lack = f"GroupQueryAttention with {form.title} needs ONNX Runtime {target.since(form)}"
        need(not used.get(form.title) or target.computes(form), lack)


def attend(
    g: Builder,
    node: ir.Node,
    pasts: Sequence[ir.Value],
    lengths: Lengths,
    bias: ir.Value | None,
    rotation: Rotation | None,
    dtype: ir.DataType,
) -> list[ir.Value]:
    """The outputs of a causal `core.Attention`."""
    heads, size = attribute(node, "heads"), head_size(node)
    parts = list(operands(node)[:3])
    if rotation is not None:
        parts[QUERY], parts[KEY] = (operands(turn)[0] for turn in rotation.turns)
    parts = [_resized(g, g.cast(part, dtype), own, size) for part, own in zip(parts, _head_sizes(node))]
    if bias is not None:
        bias = g.cast(floored(g, bias, floor_of(dtype)), dtype)
        bias = g.expand(bias, (*facts.shape(bias)[:2], facts.shape(parts[QUERY])[1], facts.shape(bias)[3]))
    takes_turns = g.program.target.computes(QUERY_LENGTHS) and "batch-turns" not in g.program.disabled
    sinks = attribute(node, "sinks")
    cos, sin = (g.constant(table, dtype, "rope") for table in rotation[:2]) if rotation else (None, None)
    result, *presents = g.multi(
        _OPERATOR,
        3,
        *_hidden_from_load_time_fusion(g, parts),
        *pasts,
        g.cast(g.Sub(lengths.real, g.constant(1)), INT32),
        g.cast(lengths.total, INT32),
        cos,
        sin,
        None,
        bias,
        g.constant(sinks, dtype) if sinks else None,
        *[None] * 4,
        # Without them, the kernel refuses several tokens after a past in a batch.
        g.cast(lengths.new, INT32) if takes_turns else None,
        num_heads=heads,
        kv_num_heads=attribute(node, "kv_heads"),
        scale=attribute(node, "scale"),
        softcap=attribute(node, "softcap") or None,
        local_window_size=attribute(node, "window") or None,
        do_rotary=rotation and 1,
        rotary_interleaved=rotation and rotation.interleaved,
    )
    result = _resized(g, result, size, _head_sizes(node)[VALUE])
    return [g.cast(result, facts.dtype(node.outputs[0])), *presents]


def _resized(g: Builder, x: ir.Value, have: int, want: int) -> ir.Value:
    """Pads or cuts each head."""
    if have == want:
        return x
    *rows, width = facts.shape(x)
    heads = facts.static(width) // have
    apart = g.reshape(x, (*rows, heads, have))
    resized = g.Pad(apart, [0] * 7 + [want - have]) if want > have else g.slice(apart, 3, 0, want)
    return g.reshape(resized, (*rows, heads * want))


def _hidden_from_load_time_fusion(g: Builder, parts: list[ir.Value]) -> list[ir.Value | None]:
    """On CUDA, the runtime would move its own RoPE operator into the attention and lose the positions."""
    is_contrib = not has_kernel(g.program, "RotaryEmbedding", facts.dtype(parts[QUERY]))
    if g.program.target.on_gpu and is_contrib and producer(parts[QUERY], *ROTARIES):
        return [g.Concat(*parts, axis=2), None, None]
    return [*parts]
