"""Facts about each target: its operators, their limits, and the releases of ONNX Runtime."""

from .target import CPU, Target

__all__ = ["CPU", "Target"]
