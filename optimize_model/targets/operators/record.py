"""All that is known about one fused operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ...graph.infer.call import ShapeRule
from ..releases import OLDEST, Version
from .expansion import ExpansionBuilder

Types = tuple[ir.DataType, ...]

F32, F16, BF16, F64 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE
INT8, UINT8, INT32 = ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT32
F32_F16: Types = (F32, F16)
UP_TO_F32: Types = (F32, F16, BF16)
FLOATS: Types = (F32, F16, BF16, F64)


@dataclass(frozen=True)
class Form:
    """Inputs or attributes that came later than their operator, or were mended later."""

    title: str
    holds: Callable[[ir.Node], object]
    since: Version = OLDEST
    """The first release from which all compute it rightly."""
    silent: bool = False
    """Whether some earlier release runs it, and gives wrong numbers."""
    cuda_since: Version = OLDEST
    on_web: bool = True
    """Whether both WebGPU providers of onnxruntime-web compute it."""


@dataclass(frozen=True, kw_only=True)
class Operator:
    name: str
    """As rules spell it: `Attention` is standard, and `ms.Attention` is in `com.microsoft`."""
    cpu: Types = ()
    """The types that the provider loads. The CPU runs a float16 node that has no kernel in float32."""
    cuda: Types = ()
    web: Types = ()
    since: Version = OLDEST
    cuda_since: Version = OLDEST
    forms: tuple[Form, ...] = ()
    typed_by: int = 0
    """The input that has one of these types."""
    shape: ShapeRule | None = None
    """None where `graph/infer` has the rule."""
    limits: Callable[[ir.Node], None] | None = None
    """Raises `Refusal` for sizes that the kernel does not take."""
    expansion: Callable[[ExpansionBuilder], Sequence[ir.Value] | None] | None = None
    """The same in operators that the CPU runs, for verification without a GPU. It shares no code with the fusion."""
    attention_bias: int | None = None
    """The input that takes an additive mask."""
    float32_inputs: tuple[int, ...] = ()
    """The inputs that are float32 whatever the data is."""
