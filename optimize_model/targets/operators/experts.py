"""Mixtures of experts."""

from ...graph.infer.compute import same_shape
from ..releases import Version
from .record import F16, F32_F16, Operator

# The inputs of MoE: after the tokens come the logits, and then a weight and a bias for each layer.
LOGITS, LAYERS = 1, ((2, 3), (4, 5))


def quantized_tile(*, on_gpu: bool) -> int:
    """QMoE's widths are multiples of this, and of its block."""
    return 64 if on_gpu else 16


def fits_cuda(widths: tuple[int, ...]) -> bool:
    """CUDA's grouped GEMM refuses narrow layers, and reads rows 16 bytes at a time."""
    return all(width >= 16 and width % 8 == 0 for width in widths)


RECORDS = (
    Operator(
        name="ms.MoE", since=Version(1, 23), cuda_since=Version(1, 32), cpu=F32_F16, cuda=F32_F16, shape=same_shape
    ),
    # Earlier releases multiply in floats, and are slower than a MatMulNBits for each expert.
    Operator(
        name="ms.QMoE", since=Version(1, 31), cuda_since=Version(1, 32), cpu=F32_F16, cuda=(F16,), shape=same_shape
    ),
)
