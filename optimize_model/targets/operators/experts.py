"""Mixtures of experts."""

from ...graph.infer.compute import same_shape
from ..releases import Version
from .record import F32_F16, Operator

RECORDS = (
    Operator(name="ms.MoE", since=Version(1, 23), cpu=F32_F16, cuda=F32_F16, shape=same_shape),
    Operator(name="ms.QMoE", since=Version(1, 24), cpu=F32_F16, shape=same_shape),
)
