"""Rules that need no target. Each points downhill.

`CANONICAL` brings spellings of the same computation to the same nodes, for the fusions to read. `FINAL` would hide
patterns from them, so it runs once after lowering, together with `CANONICAL`: the two must not undo each other.
"""

from ...graph.rule import RuleSet
from . import (
    arithmetic,
    broadcasting,
    casts,
    filling,
    folding,
    joining,
    layout,
    logic,
    matmuls,
    noops,
    portable,
    reductions,
    sequences,
    slicing,
    spelling,
    transposes,
    weights,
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
    slicing.rules,
    logic.rules,
    arithmetic.rules,
    reductions.rules,
)
FINAL = RuleSet(
    weights.final,
    portable.final,
    matmuls.final,
    casts.final,
    layout.final,
    broadcasting.final,
    transposes.final,
    joining.final,
    slicing.final,
    filling.final,
    logic.final,
    arithmetic.final,
)
