"""Counts the recurrences and the short convolutions, and says why each one that is left was left."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from ...graph.nodes import REFUSAL, op
from ...graph.program import Program
from ..census import BlockKind
from .convolution import is_short_convolution
from .fuse import DECAY
from .region import is_decay, mixing_nodes

PASS = "fuse-recurrences"


def _why_left(program: Program, rule: str, nodes: list[ir.Node]) -> str:
    if program.disabled & {rule, PASS}:
        return f"the {rule.replace('-', ' ')} fusion is disabled"
    return next(filter(None, map(REFUSAL.get, nodes)), "its rewrite was left out")


def _recurrences_left(program: Program) -> Iterator[tuple[ir.Node, str]]:
    counted: set[ir.Node] = set()
    for decay in filter(is_decay, program.graph.all_nodes()):
        if decay not in counted:
            counted.update(nodes := mixing_nodes(decay))
            if any(op(node) in ("Einsum", "MatMul", "ReduceSum") for node in nodes):
                yield decay, _why_left(program, "recurrence", [*filter(DECAY.get, nodes), decay])


def _convolutions_left(program: Program) -> Iterator[tuple[ir.Node, str]]:
    for conv in filter(is_short_convolution, program.graph.all_nodes()):
        yield conv, _why_left(program, "short-convolution", [conv])


def _count(program: Program, *names: str) -> int:
    return sum(op(node) in names for node in program.graph.all_nodes())


RECURRENCES = BlockKind(
    "recurrences",
    "recurrences",
    lambda program: _count(program, "ms.LinearAttention", "ms.GatedDeltaNet"),
    _recurrences_left,
)
SHORT_CONVOLUTIONS = BlockKind(
    "short_convolutions",
    "short convolutions",
    lambda program: _count(program, "ms.CausalConvWithState"),
    _convolutions_left,
)
