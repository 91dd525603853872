"""GemmFastGelu has no kernel on the CPU or on CUDA, so the model brings its definition along as a local function."""

from __future__ import annotations

import onnx_ir as ir

from ...graph import facts, opsets
from ...graph.builder import Builder
from ...graph.driver import rewrite
from ...graph.nodes import MICROSOFT, attribute, op, optional, private_producer
from ...graph.program import Program
from ...graph.rule import Replacement, RuleSet
from ...targets.kernels import need_kernel

_NAME = "GemmFastGelu"
_DOMAIN = "optimize_model"  # in its own domain, ONNX Runtime would look for a kernel and ignore the function

rules = RuleSet()


@rules.on("Gelu", "ms.FastGelu")
def gemm_fast_gelu(g: Builder, node: ir.Node) -> Replacement | None:
    """Fuses a MatMul and the tanh GELU after it into GemmFastGelu."""
    product = private_producer(node.inputs[0], "MatMul")
    if product is None or (op(node) == "Gelu" and attribute(node, "approximate") != "tanh"):
        return None
    x, weight = product.inputs
    if weight is None or not facts.is_fixed(weight) or facts.rank(weight) != 2:
        return None
    need_kernel(g.program, "ms.FastGelu", facts.dtype(weight))
    return g.op(f"ms.{_NAME}", x, weight, optional(node, 1))


def fuse_gemm_fast_gelu(program: Program) -> None:
    """Runs last: nothing reads through a function."""
    rewrite(program, rules)
    nodes = list(program.graph.all_nodes())
    fused = [node for node in nodes if op(node) == f"ms.{_NAME}"]
    if not fused:
        program.note(
            "no-gemm-fast-gelu",
            f"no {_NAME} was written: it takes the tanh form of GELU, as --gelu-approximation gives",
        )
        return
    x, weight, bias = (ir.Value(name=name) for name in ("X", "W", "bias"))
    product = ir.node("MatMul", [x, weight])
    gelu = ir.node("FastGelu", [product.outputs[0], bias], domain=MICROSOFT)
    imports = {"": max(program.opset, *map(opsets.required, nodes)), MICROSOFT: 1}
    body = ir.Graph([x, weight, bias], gelu.outputs, nodes=[product, gelu], opset_imports=imports)
    function = ir.Function(_DOMAIN, _NAME, graph=body, attributes=[])
    program.model.functions[function.identifier()] = function
    program.model.opset_imports[_DOMAIN] = 1
    for node in fused:
        node.domain = _DOMAIN
