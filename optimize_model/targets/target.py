"""Where a model will run. Code outside `targets/` asks a target questions, and never compares its name."""

from __future__ import annotations

from dataclasses import dataclass

from ..errors import OptionError
from .operators import OPERATORS
from .operators.record import Types

PROVIDERS = ("cpu", "cuda", "onnx")
NEWEST_RUNTIME = (1, 32)


@dataclass(frozen=True)
class Target:
    provider: str
    version: tuple[int, int] = NEWEST_RUNTIME
    """Of ONNX Runtime."""

    def __post_init__(self) -> None:
        if self.provider not in PROVIDERS:
            raise OptionError(f"unknown target {self.provider!r}; give one of {', '.join(PROVIDERS)}")

    def __str__(self) -> str:
        return self.provider

    def types(self, name: str) -> Types:
        """The types that the provider has a kernel of this operator for."""
        return OPERATORS[name].cuda if self.provider == "cuda" else OPERATORS[name].cpu

    def has(self, name: str) -> bool:
        """Whether the operator may be written, for some type."""
        return not name.startswith("ms.") if self.standard_only else bool(self.types(name))

    @property
    def standard_only(self) -> bool:
        """Whether the model is for any runtime, and so holds none of ONNX Runtime's own operators."""
        return self.provider == "onnx"

    @property
    def on_gpu(self) -> bool:
        return self.provider == "cuda"

    @property
    def data_dependent_sizes_are_cheap(self) -> bool:
        """On a GPU, the host has to wait for each size that depends on the data."""
        return not self.on_gpu

    @property
    def widens_float16(self) -> bool:
        """Whether most float16 operators are computed in float32, and so gain no speed."""
        return self.provider == "cpu"

    @property
    def skip_norms_are_slow(self) -> bool:
        """The CPU provider vectorizes the plain norms, but not SkipLayerNormalization."""
        return self.provider == "cpu"

    @property
    def has_integer_products(self) -> bool:
        """Whether activations can be quantized as the model runs, in products that also add their bias."""
        return self.has("ms.DynamicQuantizeMatMul")

    @property
    def has_flash_without_mask(self) -> bool:
        """Whether MultiHeadAttention on the CPU is there, whose flash path takes no mask."""
        return self.provider == "cpu"


CPU = Target("cpu")
