"""Counts the blocks of routed experts, and says why each one that is left was left."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from ...graph import facts
from ...graph.nodes import REFUSAL, maker_of, op, operands
from ...graph.ops import ELEMENTWISE, LAYOUT
from ...graph.program import Program
from ...targets.kernels import missing_kernel
from ..census import BlockKind
from .routers import ROUTER, Router

_PRODUCTS = ("MatMul", "Gemm", "Einsum")
_DISPATCHES = LAYOUT | {"Cast", "Concat", "Expand", "Gather", "GatherND", "Mul", "Slice", "Split", "Tile"}
_SCORES = LAYOUT | ELEMENTWISE | {"Softmax", "LogSoftmax", "ScatterElements"}


def _scoring_product(router: Router) -> ir.Node | None:
    near = [router.scores]
    for value in near:
        if (node := value.producer()) is not None and op(node) in _PRODUCTS:
            return node
        if node is not None and op(node) in _SCORES:
            near += [source for source in node.inputs if source and facts.is_float(source) and source not in near]
    return None


def _has_experts(router: Router) -> bool:
    """Whether the tokens that the router scores also go into a matrix for each of its choices."""
    if (scoring := _scoring_product(router)) is None:
        return False
    x = operands(scoring)[0]
    while (node := x.producer()) is not None and op(node) in (*LAYOUT, "Cast"):
        x = operands(node)[0]
    near, matrices = [x], 0
    for value in near:
        for reader, _ in value.uses():
            if op(reader) in _PRODUCTS and reader is not scoring:
                weight = next((other for other in operands(reader) if other is not value), value)
                is_stack = (facts.known_rank(weight) or 0) > 2 and (facts.is_fixed(weight) or router.decides(weight))
                matrices += router.experts if is_stack else facts.is_fixed(weight)
            elif op(reader) in _DISPATCHES:
                near += [made for made in reader.outputs if made not in near]
    return matrices >= router.experts


def _why_left(program: Program, router: Router) -> str:
    if program.disabled & {"experts", "fuse-experts"}:
        return "the fusion of experts is disabled"
    if lack := missing_kernel(program, "ms.MoE", facts.dtype(router.scores)):
        return lack
    refused = router.replaced and REFUSAL.get(router.replaced)
    return refused or router.refusal or f"no sum holds more than {router.found} of its {router.experts} experts"


def _find_left(program: Program) -> Iterator[tuple[ir.Node, str]]:
    nodes = program.graph.all_nodes()
    # Of several choices from the same scores, the last is the router: the others narrow it down.
    routers = dict.fromkeys(ROUTER.get(node) for node in nodes if op(node) in ("Mul", "Where", *_PRODUCTS))
    for router in {_scoring_product(router): router for router in routers if router}.values():
        is_fused = router.replaced is not None and router.replaced.graph is None
        if not is_fused and (router.is_settled or _has_experts(router)):
            yield maker_of(router.chosen), _why_left(program, router)


def _count_fused(program: Program) -> int:
    return sum(op(node) in ("ms.MoE", "ms.QMoE") for node in program.graph.all_nodes())


EXPERT_BLOCKS = BlockKind("experts", "blocks of experts", _count_fused, _find_left)
