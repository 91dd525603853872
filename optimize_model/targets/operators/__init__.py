"""One record for each fused operator: its types by provider, its limits, its shape rule and its CPU expansion."""

from ...graph.infer.call import infers
from . import attention, diffusion, experts, integers, layers, packed_attention, qordered, recurrences
from .record import BF16, F16, F32, F64, Operator

__all__ = ["BF16", "F16", "F32", "F64", "OPERATORS", "Operator"]

OPERATORS: dict[str, Operator] = {
    record.name: record
    for family in (attention, packed_attention, layers, diffusion, experts, integers, qordered, recurrences)
    for record in family.RECORDS
}

for _record in OPERATORS.values():
    if _record.shape:
        infers(_record.name)(_record.shape)
