"""Which kernel the CUDA provider picks for an attention node, and what would unlock a faster one.

`tests/targets/test_cuda_dry_run.py` compares these answers with the provider's own, on sm 75, 80 and 90.
"""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ..graph import facts
from ..graph.dims import exact_quotient
from ..graph.nodes import Refusal, attribute, describe, op, operands, optional
from ..graph.program import Program
from .operators import OPERATORS

HEAD_MULTIPLE = 8  # of every fused kernel
TENSORRT_HEAD_SIZES = (32, 64)  # those that it takes at every length
_LARGEST_FLASH_HEAD = 256

_FLASH = "flash or cuDNN; TensorRT or memory-efficient on sm 75"


@dataclass(frozen=True)
class ExpectedKernel:
    node: str
    kernel: str
    always_fused: bool
    """Whether a fused kernel runs at every shape. The unfused one writes all scores to memory."""
    advice: str = ""


def expected_kernels(program: Program) -> list[ExpectedKernel]:
    """Nothing for a target that is no GPU."""
    found = []
    for node in program.graph.all_nodes() if program.target.on_gpu else ():
        if op(node) in OPERATORS and OPERATORS[op(node)].attention_bias:
            try:
                found.append(ExpectedKernel(describe(node), *_expected(program, node)))
            except Refusal as refusal:
                found.append(ExpectedKernel(describe(node), f"unknown, as {refusal}", always_fused=False))
    return found


def _expected(program: Program, node: ir.Node) -> tuple[str, bool, str]:
    size, is_half = _head_size(node), facts.dtype(node.outputs[0]) in facts.HALF_TYPES
    bias = optional(node, OPERATORS[op(node)].attention_bias or 0)
    if size % HEAD_MULTIPLE:
        return "unfused", False, f"fused kernels need a head size that is a multiple of {HEAD_MULTIPLE}, not {size}"
    is_grouped = attribute(node, "kv_num_heads") != attribute(node, "q_num_heads") and op(node) == "Attention"
    if op(node) == "Attention" and facts.rank(operands(node)[0]) == 4:
        is_grouped = len({facts.shape(value)[1] for value in operands(node)[:2]}) > 1
    if not is_half and is_grouped:
        return "unfused", False, "grouped-query attention has fused kernels only with --float16"
    if bias is not None:
        return _with_bias(program, node, bias, is_half)
    mask = optional(node, {"ms.Attention": 3, "ms.MultiHeadAttention": 4}.get(op(node), len(node.inputs)))
    if mask is not None and facts.rank(mask) > 1:
        return "unfused", False, "its input's own mask rules out the fused kernels; optimize the unfused export"
    if not is_half:
        always = op(node) == "Attention"
        kernel = "memory-efficient" if always else "memory-efficient from 256 tokens, else unfused"
        return kernel, always, "flash needs --float16"
    if mask is not None:
        is_lengths = facts.shape(mask) == facts.shape(node.outputs[0])[:1]
        return "TensorRT; cuDNN on sm 90" if is_lengths else "memory-efficient", True, ""
    if size > _LARGEST_FLASH_HEAD:
        return "memory-efficient", True, ""
    if op(node) == "ms.Attention" or "Packed" in node.op_type:
        return "flash on long sequences, else TensorRT or memory-efficient; cuDNN on sm 90", True, ""
    return _FLASH, True, ""


def _with_bias(program: Program, node: ir.Node, bias: ir.Value, is_half: bool) -> tuple[str, bool, str]:
    _, heads, queries, keys = (1, 1, *facts.shape(bias))[-4:]
    if heads != 1:
        advice = "its position bias rules out flash"
    elif program.right_padding:
        advice = "its mask is more than padding, which rules out flash"
    else:
        advice = (
            "if batches are unpadded or padded on the right, --assume-right-padding gives a fused kernel at every shape"
        )
    if op(node) == "ms.GroupQueryAttention":
        return "unfused", False, advice
    if op(node) == "Attention":
        always = exact_quotient(keys, 4) is not None
        return (
            "memory-efficient" + ("" if always else " where the keys are a multiple of 4, else unfused"),
            always,
            advice,
        )
    if not is_half:
        return (
            "memory-efficient where the queries are a multiple of 16 and from 256 tokens, else unfused",
            False,
            advice,
        )
    always = exact_quotient(queries, 8) is not None
    kernel = "memory-efficient" + ("" if always else " where the queries are a multiple of 8, else unfused")
    return f"{kernel}; cuDNN on sm 90", always, advice


def _head_size(node: ir.Node) -> int:
    """That of the values, unless that of the keys is the one that rules kernels out."""
    result, heads = node.outputs[0], attribute(node, "num_heads") or attribute(node, "q_num_heads")
    if facts.rank(result) == 4:
        return facts.width(result)
    widths = attribute(node, "qkv_hidden_sizes") or [facts.width(result)]
    return max((width // heads for width in widths), key=lambda size: (size % HEAD_MULTIPLE != 0, size))
