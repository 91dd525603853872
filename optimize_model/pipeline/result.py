"""What one run of the optimizer did."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from ..fusions.attention.census import Blocks
from ..measure.accuracy import Accuracy
from ..measure.sameness import Verification
from ..measure.timing import Timing

SKIPPED = Verification("skipped", "verification was turned off")

# Operators that do the work of several, in any domain.
_FUSED = re.compile(
    "Attention|LayerNorm|RMSNorm|GroupNorm|Gelu|Rotary|Swish|BiasAdd|NhwcConv|Padding$|"
    "QOrdered|QLinearConv|.MatMul|MatMulNBits|BlockQuantized"
)


@dataclass(frozen=True)
class Statistics:
    """A model in figures."""

    operators: dict[str, int]
    """Nodes of each operator type, with those in subgraphs and without constants."""
    size: int
    """Bytes, side files included."""
    opset: int

    @classmethod
    def of(cls, model: ir.Model, size: int) -> Statistics:
        counts = Counter(node.op_type for node in model.graph.all_nodes() if node.op_type != "Constant")
        return cls(dict(sorted(counts.items())), size, model.opset_imports.get("", 0))

    @property
    def nodes(self) -> int:
        return sum(self.operators.values())

    @property
    def fused_operators(self) -> dict[str, int]:
        return {name: count for name, count in self.operators.items() if _FUSED.search(name)}


@dataclass(frozen=True)
class Runtime:
    """Versions of ONNX Runtime."""

    written_for: str
    oldest: str
    """The oldest that runs the result rightly, as all later ones do."""
    reason: str
    """The operator, opset or IR version that sets it."""


@dataclass(kw_only=True)
class Result:
    model_type: str
    """The handler that was chosen: bert, bart, gpt, vae, speech, or other for a model without attention."""
    target: str
    runtime: Runtime
    before: Statistics
    after: Statistics
    attention: Blocks
    shortfalls: list[str]
    """Why the model is not fully optimized."""
    rules: dict[str, int]
    """How often each rule fired."""
    changes: dict[str, str]
    """The flags that changed results or the interface, and how."""
    notes: list[str]
    warnings: list[str]
    verification: Verification = SKIPPED
    timing: Timing | None = None
    accuracy: Accuracy | None = None
    """What a lossy flag cost on `data`."""
    seconds: float = 0.0
    model: onnx.ModelProto | None = field(default=None, repr=False)
    """The optimized model, if it was not asked for as a file."""

    @property
    def fully_optimized(self) -> bool:
        return not self.shortfalls

    @property
    def fused_operators(self) -> dict[str, int]:
        """The count of each fused operator in the optimized model."""
        return self.after.fused_operators
