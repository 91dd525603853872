"""Counts the blocks of each kind that were fused, and says why each one that is left was left."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import onnx_ir as ir

from ..graph.nodes import describe
from ..graph.program import Program


@dataclass(frozen=True)
class Tally:
    """A model's blocks of one kind."""

    fused: int = 0
    left: tuple[tuple[str, str], ...] = ()
    """The node of each block that was left, and why."""


@dataclass(frozen=True)
class BlockKind:
    """Something that a model has in each layer, and that should become one operator."""

    name: str
    """Its key in the JSON report."""
    plural: str
    """As in "2 of 4 attention blocks"."""
    count_fused: Callable[[Program], int]
    """Is asked of the lowered graph."""
    find_left: Callable[[Program], Iterable[tuple[ir.Node, str]]]
    """A node of each block that is left, and why. Is asked after the fusions, while their refusals are on the nodes."""


def take_census(program: Program, kinds: Iterable[BlockKind]) -> None:
    program.unfused = {
        kind.name: tuple((describe(node), reason) for node, reason in kind.find_left(program)) for kind in kinds
    }


def count_blocks(program: Program, kinds: Iterable[BlockKind]) -> dict[BlockKind, Tally]:
    """Of the kinds that the model has."""
    tallies = {kind: Tally(kind.count_fused(program), program.unfused.get(kind.name, ())) for kind in kinds}
    return {kind: tally for kind, tally in tallies.items() if tally != Tally()}
