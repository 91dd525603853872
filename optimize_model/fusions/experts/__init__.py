"""Routed experts, read by what they compute and written as one neutral `core.Experts`.

The router stays as it is, whatever it computes, so the same experts are chosen even in a tie. `routers` finds its
choices. `trace` follows one element of a result back through the graph, for any token and each expert in turn: `slots`
holds its coordinates, and `movement`, `arithmetic` and `dispatch` know the operators. `sums` finds what each expert
adds to a token, `layer` reads that as a feed-forward layer, and `write` emits it. `census` explains what is left.
"""

from . import arithmetic, dispatch, movement  # noqa: F401
from .census import EXPERT_BLOCKS, choosing_nodes, scoring_products
from .routers import find_routers
from .write import rules

__all__ = ["EXPERT_BLOCKS", "choosing_nodes", "find_routers", "rules", "scoring_products"]
