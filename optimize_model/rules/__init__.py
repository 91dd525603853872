"""Canonical rules. Each points downhill, so that spellings of the same computation end as the same nodes."""

from ..graph.rule import RuleSet
from . import broadcasting, casts, folding, layout, noops, spelling

CANONICAL = RuleSet(spelling.rules, noops.rules, folding.rules, casts.rules, layout.rules, broadcasting.rules)
