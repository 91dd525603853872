"""Counts the blocks of each kind that were fused, and says why each one that is left was left."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import onnx_ir as ir

from ..graph.program import Program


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
