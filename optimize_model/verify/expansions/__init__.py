"""Rewrites CUDA-only operators into operators that the CPU provider runs, so that no GPU is needed to verify.

Each expansion follows the operator's specification and shares no code with the fusion that emits the operator.
"""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from . import attention, diffusion, quantized
from .builder import Builder, KernelLimit

__all__ = ["EXPANSIONS", "KernelLimit", "expand"]

EXPANSIONS: dict[str, Callable[[Builder], Sequence[ir.Value] | None]] = {
    "GroupNorm": diffusion.group_norm,
    "SkipGroupNorm": diffusion.skip_group_norm,
    "BiasSplitGelu": diffusion.bias_split_gelu,
    "BiasAdd": diffusion.bias_add,
    "NhwcConv": diffusion.nhwc_conv,
    "GemmFastGelu": diffusion.gemm_fast_gelu,
    "RemovePadding": attention.remove_padding,
    "RestorePadding": attention.restore_padding,
    "PackedAttention": attention.packed_attention,
    "PackedMultiHeadAttention": attention.packed_multi_head_attention,
    "MultiHeadAttention": attention.multi_head_attention,
    "QuantizeWithOrder": quantized.quantize_with_order,
    "DequantizeWithOrder": quantized.dequantize_with_order,
    "QOrderedMatMul": quantized.matmul,
    "QOrderedAttention": quantized.attention,
    "QOrderedGelu": quantized.gelu,
    "QOrderedLayerNormalization": quantized.layer_normalization,
}


def expand(model: ir.Model) -> int:
    """Expands in place, in nested bodies too, and returns how many nodes. Raises KernelLimit."""
    expanded = 0
    for node in list(model.graph.all_nodes()):
        if node.domain != "com.microsoft" or node.op_type not in EXPANSIONS:
            continue
        builder = Builder(node, model.opset_imports.setdefault("", 13), prefix=f"expansion:{expanded}")
        results = EXPANSIONS[node.op_type](builder)
        if results is not None and node.graph is not None:
            pairs = [(old, new) for old, new in zip(node.outputs, results) if old.name]
            old, new = zip(*pairs)
            ir.convenience.replace_nodes_and_values(node.graph, node, [node], builder.nodes, old, new)
            expanded += 1
    return expanded
