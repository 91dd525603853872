"""The symmetric integer forms that calibration chooses among, and which of them a target runs."""

from dataclasses import dataclass

import onnx_ir as ir

from ...graph.opsets import BLOCKED_OPSET
from ...graph.program import Program
from ...targets.operators import F32
from ...targets.operators.integers import EIGHT_BITS


@dataclass(frozen=True)
class Form:
    bits: int
    block: int | None
    """How many weights of an output channel share a scale; None for all of them."""
    time: float
    """Of its products in prefill, relative to float32, on a CPU with VNNI."""
    per_token: bool = False
    """Each row of activations gets its own range."""
    static: bool = False
    """The ranges of the activations come from calibration."""

    @property
    def bytes_a_weight(self) -> float:
        return self.bits / 8 + (2 / self.block if self.block else 0)

    def __str__(self) -> str:
        if self.block:
            return f"int{self.bits} in blocks of {self.block}"
        return (
            f"int8 per-channel with {'static' if self.static else 'per-token' if self.per_token else 'dynamic'} ranges"
        )


PER_TENSOR = Form(8, None, 0.3)
PER_TOKEN = Form(8, None, 0.3, per_token=True)
CONVOLUTION = Form(8, None, 0.3, static=True)
BLOCKS_8 = {block: Form(8, block, time) for block, time in {128: 0.6, 64: 0.7, 32: 0.77, 16: 0.83}.items()}
BLOCKS_4 = {block: Form(4, block, time) for block, time in {128: 0.5, 64: 0.6, 32: 0.75, 16: 1.0}.items()}
USUAL_BLOCK = 32  # the one size that CUDA's fast GEMM and WebGPU's fast kernels both take


def has_blocks(program: Program, bits: int) -> bool:
    if program.target.standard_only:
        return program.ceiling >= BLOCKED_OPSET
    return bits == 4 or program.target.computes(EIGHT_BITS)


def product_forms(program: Program, dtype: ir.DataType, bits: int, *, is_rearranged: bool) -> list[Form]:
    """With `bits` or more. A weight `is_rearranged` if it is a table too, or is packed with another at load."""
    target = program.target
    every_size = target.is_tuned_for_cpu and dtype == F32
    forms = [
        form
        for form in (*(BLOCKS_4.values() if has_four_bits(program, bits, is_rearranged) else ()), *BLOCKS_8.values())
        if has_blocks(program, form.bits) and (every_size or form.block == USUAL_BLOCK)
    ]
    # A browser runs integer products in WebAssembly alone, and 4-bit blocks on WebGPU too.
    has_integers = every_size or (target.in_browser and dtype == F32 and bits == 8)
    return [*forms, PER_TENSOR, PER_TOKEN] if has_integers else forms


def table_forms(program: Program, bits: int) -> list[Form]:
    return [*([BLOCKS_4[USUAL_BLOCK]] if has_four_bits(program, bits, True) else ()), BLOCKS_8[USUAL_BLOCK]]


def has_four_bits(program: Program, bits: int, is_rearranged: bool) -> bool:
    """Gather and Concat do not take the standard's int4 type."""
    return bits == 4 and not (is_rearranged and program.target.standard_only)
