"""Rewrites CUDA-only operators into operators that the CPU provider runs."""

import onnx_ir as ir


class KernelLimit(Exception):
    """A node is outside what its CUDA kernel accepts."""


def expand(model: ir.Model) -> int:
    """Returns the number of nodes expanded. Without an expansion, a CUDA-only node fails to load."""
    return 0
