"""What each target can run, and the lowering of neutral operators to its kernels."""

from .target import CPU, Target

__all__ = ["CPU", "Target"]
