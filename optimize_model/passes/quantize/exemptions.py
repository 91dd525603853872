"""`--keep-float`: marks the layers that no quantizer may touch. Nothing else in a rewrite depends on names."""

from collections.abc import Collection
from fnmatch import fnmatchcase

from ...graph import facts
from ...graph.program import Program
from ...graph.tags import Tag

KEPT_FLOAT = Tag[bool]("kept_float")


def keep_float(program: Program, patterns: Collection[str]) -> None:
    """A pattern is a glob for any part of the name of a node that reads a weight, or of that weight."""
    layers = {
        node: [node.name or "", *(weight.name or "" for weight in weights)]
        for node in program.graph.all_nodes()
        if (weights := [v for v in node.inputs if v and facts.is_fixed(v) and facts.is_float(v)])
    }
    for pattern in patterns:
        found = [node for node, names in layers.items() if any(fnmatchcase(name, f"*{pattern}*") for name in names)]
        for node in found:
            KEPT_FLOAT.set(node, True)
        if not found:
            program.note(
                "keep-float-unmatched",
                f"--keep-float {pattern!r} matches no layer; projections that are fused into attention have its name",
            )
