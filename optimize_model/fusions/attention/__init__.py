"""Attention, read outwards from its Softmax and written as one neutral `core.Attention`.

`scores` and `standard` read a graph into a `Block`. `heads` finds the batch, heads and queries among its rows, `masks`
proves the cheapest form of its bias, `factors` moves what scales its probabilities, and `write` emits it. `census`
counts the blocks and explains those left.
"""

from ...graph.rule import RuleSet
from . import scores, standard

rules = RuleSet(scores.rules, standard.rules)
