"""The layers that hybrid models have in place of attention: a short convolution and a linear recurrence."""

from ...graph.rule import RuleSet
from . import convolution, fuse, repeats
from .census import RECURRENCES, SHORT_CONVOLUTIONS
from .fuse import expect_longer_inputs

__all__ = ["RECURRENCES", "SHORT_CONVOLUTIONS", "expect_longer_inputs", "rules"]

rules = RuleSet(convolution.rules, repeats.rules, fuse.rules)
