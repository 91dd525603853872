"""A residual sum and the norm after it as one of ONNX Runtime's Skip operators."""

from __future__ import annotations

import onnx_ir as ir

from ...analysis.linear import split_bias
from ...analysis.signals import follows_signal
from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import as_atom
from ...graph.nodes import (
    Refusal,
    attribute,
    attributes,
    both_orders,
    describe,
    need,
    only_first_output_used,
    op,
    operands,
    optional,
    private_producer,
    sole_consumer,
)
from ...graph.ops import NORMS
from ...graph.rule import Replacement, RuleSet
from ...targets.kernels import need_kernel
from ..plain_norms import plain_norm

rules = RuleSet()

_SKIP_FORMS = {
    "LayerNormalization": "ms.SkipLayerNormalization",
    "RMSNormalization": "ms.SkipSimplifiedLayerNormalization",
}
_LARGE = 1 << 16  # elements
_BIAS_INPUT = {"ms.SkipLayerNormalization": 4, "ms.SkipSimplifiedLayerNormalization": 3}


def norm_after(addition: ir.Node) -> ir.Node | None:
    """A norm of the sum's last axis that could run where the sum is computed, ahead of the sum's other readers."""
    total = addition.outputs[0]
    for norm, index in total.uses():
        if index == 0 and op(norm) in NORMS and norm.graph is addition.graph and only_first_output_used(norm):
            weights = [weight for weight in norm.inputs[1:] if weight is not None]
            need(facts.axis_of(norm, -1) == facts.rank(total) - 1, f"{describe(norm)} spans several axes")
            for weight in weights:
                need(facts.shape(weight) == (facts.width(total),), f"{describe(weight)} is not one weight a column")
                need(facts.dtype(weight) == facts.dtype(total), f"{describe(weight)} has another type than the data")
                need(_is_ready(weight, addition), f"{describe(weight)} is computed at run time")
            return norm
    return None


def _is_ready(weight: ir.Value, node: ir.Node) -> bool:
    maker = weight.producer()
    return maker is None or maker.graph is not node.graph


@rules.on("Add", name="skip-layer-norm")
def fuse_skip_norm(g: Builder, node: ir.Node) -> Replacement | None:
    """Fuses a residual Add and the LayerNorm or RMSNorm after it into SkipLayerNormalization."""
    if (norm := norm_after(node)) is None:
        return None
    total, name, addition, bias = node.outputs[0], _SKIP_FORMS[op(norm)], node, None
    need_kernel(g.program, name, facts.dtype(total))
    need(facts.rank(total) in (2, 3), "the Skip operators take two or three axes")
    if g.program.target.skip_norms_are_slow and _has_rows_of_a_signal(g, total):
        return plain_norm(g, node)
    is_slower = g.program.target.skip_norms_are_slow and _has_many_rows(total)
    need(not is_slower, "on many rows the CPU is faster with two operators")
    if (parts := split_bias(g, node)) is not None:
        if (inner := private_producer(parts[0], "Add")) is None or "skip-layer-norm-bias" in g.program.disabled:
            return None
        addition, bias = inner, parts[1]
    weights = [optional(norm, index) for index in range(1, _BIAS_INPUT[name] - 1)]
    wanted = [True, False, False, sole_consumer(total) is not norm]
    epsilon = attribute(norm, "epsilon", 1e-5)
    results = g.multi(name, wanted, *_data_and_skip(addition), *weights, bias, epsilon=epsilon)
    return {norm.outputs[0]: results[0], **({total: results[3]} if wanted[3] else {})}


def _has_many_rows(total: ir.Value) -> bool:
    """Whether the sum is sure to be large: packed tokens, or the patches or frames of a pre-norm encoder.

    ONNX Runtime 1.32 vectorizes the plain norms on the CPU, but not the Skip operators. On one row those keep up; on
    hundreds they take up to six times as long. A 3-D sum that only its norm reads, the runtime would fuse on loading.
    """
    *_, rows, width = dims = facts.shape(total)
    if len(dims) == 3 and sole_consumer(total) is not None:
        return False
    if isinstance(rows, int):
        return rows * facts.static(width) >= _LARGE
    return len(dims) == 2 and (atom := as_atom(rows)) is not None and atom.kind in ("unknown", "broadcast")


def _has_rows_of_a_signal(g: Builder, total: ir.Value) -> bool:
    """Whether the rows are the frames of a waveform or the pixels of an image, of which there are always many."""
    rows = facts.shape(total)[-2]
    return facts.dtype(total) == ir.DataType.FLOAT and follows_signal(g, rows)


def _data_and_skip(addition: ir.Node) -> tuple[ir.Value, ir.Value]:
    """Add commutes, but the operator takes its shape from the first operand and repeats the second over the batch."""
    dims = facts.shape(addition.outputs[0])
    allowed = [dims, (1, *dims[1:]), dims[1:]] if len(dims) == 3 else [dims]
    for data, skip in both_orders(addition):
        if facts.shape(data) == dims and facts.shape(skip) in allowed:
            return data, skip
    raise Refusal(f"{describe(addition)} may broadcast in a way that the Skip operators do not")


@rules.on(*_BIAS_INPUT, name="skip-layer-norm-bias")
def fuse_skip_bias(g: Builder, node: ir.Node) -> Replacement | None:
    """Fuses the bias of either operand into SkipLayerNormalization."""
    slot = _BIAS_INPUT[op(node)]
    if optional(node, slot) is not None or node.inputs[0] is node.inputs[1]:
        return None
    for index, value in enumerate(operands(node)[:2]):
        if (parts := split_bias(g, private_producer(value, "Add"))) is not None:
            inputs = [optional(node, position) for position in range(slot)]
            inputs[index] = parts[0]
            wanted = [output.name != "" for output in node.outputs]
            return g.multi(op(node), wanted, *inputs, parts[1], **attributes(node))
    return None
