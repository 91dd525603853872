"""Which fused operators each target runs, and on which types. The figures are those of ONNX Runtime 1.32."""

from __future__ import annotations

import onnx_ir as ir

from ..graph import opsets
from ..graph.nodes import Refusal
from ..graph.program import Program

TARGETS = ("cpu", "cuda", "onnx")

F32, F16, BF16, F64 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE
_ANY = (F32, F16, BF16, F64)

# Operator: its types on cpu, and on cuda. The CPU provider runs a float16 node without a kernel in float32.
KERNELS: dict[str, tuple[tuple[ir.DataType, ...], tuple[ir.DataType, ...]]] = {
    "Attention": ((F32, F16), (F32, F16, BF16)),
    "Gelu": ((F32, F16), _ANY),
    "LayerNormalization": (_ANY, _ANY),
    "RMSNormalization": ((F32, F16, F64), _ANY),
    "RotaryEmbedding": ((F32, F16), (F32, F16, BF16)),
    "ms.Attention": ((F32, F16), (F32, F16, BF16)),
    "ms.MultiHeadAttention": ((F32, F16), (F32, F16, BF16)),
    "ms.GroupQueryAttention": ((F32, F16), (F16, BF16)),
    "ms.RotaryEmbedding": ((F32, F16), (F32, F16, BF16)),
    "ms.EmbedLayerNormalization": ((F32, F16), (F32, F16)),
    "ms.SkipLayerNormalization": (_ANY, (F32, F16, BF16)),
    "ms.SkipSimplifiedLayerNormalization": (_ANY, (F32, F16, BF16)),
    "ms.Gelu": ((F32, F16), _ANY),
    "ms.FastGelu": ((F32, F16), _ANY),
    "ms.QuickGelu": ((F32, F16), _ANY),
    "ms.BiasGelu": ((F32, F16), _ANY),
}


def missing_kernel(program: Program, name: str, dtype: ir.DataType) -> str | None:
    """Why the target cannot run the operator on this type; None if it can."""
    title = name.removeprefix("ms.")
    if opsets.INTRODUCED.get(name, 0) > max(program.ceiling, program.opset):
        return f"{title} needs opset {opsets.INTRODUCED[name]}, and the output may not rise above {program.ceiling}"
    if program.target == "onnx":
        return f"{title} is not a standard operator" if name.startswith("ms.") else None
    if dtype not in KERNELS[name][program.target == "cuda"]:
        return f"{program.target} has no {title} kernel for {dtype.name.lower()}"
    return None


def has_kernel(program: Program, name: str, dtype: ir.DataType) -> bool:
    return missing_kernel(program, name, dtype) is None


def need_kernel(program: Program, name: str, dtype: ir.DataType) -> None:
    if reason := missing_kernel(program, name, dtype):
        raise Refusal(reason)
