"""Linear layers as 1x1 convolutions, which the CPU provider runs in its blocked layout on x86.

That kernel reads a weight once from front to back and adds the bias itself, so it beats MatMul on wide layers. It is
no default for text, where other tools and processors without the kernel expect a MatMul; `--tune` tries it there.
"""

from __future__ import annotations

import onnx_ir as ir

from ...analysis.linear import Projection, read_projection
from ...analysis.operands import need_free_rounding
from ...analysis.signals import follows_signal
from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import product
from ...graph.nodes import attribute, is_private, need, op, operands, optional, sole_consumer
from ...graph.rule import Replacement, RuleSet

rules = RuleSet()

_BLOCK = 16  # channels
_MIN_WIDTH = 256


@rules.on("MatMul", "Gemm", "Add")
def linear_as_conv(g: Builder, node: ir.Node) -> Replacement | None:
    """Runs wide linear layers on audio frames or pixels as 1x1 convolutions, whose kernel is faster on x86."""
    result = node.outputs[0]
    if (layer := _read_gemm(g, node) if op(node) == "Gemm" else read_projection(result)) is None:
        return None
    reader = sole_consumer(result)
    if op(node) == "MatMul" and reader and op(reader) == "Add" and read_projection(reader.outputs[0]):
        return None  # it is rewritten together with its bias
    *rows, inputs = facts.shape(layer.x)
    need("linear-as-conv" in g.program.enabled or (rows and follows_signal(g, rows[-1])), "its rows may be tokens")
    need(facts.dtype(result) == ir.DataType.FLOAT, "the blocked layout is for float32")
    need(facts.is_constant(layer.weight), "the weight is no constant")
    need(op(node) == "Gemm" or is_private(layer.weight), "the weight is shared")
    outputs = facts.width(result)
    need(min(facts.static(inputs), outputs) >= _MIN_WIDTH, "it is narrow")
    need(facts.static(inputs) % _BLOCK == outputs % _BLOCK == 0, "its widths are not whole blocks")
    need(all(g.sizes.at_most(1, size) for size in rows), "it may have no rows, which a Conv refuses")
    need_free_rounding(result)
    # The runtime merges both Transposes with its own changes of layout. Its threads share the rows, not the columns.
    image = g.transpose(g.reshape(layer.x, [1, product(rows), 1, inputs]), [0, 3, 1, 2])
    by_output = layer.weight if attribute(node, "transB", 0) else g.transpose(layer.weight, [1, 0])
    mixed = g.Conv(image, g.Unsqueeze(by_output, [2, 3]), layer.bias)
    return g.reshape(g.transpose(mixed, [0, 2, 3, 1]), facts.shape(result))


def _read_gemm(g: Builder, node: ir.Node) -> Projection:
    """Its weight stays as it is stored, which may be transposed."""
    (x, weight, *_), bias = operands(node), optional(node, 2)
    need(
        not attribute(node, "transA", 0) and attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1, "it scales"
    )
    need(bias is None or facts.shape(bias) == facts.shape(node.outputs[0])[1:], "it adds more than a bias")
    need(is_private(weight), "the weight is shared")
    return Projection(x, weight, bias)
