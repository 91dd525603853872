"""Counts the blocks of routed experts, and says why each one that is left was left."""

from __future__ import annotations

import onnx_ir as ir

from ...graph import facts
from ...graph.experts import CHOSEN
from ...graph.nodes import REFUSAL, maker_of, op, operands
from ...graph.ops import ELEMENTWISE, LAYOUT
from ...graph.program import Program
from ...targets.kernels import missing_kernel
from ...targets.operators.experts import LOGITS
from ..census import BlockKind
from .routers import ROUTER, Router, find_routers

_PRODUCTS = ("MatMul", "Gemm", "Einsum")
_DISPATCHES = LAYOUT | {"Cast", "Concat", "Expand", "Gather", "GatherND", "Mul", "Slice", "Split", "Tile"}
_SCORES = (
    LAYOUT | ELEMENTWISE | {"Softmax", "LogSoftmax", "ArgMax", "Concat", "GatherElements", "ScatterElements", "TopK"}
)


def _scoring_nodes(scores: ir.Value) -> list[ir.Node]:
    """Back to the nearest product, which comes last; none if there is no such product."""
    near = list(filter(None, [scores.producer()]))
    for count, node in enumerate(near, 1):
        if op(node) in _PRODUCTS:
            return near[:count]
        if op(node) in _SCORES:
            near += [maker for maker in node.predecessors() if maker not in near]
    return []


def _scoring_product(scores: ir.Value) -> ir.Node | None:
    return nodes[-1] if (nodes := _scoring_nodes(scores)) else None


def choosing_nodes(program: Program) -> list[ir.Node]:
    """Those that choose the experts of each `core.Experts`."""
    fused = (node for node in program.graph.all_nodes() if op(node) == "core.Experts")
    return [node for experts in fused for node in _scoring_nodes(operands(experts)[CHOSEN])]


def _has_experts(router: Router) -> bool:
    """Whether the tokens that the router scores also go into a matrix for each of its choices."""
    if (scoring := _scoring_product(router.scores)) is None:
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


def _routers_left(program: Program) -> dict[ir.Node | None, Router]:
    """By the product that gives their scores."""
    nodes = program.graph.all_nodes()
    routers = dict.fromkeys(ROUTER.get(node) for node in nodes if op(node) in ("Mul", "Where", *_PRODUCTS))
    # Of several choices from the same scores, the last is the router: the others narrow it down.
    last = {_scoring_product(router.scores): router for router in routers if router}
    unfused = {key: router for key, router in last.items() if not router.replaced or router.replaced.graph is not None}
    return {key: router for key, router in unfused.items() if router.is_settled or _has_experts(router)}


def _find_left(program: Program) -> list[tuple[ir.Node, str]]:
    return [(maker_of(router.chosen), _why_left(program, router)) for router in _routers_left(program).values()]


def _fused(program: Program) -> list[ir.Node]:
    return [node for node in program.graph.all_nodes() if op(node) in ("ms.MoE", "ms.QMoE")]


def scoring_products(program: Program) -> set[ir.Node]:
    """The layer of each router in a lowered graph, whether or not its experts were fused."""
    find_routers(program)
    found = (*_routers_left(program), *(_scoring_product(operands(node)[LOGITS]) for node in _fused(program)))
    return set(filter(None, found))


EXPERT_BLOCKS = BlockKind("experts", "blocks of experts", lambda program: len(_fused(program)), _find_left)
