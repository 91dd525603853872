"""Products with quantized weights."""

from ...graph.facts import Fact
from ...graph.infer.call import Inferred, NodeCall
from ...graph.infer.compute import product_shape
from ...graph.nodes import attribute
from ..releases import Version
from .attention import projecting_shape
from .layers import weight_product_shape
from .record import F32, F32_F16, INT8, UINT8, UP_TO_F32, Form, Operator


def _integer_product_shape(call: NodeCall) -> Inferred:
    return [Fact(call.fact(2).dtype, product_shape(call, call.shape(0), call.shape(1)))]


def _block_product_shape(call: NodeCall) -> Inferred:
    return (*call.shape()[:-1], call.attribute("N"))


def _block_lookup_shape(call: NodeCall) -> Inferred:
    """A table of bytes holds several codes in each, along its last axis."""
    *rows, width = call.shape(0)
    table = (*rows, width * (8 // call.attribute("bits", 4)) if call.fact(0).dtype == UINT8 else width)
    axis = call.attribute("gather_axis", 0) % len(table)
    return [Fact(call.fact(2).dtype, (*table[:axis], *call.shape(1), *table[axis + 1 :]))]


def _lstm_shape(call: NodeCall) -> Inferred:
    (length, batch, _), (directions, width, _) = call.shape(0), call.shape(2)
    return [(length, directions, batch, width), (directions, batch, width), (directions, batch, width)]


EIGHT_BITS = Form("8 bits", lambda node: attribute(node, "bits") == 8, Version(1, 22), on_web=False)

RECORDS = (
    Operator(name="ms.DynamicQuantizeLSTM", cpu=(F32,), shape=_lstm_shape),
    Operator(
        name="ms.GatherBlockQuantized",
        since=Version(1, 20),
        web=F32_F16,
        cpu=F32_F16,
        cuda=UP_TO_F32,
        typed_by=2,
        shape=_block_lookup_shape,
    ),
    # On the web, the products of two integer tensors run in WebAssembly alone.
    Operator(name="ms.DynamicQuantizeMatMul", web=(F32,), cpu=(F32,), shape=weight_product_shape),
    Operator(name="ms.MatMulIntegerToFloat", web=(UINT8,), cpu=(UINT8,), shape=_integer_product_shape),
    Operator(
        name="ms.MatMulNBits", web=F32_F16, forms=(EIGHT_BITS,), cpu=F32_F16, cuda=UP_TO_F32, shape=_block_product_shape
    ),
    Operator(name="ms.QAttention", web=(UINT8,), cpu=(UINT8,), cuda=(INT8,), shape=projecting_shape),
)
