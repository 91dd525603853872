"""What earlier attempts on a model have taught the next one."""

from dataclasses import dataclass, replace
from typing import Any, Self

from ..graph.program import Step
from ..passes.quantize.recipes import Recipes


@dataclass(frozen=True)
class Plan:
    float32_groups: int = 0
    """How many of the groups in `SENSITIVE` stay float32 under --float16."""
    left_out: frozenset[Step] = frozenset()
    """Rewrites that proved wrong, each at one node."""
    disabled: frozenset[str] = frozenset()
    """Rules that proved wrong too often."""
    split_names: frozenset[str] = frozenset()
    """Dimension names that turned out not to mean one size."""
    weighing_masks: frozenset[str] = frozenset()
    """Mask inputs that turned out to hold more than 0 and 1."""
    keeps_opset: bool = False
    recipes: Recipes | None = None
    """How calibration would have each weight quantized."""
    repairs: tuple[str, ...] = ()
    """A warning for each amendment that mends a failure."""

    def repaired(self, warning: str, **changes: Any) -> Self:
        return replace(self, repairs=(*self.repairs, warning), **changes)
