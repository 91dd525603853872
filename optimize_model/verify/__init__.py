"""Runs the original and the optimized model on the same inputs and compares their results."""

from optimize_model.verify.reference import Reference, verify
from optimize_model.verify.result import Comparison, Verification

__all__ = ["Comparison", "Reference", "Verification", "verify"]
