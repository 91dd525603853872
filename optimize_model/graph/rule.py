"""A rule looks at one node and builds its replacement. It never edits the graph: the driver does."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import onnx_ir as ir

if TYPE_CHECKING:
    from .builder import Builder

# The node's first output; its outputs in order (None keeps one); any values mapped to their replacements, which
# the readers ahead of the node then get; or one of the node's own branches, to stand in its place.
Replacement: TypeAlias = ir.Value | Sequence[ir.Value | None] | dict[ir.Value, ir.Value] | ir.Graph
# Returns None where the node is of no interest, and raises `Refusal` where it nearly was.
Rewrite: TypeAlias = Callable[["Builder", ir.Node], Replacement | None]


@dataclass(frozen=True)
class Rule:
    name: str
    reason: str
    ops: frozenset[str]
    rewrite: Rewrite
    required: bool = False  # the model is not valid without it, so it cannot be disabled


class RuleSet:
    """Rules in the order in which they are tried."""

    def __init__(self, *parts: RuleSet) -> None:
        self._rules: list[Rule] = [rule for part in parts for rule in part]

    def on(self, *ops: str, name: str = "", required: bool = False) -> Callable[[Rewrite], Rewrite]:
        """Registers a function. Its name and the first line of its docstring are what users see."""

        def register(rewrite: Rewrite) -> Rewrite:
            reason = (rewrite.__doc__ or "").strip().partition("\n")[0]
            title = name or rewrite.__name__.replace("_", "-")
            self._rules.append(Rule(title, reason, frozenset(ops), rewrite, required))
            return rewrite

        return register

    def __iter__(self) -> Iterator[Rule]:
        return iter(self._rules)
