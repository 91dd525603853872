"""What the user may choose about the rewriting."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class FusionOptions:
    """The defaults keep the model's interface and results. Each field is the command's flag of the same name."""

    disable: Collection[str] = ()
    """Names of rules and fusions to turn off, as `--list-passes` prints them."""
    opset: int | None = None
    """The highest opset that the output may rise to."""

    # These change results, the interface, or the inputs that the model takes.
    float16: bool = False
    float16_io: bool = False
    quantize: Literal["int8", "int4"] | None = None
    gelu_approximation: bool = False
    remove_padding: bool = False
    assume_right_padding: bool = False
    last_token_logits: bool = False
    input_int32: bool = False
    dynamic_axes: bool = False
    qordered: bool = False
    gemm_fast_gelu: bool = False
    genai: bool = False
    context_length: int | None = None
    """With `genai`: the most tokens that a text may have."""
