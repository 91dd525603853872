"""Which fused operators each target runs, and on which types. The figures are those of ONNX Runtime 1.32."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from ..errors import OptionError
from ..graph import facts, opsets
from ..graph.nodes import MICROSOFT, Refusal, attribute, describe, need, op, operands
from ..graph.program import Program

TARGETS = ("cpu", "cuda", "onnx")

F32, F16, BF16, F64 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE
_ANY = (F32, F16, BF16, F64)
_CUDA_ONLY, _CUDA_INT8 = ((), (F32, F16)), ((), (ir.DataType.INT8,))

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
    "ms.FusedMatMul": ((F32, F16, F64), _ANY),
    "ms.DynamicQuantizeMatMul": ((F32,), ()),
    "ms.MatMulNBits": ((F32, F16), (F32, F16, BF16)),
    "ms.QAttention": ((ir.DataType.UINT8,), (ir.DataType.INT8,)),
    "ms.GroupNorm": _CUDA_ONLY,
    "ms.SkipGroupNorm": _CUDA_ONLY,
    "ms.NhwcConv": _CUDA_ONLY,
    "ms.BiasSplitGelu": _CUDA_ONLY,
    "ms.BiasAdd": _CUDA_ONLY,
    "ms.RemovePadding": _CUDA_ONLY,
    "ms.RestorePadding": _CUDA_ONLY,
    "ms.PackedAttention": _CUDA_ONLY,
    "ms.PackedMultiHeadAttention": _CUDA_ONLY,
    "ms.QOrderedAttention": _CUDA_INT8,
    "ms.QOrderedGelu": _CUDA_INT8,
    "ms.QOrderedLayerNormalization": _CUDA_INT8,
    "ms.QOrderedMatMul": _CUDA_INT8,
    "ms.GemmFastGelu": ((), ()),
}


def missing_kernel(program: Program, name: str, dtype: ir.DataType) -> str | None:
    """Why the target cannot run the operator on this type; None if it can."""
    title = name.removeprefix("ms.")
    if opsets.INTRODUCED.get(name, 0) > program.ceiling:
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


def _group_limits(node: ir.Node) -> None:
    width = facts.width(operands(node)[1]) // attribute(node, "groups")
    need(width % 2 == 0 and width <= 512, f"{node.op_type} takes an even number of channels a group, up to 512")


def _split_limits(node: ir.Node) -> None:
    widths = (2560, 5120, 6144, 10240, 12288)
    need(facts.width(operands(node)[1]) in widths, f"BiasSplitGelu takes only the widths {widths}")


def _tile_limits(node: ir.Node) -> None:
    size = attribute(node, "qkv_hidden_sizes")[0] // attribute(node, "num_heads")
    length = (facts.fact(node.inputs[0]).shape or (None, None))[1]
    need(size % 16 == 0, "QOrderedAttention takes head sizes that are multiples of 16")
    fits = not isinstance(length, int) or (length % 16 == 0 and length <= 2048)
    need(fits, "QOrderedAttention takes lengths that are multiples of 16, up to 2048")


# The shapes that a kernel insists on. Each raises `Refusal`.
LIMITS: dict[str, Callable[[ir.Node], None]] = {
    "ms.GroupNorm": _group_limits,
    "ms.SkipGroupNorm": _group_limits,
    "ms.BiasSplitGelu": _split_limits,
    "ms.QOrderedAttention": _tile_limits,
}


def need_limits(result: ir.Value) -> ir.Value:
    """The value, if the node that makes it is within its kernel's limits."""
    if (node := result.producer()) is not None and op(node) in LIMITS:
        LIMITS[op(node)](node)
    return result


def check_kernels(program: Program) -> None:
    """Refuses a model with a node that the target cannot run, whether we wrote it or the input had it."""
    for node in program.graph.all_nodes():
        try:
            _check_node(program, node)
        except Refusal as refusal:
            raise OptionError(f"{describe(node)} cannot run on {program.target}: {refusal}") from None


def _check_node(program: Program, node: ir.Node) -> None:
    name = op(node)
    if node.domain == MICROSOFT and program.target == "onnx":
        raise Refusal(f"{node.op_type} is not a standard operator")
    if name not in KERNELS:
        return
    dtype = facts.fact(node.outputs[0] if name == "ms.EmbedLayerNormalization" else node.inputs[0]).dtype
    # The runtime expands a standard operator into primitives, which all take float64.
    if dtype is None or (dtype == F64 and not node.domain):
        return
    if program.target == "cuda" and dtype not in KERNELS[name][1] and dtype in KERNELS[name][0]:
        note = f"CUDA has no {node.op_type} kernel for {dtype.name.lower()}: the input's nodes will run on the CPU"
        program.note_once(note)
        return
    need_kernel(program, name, dtype)
    need_limits(node.outputs[0])
