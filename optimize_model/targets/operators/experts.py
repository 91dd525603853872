"""Mixtures of experts."""

from ...graph.infer.compute import same_shape
from ..releases import Version
from .record import F32_F16, Operator


def fits_cuda(widths: tuple[int, ...]) -> bool:
    """CUDA's grouped GEMM refuses narrow layers, and reads rows 16 bytes at a time."""
    return all(width >= 16 and width % 8 == 0 for width in widths)


RECORDS = (
    Operator(
        name="ms.MoE", since=Version(1, 23), cuda_since=Version(1, 32), cpu=F32_F16, cuda=F32_F16, shape=same_shape
    ),
    Operator(name="ms.QMoE", since=Version(1, 24), cpu=F32_F16, shape=same_shape),
)
