"""Picks the operator that computes a `core.Attention`.

`description` reads the node and writes its masks, `candidates` holds one lowering for each operator, each of which
refuses what its operator cannot compute, and `order` says which of them each target tries first.
"""

from .order import rules

__all__ = ["rules"]
