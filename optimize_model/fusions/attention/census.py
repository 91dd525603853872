"""Counts the attention blocks, and says why each one that is left was left."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import onnx_ir as ir

from ...graph import facts
from ...graph.nodes import REFUSAL, attribute, describe, op, producer
from ...graph.ops import LAYOUT
from ...graph.program import Program
from ...graph.tags import Tag
from ...targets.cuda_kernels import ExpectedKernel, expected_kernels
from ..census import BlockKind, Tally

_PRODUCTS = frozenset({"MatMul", "Einsum", "Gemm", "MatMulInteger", "QLinearMatMul", "ms.FusedMatMul"})
_MAX_VISITS = 256
WEIGHS = Tag[ir.Node]("weighs")  # on a Softmax: the product with the values, whose refusal is reported


@dataclass(frozen=True)
class Blocks(Tally):
    """The attention blocks of a model."""

    heads: frozenset[tuple[int, int]] = frozenset()  # the head count and hidden size of the fused ones
    kernels: tuple[ExpectedKernel, ...] = ()  # on a GPU, what runs each fused one


def _mixes_heads(product: ir.Node, softmax: ir.Node) -> bool:
    """Whether the product's weight is (heads, heads), as in talking-heads attention."""
    dims = facts.fact(softmax.outputs[0]).shape or ()
    return len(dims) >= 4 and facts.fact(product.inputs[1]).shape == (dims[-3], dims[-3])


def _reaches_product(start: ir.Node, neighbours: Callable[[ir.Node], Iterable[ir.Node]]) -> bool:
    """Whether a product of two computed tensors is near, with no layer or other softmax on the way."""
    near = list(neighbours(start))
    for node in near:
        if op(node) in _PRODUCTS and not facts.is_fixed(node.inputs[-1 if op(node) == "Einsum" else 1]):
            return True
        ends = op(node) in ("Softmax", "Shape", "Size") or (op(node) in _PRODUCTS and not _mixes_heads(node, start))
        if not ends and len(near) < _MAX_VISITS:
            near += [other for other in neighbours(node) if other not in near]
    return False


def _passes_on(node: ir.Node) -> bool:
    """Whether the node only moves the probabilities, or guards them against NaN."""
    is_guard = op(node) == "Where" and producer(node.inputs[0], "IsNaN") and facts.known_scalar(node.inputs[1]) == 0
    return op(node) in (*LAYOUT, "Cast") or bool(is_guard)


def _why_left(program: Program, softmax: ir.Node) -> str:
    if program.disabled & {"attention", "fuse-attention"}:
        return "the attention fusion is disabled"
    if (product := WEIGHS.get(softmax)) is not None and (reason := REFUSAL.get(product)):
        return reason
    changer = softmax
    while (changer is softmax or _passes_on(changer)) and (readers := changer.successors()):
        changer = min(readers, key=lambda reader: op(reader) in ("IsNaN", "Shape"))
    if "Quantize" in changer.op_type:
        return f"its probabilities are quantized by {describe(changer)}; optimize the float model, with --quantize int8"
    return f"its probabilities do not reach the values unchanged: see {describe(changer)}"


def _find_left(program: Program) -> list[tuple[ir.Node, str]]:
    return [
        (node, _why_left(program, node))
        for node in program.graph.all_nodes()
        if op(node) == "Softmax"
        and _reaches_product(node, ir.Node.predecessors)
        and _reaches_product(node, ir.Node.successors)
    ]


def _chooses_a_kernel(node: ir.Node) -> bool:
    """Whether it is an If between two forms of one block."""
    branches = [attribute(node, name) for name in ("then_branch", "else_branch")] if op(node) == "If" else []
    blocks = [[inner for inner in branch if "Attention" in inner.op_type or op(inner) == "If"] for branch in branches]
    has_products = any("MatMul" in inner.op_type for branch in branches for inner in branch)
    return [len(found) for found in blocks] == [1, 1] and not has_products


def _fused(program: Program) -> list[ir.Node]:
    known = (node for node in program.graph.all_nodes() if op(node)[0] != "?")
    return [node for node in known if "Attention" in node.op_type and node.op_type != "LinearAttention"]


def _count_fused(program: Program) -> int:
    return len(_fused(program)) - sum(map(_chooses_a_kernel, program.graph.all_nodes()))


ATTENTION_BLOCKS = BlockKind("attention", "attention blocks", _count_fused, _find_left)


def with_details(program: Program, tally: Tally) -> Blocks:
    heads = set()
    for node in _fused(program):
        number, dims = attribute(node, "num_heads", attribute(node, "q_num_heads")), facts.fact(node.outputs[0]).shape
        if number and dims and isinstance(dims[-1], int):
            heads.add((number, dims[-1]))
    return Blocks(tally.fused, tally.left, frozenset(heads), tuple(expected_kernels(program)))
