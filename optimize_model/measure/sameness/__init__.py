"""Runs the original and the optimized model on the same inputs and compares their results."""

from .checking import check
from .reference import Reference
from .result import Comparison, Verification

__all__ = ["Comparison", "Reference", "Verification", "check"]
