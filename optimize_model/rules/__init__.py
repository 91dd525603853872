"""Rules that need no target. Each points downhill.

`CANONICAL` brings spellings of the same computation to the same nodes, for the fusions to read. `FINAL` would hide
patterns from them, so it runs once after lowering, together with `CANONICAL`: the two must not undo each other.
"""

from ..graph.rule import RuleSet
from . import (
    arithmetic,
    broadcasting,
    casts,
    folding,
    joining,
    layout,
    logic,
    noops,
    reductions,
    sequences,
    spelling,
    transposes,
)

CANONICAL = RuleSet(
    spelling.rules,
    noops.rules,
    folding.rules,
    casts.rules,
    sequences.rules,
    layout.rules,
    broadcasting.rules,
    transposes.rules,
    joining.rules,
    logic.rules,
    arithmetic.rules,
    reductions.rules,
)
FINAL = RuleSet(transposes.final, joining.final, logic.final, arithmetic.final, reductions.final)
