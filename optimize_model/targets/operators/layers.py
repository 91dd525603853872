"""Norms, embeddings, activations and float products."""

import math

import onnx_ir as ir

from ...graph.facts import Fact, fact
from ...graph.infer.call import Inferred, NodeCall
from ...graph.infer.compute import product_shape, same_shape
from ...graph.nodes import optional
from ..releases import Version
from .expansion import ExpansionBuilder
from .record import F16, F32, F32_F16, F64, FLOATS, INT32, UP_TO_F32, Form, Operator


def _skip_norm_shape(call: NodeCall) -> Inferred:
    return [call.shape(), Fact(ir.DataType.FLOAT), Fact(ir.DataType.FLOAT), call.shape()]


def _embedding_shape(call: NodeCall) -> Inferred:
    hidden = Fact(call.fact(2).dtype, (*call.shape(), call.shape(2)[1]))
    return [hidden, Fact(INT32, call.shape()[:1]), hidden]


def weight_product_shape(call: NodeCall) -> Inferred:
    return product_shape(call, call.shape(0), call.shape(1))


def gemm_fast_gelu(g: ExpansionBuilder) -> list[ir.Value]:
    x = g.plus(g("MatMul", g.wide(g.input(0)), g.wide(g.input(1))), g.optional(2))
    inner = g("Mul", g("Add", x, g("Mul", g("Pow", x, 3.0), 0.044715)), math.sqrt(2 / math.pi))
    return [g.narrow(g("Mul", g("Mul", x, 0.5), g("Add", g("Tanh", inner), 1.0)))]


SHARED_SKIP = Form(
    "one skip for the whole batch", lambda node: len({fact(value).shape for value in node.inputs[:2]}) > 1, on_web=False
)
RMS_BIAS = Form("a bias", lambda node: optional(node, 3) is not None, Version(1, 20), silent=True, on_web=False)

RECORDS = (
    Operator(name="LayerNormalization", web=F32_F16, cpu=FLOATS, cuda=FLOATS),
    Operator(name="RMSNormalization", since=Version(1, 23), cpu=(F32, F16, F64), cuda=FLOATS),
    Operator(
        name="ms.SkipLayerNormalization",
        web=F32_F16,
        forms=(SHARED_SKIP,),
        cpu=UP_TO_F32,
        cuda=UP_TO_F32,
        shape=_skip_norm_shape,
    ),
    Operator(
        name="ms.SkipSimplifiedLayerNormalization",
        web=F32_F16,
        forms=(SHARED_SKIP, RMS_BIAS),
        cpu=UP_TO_F32,
        cuda=UP_TO_F32,
        shape=_skip_norm_shape,
    ),
    Operator(name="ms.EmbedLayerNormalization", cpu=F32_F16, cuda=F32_F16, typed_by=2, shape=_embedding_shape),
    Operator(name="Gelu", web=F32_F16, cpu=F32_F16, cuda=FLOATS),
    Operator(name="ms.Gelu", web=F32_F16, cpu=F32_F16, cuda=FLOATS),
    Operator(name="ms.QuickGelu", web=F32_F16, cpu=F32_F16, cuda=FLOATS),
    Operator(name="ms.FastGelu", web=F32_F16, cpu=F32_F16, cuda=FLOATS, shape=same_shape),
    Operator(name="ms.BiasGelu", cpu=F32_F16, cuda=FLOATS, shape=same_shape),
    Operator(name="ms.FusedMatMul", cpu=(F32, F16, F64), cuda=FLOATS),
    Operator(name="ms.GemmFastGelu", shape=weight_product_shape, expansion=gemm_fast_gelu),
)
