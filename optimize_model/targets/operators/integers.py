"""Products with quantized weights."""

from ...graph.facts import Fact
from ...graph.infer.call import Call, Inferred
from ...graph.infer.compute import product_shape
from ...graph.nodes import attribute
from ..releases import Version
from .attention import projecting_shape
from .layers import weight_product_shape
from .record import F32, F32_F16, INT8, UINT8, UP_TO_F32, Form, Operator


def _integer_product_shape(call: Call) -> Inferred:
    return [Fact(call.fact(2).dtype, product_shape(call, call.shape(0), call.shape(1)))]


def _block_product_shape(call: Call) -> Inferred:
    return (*call.shape()[:-1], call.attribute("N"))


EIGHT_BITS = Form("8 bits", lambda node: attribute(node, "bits") == 8, Version(1, 22))

# On the web they run in WebAssembly alone.
RECORDS = (
    Operator(name="ms.DynamicQuantizeMatMul", web=(F32,), cpu=(F32,), shape=weight_product_shape),
    Operator(name="ms.MatMulIntegerToFloat", web=(UINT8,), cpu=(UINT8,), shape=_integer_product_shape),
    Operator(
        name="ms.MatMulNBits", web=F32_F16, forms=(EIGHT_BITS,), cpu=F32_F16, cuda=UP_TO_F32, shape=_block_product_shape
    ),
    Operator(name="ms.QAttention", web=(UINT8,), cpu=(UINT8,), cuda=(INT8,), shape=projecting_shape),
)
