"""Linear recurrences, and the layers around them."""

from ...graph.infer.call import Inferred, NodeCall
from ...graph.infer.compute import same_shape
from ...graph.infer.neutral import recurrence_shapes, short_convolution_shapes
from ..releases import NEWEST, Version
from .record import F32_F16, Operator

_SHARED_FLOATS = 2**14  # in a block of compute capability 7.5


def state_fits_cuda(key_size: int, value_size: int) -> bool:
    """One kernel of LinearAttention holds a head's state in shared memory, and the other takes two key sizes."""
    by_column = key_size in (64, 128) and value_size % 64 == 0
    largest = max(key_size, value_size)
    return by_column or (key_size * value_size + key_size + largest <= _SHARED_FLOATS and largest <= 1024)


def _linear_attention_shape(call: NodeCall) -> Inferred:
    return recurrence_shapes(call, call.attribute("kv_num_heads"), call.attribute("q_num_heads"))


RECORDS = tuple(
    Operator(name=name, since=since, cuda_since=NEWEST, cpu=F32_F16, cuda=F32_F16, shape=shape)
    for name, since, shape in (
        ("ms.LinearAttention", Version(1, 25), _linear_attention_shape),
        ("ms.CausalConvWithState", Version(1, 25), short_convolution_shapes),
        ("ms.GatedRMSNorm", Version(1, 29), same_shape),
    )
)
