"""Queries, keys and values of a GroupQueryAttention as one tensor, from one product.

This runs after quantizing, which so sees the same weights with `--genai` as without, and may give each its own form.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ....analysis.linear import joined_biases, joined_projection, without_bias
from ....graph import facts
from ....graph.builder import Builder
from ....graph.nodes import attributes, is_private, maker_of, need, op, operands, optional, producer
from ....graph.rule import Replacement, RuleSet

rules = RuleSet()

# For each quantized product: the inputs that hold an entry for each output column with the axis of those, and the bias.
_PRODUCTS = {
    "ms.DynamicQuantizeMatMul": ({1: 1, 2: 0, 3: 0}, 4),
    "ms.MatMulIntegerToFloat": ({1: 1, 3: 0, 5: 0}, 6),
    "ms.MatMulNBits": ({1: 0, 2: 0, 3: 0}, 5),
}


@rules.on("ms.GroupQueryAttention", name="pack-projections")
def pack_for_grouped_attention(g: Builder, node: ir.Node) -> Replacement | None:
    """The operator takes queries, keys and values side by side, so one product can make them all."""
    if optional(node, 1) is None:
        return None
    packed = _joined(g, operands(node)[:3])
    return g.multi(op(node), len(node.outputs), packed, None, None, *node.inputs[3:], **attributes(node))


def _joined(g: Builder, parts: Sequence[ir.Value]) -> ir.Value:
    need(len(set(parts)) == len(parts) and all(map(is_private, parts)), "something else reads a projection")
    if (split := producer(parts[0], "Split")) is not None:
        is_whole = list(split.outputs) == list(parts) and facts.axis_of(split, 0) == facts.rank(parts[0]) - 1
        need(is_whole, "its queries, keys and values are cut from a tensor in another order")
        return operands(split)[0]
    if (projection := joined_projection(g, parts)) is not None:
        return g.add_bias(g.MatMul(projection.x, projection.weight), projection.bias)
    unbiased, biases = zip(*map(without_bias, parts))
    if any(biases):
        return g.add_bias(_joined(g, unbiased), joined_biases(g, parts, biases))
    kind = next((kind for kind in ("Cast", "Mul", *_PRODUCTS) if all(producer(part, kind) for part in parts)), None)
    need(kind, "its queries, keys and values are not products of one kind")
    first, *others = nodes = [maker_of(part) for part in parts]
    need(all(_settings(node) == _settings(first) for node in others), "its projections have different forms")
    if kind in _PRODUCTS:
        return _joined_products(g, nodes)
    # A Cast, or the scale of each row.
    shared = operands(first)[1:]
    need(all(node.inputs[1:] == shared for node in others), "its projections are scaled differently")
    need(all(facts.shape(factor)[-1:] in ((), (1,)) for factor in shared), "its projections are scaled by column")
    return g.copy(first, _joined(g, [operands(node)[0] for node in nodes]), *shared)


def _settings(node: ir.Node) -> dict[str, object]:
    return {name: found.value for name, found in node.attributes.items() if name != "N"}


def _joined_products(g: Builder, nodes: Sequence[ir.Node]) -> ir.Value:
    (columns, bias_slot), results = _PRODUCTS[op(nodes[0])], [node.outputs[0] for node in nodes]
    widths = list(map(facts.width, results))
    inputs: list[ir.Value | None] = []
    for slot in range(bias_slot):
        found = [optional(node, slot) for node in nodes]
        given = [value for value in found if value is not None]
        if slot not in columns or not given:
            need(len(set(found)) == 1, "its projections read different tensors")
            inputs.append(found[0])
            continue
        axis, kinds = columns[slot], {(facts.dtype(value), facts.rank(value)) for value in given}
        sizes = [facts.shape(value)[axis] for value in given if facts.is_fixed(value) and facts.rank(value) > axis]
        need(sizes == widths and len(kinds) == 1, "its projections have different forms")
        inputs.append(g.Concat(*given, axis=axis))
    bias = joined_biases(g, results, [optional(node, bias_slot) for node in nodes])
    return g.copy(nodes[0], *inputs, bias, N=sum(widths) if "N" in nodes[0].attributes else None)
