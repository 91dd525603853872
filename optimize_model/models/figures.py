"""A model in the figures that the report shows."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass

import onnx_ir as ir

# Operators that do the work of several, in any domain.
_FUSED = re.compile(
    "Attention|LayerNorm|RMSNorm|GroupNorm|Gelu|Rotary|Swish|BiasAdd|NhwcConv|Padding$|"
    "QOrdered|QLinearConv|.MatMul|MatMulNBits|BlockQuantized|MoE|ConvWithState|DeltaNet"
)


@dataclass(frozen=True)
class Figures:
    operators: dict[str, int]
    """Nodes of each operator type, with those in subgraphs and without constants."""
    size: int
    """Bytes, side files included."""
    opset: int

    @classmethod
    def of(cls, model: ir.Model, size: int) -> Figures:
        counts = Counter(node.op_type for node in model.graph.all_nodes() if node.op_type != "Constant")
        return cls(dict(sorted(counts.items())), size, model.opset_imports.get("", 0))

    @property
    def nodes(self) -> int:
        return sum(self.operators.values())

    @property
    def fused_operators(self) -> dict[str, int]:
        return {name: count for name, count in self.operators.items() if _FUSED.search(name)}
