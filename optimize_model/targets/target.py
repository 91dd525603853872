"""Where a model will run. Code outside `targets/` asks a target questions, and never compares its name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..errors import OptionError
from .operators import OPERATORS
from .operators.attention_forms import INT8_CACHE
from .operators.record import Form, Operator, Types
from .releases import NEWEST, NEWEST_WEB, OLDEST, Version, gate, limits

PROVIDERS = ("cpu", "cuda", "onnx", "web")
_NEWEST_WEB_OPSET = 21  # one of the WebGPU providers registers no kernel for later ones


@dataclass(frozen=True)
class Target:
    provider: str
    version: Version = NEWEST
    """Of ONNX Runtime."""

    def __post_init__(self) -> None:
        if self.provider not in PROVIDERS:
            raise OptionError(f"unknown target {self.provider!r}; give one of {', '.join(PROVIDERS)}")
        if self.version < OLDEST:
            raise OptionError(f"cannot write for ONNX Runtime {self.version}; give --runtime {OLDEST} or later")

    @classmethod
    def chosen(cls, provider: str, runtime: str | None, installed: Callable[[], Version | None]) -> Target:
        """Without a version, it is the installed one; for the web, whose runtime comes from npm, the newest there."""
        if runtime is not None:
            return cls(provider, Version.parse(runtime))
        if cls(provider).provider == "web":
            return cls(provider, NEWEST_WEB)
        return cls(provider, max(installed() or NEWEST, OLDEST))

    def __str__(self) -> str:
        return self.provider

    def types(self, name: str) -> Types:
        """The types that the provider has a kernel of this operator for."""
        record = OPERATORS[name]
        return {"cuda": record.cuda, "web": record.web}.get(self.provider, record.cpu)

    def since(self, fact: Operator | Form) -> Version:
        """The first release from which this provider is known to compute it."""
        return max(fact.since, fact.cuda_since) if self.on_gpu else fact.since

    def computes(self, form: Form) -> bool:
        return self.since(form) <= self.version and (form.on_web or not self.in_browser)

    def prefers(self, form: Form) -> bool:
        """For a form that has a substitute: whether also no older runtime would get it wrong unnoticed."""
        return self.computes(form) and (not form.silent or gate(form.since, self.version) is not None)

    @property
    def newest_opset(self) -> int:
        """That an output may rise to."""
        return min(limits(self.version).opset, _NEWEST_WEB_OPSET) if self.in_browser else limits(self.version).opset

    @property
    def in_browser(self) -> bool:
        """Whether the model is for both WebAssembly and WebGPU."""
        return self.provider == "web"

    @property
    def is_tuned_for_cpu(self) -> bool:
        """Whether forms may be chosen by their speed on a CPU. None of them has been timed on a GPU."""
        return not self.on_gpu and not self.in_browser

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
        return self.is_tuned_for_cpu

    @property
    def widens_float16(self) -> bool:
        """Whether most float16 operators are computed in float32, and so gain no speed."""
        return self.provider == "cpu"

    @property
    def skip_norms_are_slow(self) -> bool:
        """The CPU provider vectorizes the plain norms, but not SkipLayerNormalization."""
        return self.provider == "cpu"

    @property
    def repacks_experts(self) -> bool:
        """The CPU provider packs a MatMul's weight once, and those of a float MoE in every run."""
        return self.provider == "cpu"

    @property
    def lacks_winograd(self) -> bool:
        """The CPU provider convolves directly. Other providers and runtimes may have Winograd kernels of their own."""
        return self.provider == "cpu"

    @property
    def has_blocked_layout(self) -> bool:
        """On x86, the CPU provider runs 2-D convolutions on blocks of channels (NCHWc), with its fastest kernels."""
        return self.provider == "cpu"

    @property
    def has_integer_products(self) -> bool:
        """Whether activations can be quantized as the model runs, in products that also add their bias."""
        return self.has("ms.DynamicQuantizeMatMul")

    @property
    def has_int8_kv_cache(self) -> bool:
        return self.provider == "cpu" and self.computes(INT8_CACHE)

    @property
    def has_flash_without_mask(self) -> bool:
        """Whether MultiHeadAttention on the CPU is there, whose flash path takes no mask."""
        return self.provider == "cpu"


CPU = Target("cpu")
