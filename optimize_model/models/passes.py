"""The passes, in the order that their dependencies allow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from ..fusions import activations, biases, embedding, group_norm, norms, skip_norm, upsampling
from ..graph.builder import Builder
from ..graph.driver import rewrite
from ..graph.nodes import CORE, op
from ..graph.program import Program
from ..graph.rule import Rule, RuleSet
from ..rules import CANONICAL, FINAL
from ..targets import activations as activation_kernels
from ..targets import channels_last, diffusion, kernels
from .options import FusionOptions
from .signature import Signature

# Fixed forms, which the readers of attention then see as one node.
NORMS_AND_ACTIVATIONS = RuleSet(norms.rules, group_norm.rules, activations.rules)
ATTENTION = RuleSet()
# Work that nobody reads, and cheaper ways to the same numbers.
SAVINGS = RuleSet(upsampling.rules)
# Each `core.` operator has a required rule here, which refuses what the target cannot run.
LOWERING = RuleSet(activation_kernels.rules, channels_last.lowering)
# Fusions that only ONNX Runtime's own operators offer.
RUNTIME_FUSIONS = RuleSet(embedding.rules, skip_norm.rules, biases.rules)
# CUDA's own, which take what those have left.
CUDA_FUSIONS = RuleSet(diffusion.rules)


@dataclass(frozen=True)
class Pass:
    title: str  # shown as progress
    rules: RuleSet | None = None  # run together with the canonical rules, which tidy up after them
    action: Callable[[Program], None] | None = None  # for a change to the whole model; runs before the rules

    def run(self, program: Program) -> None:
        if self.action:
            self.action(program)
        if self.rules is not None:
            rewrite(program, RuleSet(CANONICAL, self.rules), _admit)


def _admit(g: Builder, node: ir.Node) -> None:
    """A neutral description is written only if the target can lower it."""
    if node.domain == CORE:
        for rule in LOWERING:
            if rule.required and op(node) in rule.ops:
                rule.rewrite(g, node)


def passes(options: FusionOptions, target: str, signature: Signature) -> list[Pass]:
    # Order: dynamic axes; simplify; norms; attention; savings; float16; lowering; runtime fusions; quantize; tidy.
    stages = [Pass("simplifying", RuleSet())]
    stages.append(Pass("fusing norms and activations", NORMS_AND_ACTIVATIONS))
    if options.gelu_approximation:
        stages.append(Pass("approximating GELU", activations.approximation))
    stages.append(Pass("fusing attention", ATTENTION))
    stages.append(Pass("removing unread work", SAVINGS))
    stages.append(Pass(f"lowering for {target}", LOWERING))
    if target == "cuda":
        stages.append(Pass("putting channels last", action=channels_last.keep_channels_last))
    stages.append(Pass("fusing residuals and biases", RUNTIME_FUSIONS))
    if target == "cuda":
        stages.append(Pass("fusing for CUDA", CUDA_FUSIONS))
    stages.append(Pass("tidying", FINAL))
    stages.append(Pass("checking kernels", action=kernels.check_kernels))
    return stages


def all_rules() -> list[Rule]:
    """Every rule that `--disable` accepts, once for each name."""
    every = RuleSet(CANONICAL, NORMS_AND_ACTIVATIONS, ATTENTION, SAVINGS, LOWERING, RUNTIME_FUSIONS, FINAL)
    every = RuleSet(every, channels_last.rules, CUDA_FUSIONS)
    return list({rule.name: rule for rule in every if not rule.required}.values())
