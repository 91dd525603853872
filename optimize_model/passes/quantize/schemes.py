"""Weight formats as data, which of them a target runs, and which a weight gets when nothing was measured."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple, cast

import onnx_ir as ir

from ...errors import OptionError
from ...graph.opsets import BLOCKED_OPSET
from ...graph.program import Program
from ...targets import Target
from ...targets.operators import F32
from ...targets.operators.integers import EIGHT_BITS

Activations = Literal["batch", "token", "block", "static", "float"]
# An encoder multiplies many rows at once, a decoder also one in each step, and that of an encoder-decoder only one.
# One that speculates checks several guesses at once, and each must come out as it would alone.
Rows = Literal["many", "both", "one", "guesses"]

_NAME = re.compile(r"int([48])-(?:(batch|token|float)|block(16|32|64|128|256))(-asymmetric)?(?:-rotated(16|32|64))?")
_RANGES = {"batch": "one range for each batch", "token": "per-token ranges", "static": "static ranges"}
# Of a product with many rows, relative to float32, on a CPU with VNNI.
_CHANNEL_TIME = 0.3
_BLOCK_TIMES = {
    8: {256: 0.55, 128: 0.6, 64: 0.7, 32: 0.77, 16: 0.83},
    4: {256: 0.45, 128: 0.5, 64: 0.6, 32: 0.75, 16: 1.0},
}


@dataclass(frozen=True)
class Scheme:
    """`rounding` rounds to it, `packing` stores it and `products` multiplies by it. JSON holds its `name`."""

    bits: int
    activations: Activations
    """Which activations share a range. `static` ranges come from calibration, and `float` ones are not rounded."""
    block: int | None = None
    """How many weights of an output channel share a scale; None for all of them."""
    symmetric: bool = True
    """Otherwise each scale has a zero point."""
    rotation: int | None = None
    """How many neighbouring inputs a Hadamard matrix mixes before they and their weights are rounded."""

    def __post_init__(self) -> None:
        assert (self.activations == "block") == bool(self.block)

    @classmethod
    def parse(cls, name: str) -> Scheme:
        """Of those that need no calibration."""
        if match := _NAME.fullmatch(name):
            bits, activations, block, asymmetric, rotation = match.groups()
            size, mixed = (int(number) if number else None for number in (block, rotation))
            scheme = cls(int(bits), cast(Activations, activations or "block"), size, not asymmetric, mixed)
            if (block or scheme.bits == 8) and (scheme.symmetric or not scheme.may_saturate):
                return scheme
        raise OptionError(f"unknown scheme {name!r}; give one like int8-token, int8-block32 or int4-block32-asymmetric")

    @property
    def name(self) -> str:
        options = ("" if self.symmetric else "-asymmetric") + (f"-rotated{self.rotation}" if self.rotation else "")
        return f"int{self.bits}-{self.activations}{self.block or ''}{options}"

    @property
    def may_saturate(self) -> bool:
        """Whether unsigned activations meet signed weights, whose products x86 without VNNI adds in 16 bits."""
        return self.activations in _RANGES

    @property
    def time(self) -> float:
        """Without the passes over its input, which `rotation` is one of."""
        if self.block:
            return _BLOCK_TIMES[self.bits][self.block]
        return 1 if self.activations == "float" else _CHANNEL_TIME

    @property
    def bytes_a_weight(self) -> float:
        return self.bits / 8 + ((2 + (not self.symmetric) * self.bits / 8) / self.block if self.block else 0)

    def __str__(self) -> str:
        if self.block:
            text = f"in {'' if self.symmetric else 'asymmetric '}blocks of {self.block}"
        else:
            text = f"per-channel with {_RANGES[self.activations]}" if self.may_saturate else "for storage only"
        return f"int{self.bits} {text}{' after a rotation' if self.rotation else ''}"


PER_BATCH = Scheme(8, "batch")
PER_TOKEN = Scheme(8, "token")
ROTATED = Scheme(8, "token", rotation=32)
STATIC = Scheme(8, "static")
WEIGHTS_ONLY = Scheme(8, "float")
ROWS = Scheme(8, "float", symmetric=False)
BLOCKS_8 = {block: Scheme(8, "block", block) for block in (128, 64, 32, 16)}
BLOCKS_4 = {block: Scheme(4, "block", block) for block in (128, 64, 32, 16)}
USUAL_BLOCK = 32  # the one size that CUDA's fast GEMM and WebGPU's fast kernels both take


class Ladder(NamedTuple):
    """The schemes worth trying without calibration, from the fastest to the most accurate."""

    rungs: list[Scheme]
    usual: Scheme
    """Safe on any input. Those before it need a measurement that shows them harmless."""


def _per_channel(rows: Rows) -> list[Scheme]:
    return [PER_TOKEN] if rows == "guesses" else [PER_BATCH, PER_TOKEN]


def ladder(target: Target, bits: int, rows: Rows) -> Ladder:
    channels, blocks = [*_per_channel(rows), ROTATED], [BLOCKS_8[USUAL_BLOCK], BLOCKS_8[16]]
    if target.on_gpu:
        channels, blocks = [], blocks[:1]
    elif target.in_browser:  # In WebAssembly, integers are slower than floats for one row, and blocks always.
        channels, blocks = channels if rows == "many" else [], [WEIGHTS_ONLY]
    if bits == 4:
        return Ladder([BLOCKS_4[USUAL_BLOCK], *blocks], BLOCKS_4[USUAL_BLOCK])
    # One row is bound by reading the weights, so there blocks cost no time.
    return Ladder([*channels, *blocks], ROTATED if channels and rows != "one" else blocks[0])


def runs(program: Program, scheme: Scheme, dtype: ir.DataType, *, is_rearranged: bool = False) -> bool:
    """For a product in `dtype`. A weight `is_rearranged` if it is a table too, or is packed with another at load."""
    target = program.target
    if scheme.activations == "float":
        return True
    if not scheme.block:
        return dtype == F32 and not target.on_gpu
    if not (target.is_tuned_for_cpu and dtype == F32) and scheme != Scheme(scheme.bits, "block", USUAL_BLOCK):
        return False
    if target.standard_only:  # Gather and Concat do not take the standard's int4 type.
        return program.ceiling >= BLOCKED_OPSET and not (scheme.bits == 4 and (is_rearranged or not scheme.symmetric))
    return scheme.bits == 4 or target.computes(EIGHT_BITS)


def product_schemes(
    program: Program, dtype: ir.DataType, bits: int, rows: Rows, *, is_rearranged: bool
) -> list[Scheme]:
    """What calibration chooses among, with `bits` or more."""
    schemes = (*(BLOCKS_4.values() if bits == 4 else ()), *BLOCKS_8.values(), *_per_channel(rows))
    schemes += (WEIGHTS_ONLY,) if program.target.in_browser else ()
    return [scheme for scheme in schemes if runs(program, scheme, dtype, is_rearranged=is_rearranged)]


def table_schemes(program: Program, bits: int) -> list[Scheme]:
    has_four_bits = bits == 4 and not program.target.standard_only
    return [*([BLOCKS_4[USUAL_BLOCK]] if has_four_bits else ()), BLOCKS_8[USUAL_BLOCK]]
