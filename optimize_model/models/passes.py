"""The passes, in the order that their dependencies allow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from ..fusions import (
    activations,
    attention,
    biases,
    diffusion,
    embedding,
    gemm_fast_gelu,
    group_norm,
    norms,
    packed_heads,
    packing_mode,
    padding,
    projections,
    qordered,
    ragged,
    rotary,
    rows,
    skip_norm,
    upsampling,
)
from ..fusions.attention.census import take_census
from ..graph.builder import Builder
from ..graph.driver import rewrite
from ..graph.facts import HALF_TYPES
from ..graph.nodes import CORE, op
from ..graph.program import Program
from ..graph.rule import Rule, RuleSet
from ..rules import CANONICAL, FINAL, indexing, products
from ..targets import activations as activation_kernels
from ..targets import attention as attention_kernels
from ..targets import channels_last, dynamic_axes, float16, input_types, kernels, quantize, quantized_fusions
from ..targets import rotary as rotary_kernels
from ..targets.ranges import Sampler
from .options import FusionOptions
from .signature import Axis, Kind, Role, Signature

# These give the readers one spelling. They stop after attention, so that the last pass may undo them.
PREPARATION = RuleSet(indexing.rules, products.rules)
# Fixed forms, which the readers of attention then see as one node.
NORMS_AND_ACTIVATIONS = RuleSet(norms.rules, group_norm.rules, activations.rules, rotary.rules)
ATTENTION = RuleSet(PREPARATION, projections.rules, attention.rules)
# Work that nobody reads, and cheaper ways to the same numbers.
SAVINGS = RuleSet(rows.rules, upsampling.rules)
# Each `core.` operator has a required rule here, which refuses what the target cannot run.
LOWERING = RuleSet(attention_kernels.rules, rotary_kernels.rules, activation_kernels.rules, channels_last.lowering)
# Fusions that only ONNX Runtime's own operators offer.
RUNTIME_FUSIONS = RuleSet(embedding.rules, skip_norm.rules, biases.rules)
# CUDA's own, which take what those have left.
CUDA_FUSIONS = RuleSet(diffusion.rules, packed_heads.rules)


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


def passes(
    options: FusionOptions, target: str, signature: Signature, sampler: Sampler | None = None, caution: int = 0
) -> list[Pass]:
    # Order: dynamic axes; simplify; norms; attention; savings; float16; lowering; quantize; runtime fusions; tidy.
    stages = [Pass("simplifying", PREPARATION)]
    if options.dynamic_axes:
        stages.insert(0, Pass("freeing the axes", action=partial(dynamic_axes.free_axes, axes=_fixed_axes(signature))))
    stages.append(Pass("fusing norms and activations", NORMS_AND_ACTIVATIONS))
    if options.gelu_approximation:
        stages.append(Pass("approximating GELU", activations.approximation))
    if options.qordered:
        stages.append(Pass("fusing int8 layers", action=qordered.fuse_qordered))
    stages.append(Pass("fusing attention", ATTENTION))
    if options.last_token_logits:
        vocabularies = [spec.limit for spec in signature.with_role(Role.IDS)]
        cut = partial(rows.keep_last_logits, causal=signature.causal, vocabularies=vocabularies)
        stages.append(Pass("keeping the last logits", action=cut))
    stages.append(Pass("removing unread work", SAVINGS, take_census))
    if target != "cuda":  # there, a size that depends on the data makes the host wait for the GPU
        plan = partial(padding.plan_packing, zero_outputs=options.remove_padding)
        by_sequence = target == "cpu" and options.remove_padding and not (options.float16 or options.float16_io)
        packing = RuleSet(padding.rules, ragged.rules) if by_sequence else padding.rules
        stages.append(Pass("removing unread padding", packing, plan))
    if options.float16 or options.float16_io:
        caches, is_half = signature.presents if options.float16_io else None, signature.precision in HALF_TYPES
        convert = partial(float16.to_float16, lowering=LOWERING, sampler=sampler, caches=caches, is_half=is_half)
        stages.append(Pass("converting to float16", RuleSet(), partial(convert, caution=caution)))
    if target == "cuda" and options.remove_padding:
        stages.append(Pass("removing padding", packing_mode.rules, packing_mode.plan))
    stages.append(Pass(f"lowering for {target}", LOWERING))
    if target == "cuda":
        stages.append(Pass("putting channels last", action=channels_last.keep_channels_last))
    if options.quantize:  # before the next fusions, which would take the embedding table and the biases as floats
        ids = [spec.name for spec in signature.with_role(Role.IDS)]
        causal = signature.causal and signature.kind not in (Kind.IMAGE, Kind.LATENT, Kind.AUDIO)
        stages.append(Pass("quantizing", action=partial(quantize.quantize, causal=causal, ids=ids)))
    if target == "cpu":
        stages.append(Pass("fusing around integer products", action=quantized_fusions.fuse_around_integers))
    stages.append(Pass("fusing residuals and biases", RUNTIME_FUSIONS))
    if target == "cuda":
        stages.append(Pass("fusing for CUDA", CUDA_FUSIONS))
    if options.input_int32:
        stages.append(Pass("narrowing the inputs", action=input_types.narrow_inputs))
    # A scale that goes into a layer's weights leaves that layer's bias next to the Skip operator.
    stages.append(Pass("tidying", RuleSet(FINAL, skip_norm.rules)))
    if options.gemm_fast_gelu:
        stages.append(Pass("fusing GemmFastGelu", action=gemm_fast_gelu.fuse_gemm_fast_gelu))
    stages.append(Pass("checking kernels", action=kernels.check_kernels))
    return stages


def _fixed_axes(signature: Signature) -> dict[str, dict[int, str]]:
    """The batch and sequence axes to free. A cache or a single token says nothing about other lengths."""
    names = {Axis.BATCH: dynamic_axes.BATCH}
    if not any(Axis.PAST in spec.axes for spec in signature.inputs):
        names |= dict.fromkeys((Axis.LENGTH, Axis.TOTAL), dynamic_axes.LENGTH)
    fixed = [
        (spec.name, index, names[axis], size)
        for spec in signature.inputs
        for index, (axis, size) in enumerate(zip(spec.axes, spec.shape))
        if axis in names and isinstance(size, int)
    ]
    axes: dict[str, dict[int, str]] = {}
    for input_name, index, name, size in fixed:
        # A smaller axis of the same meaning is one that broadcasts.
        if size == max(other[3] for other in fixed if other[2] == name) and (size > 1 or name == dynamic_axes.BATCH):
            axes.setdefault(input_name, {})[index] = name
    return axes


def all_rules() -> list[Rule]:
    """Every rule that `--disable` accepts, once for each name."""
    every = RuleSet(CANONICAL, NORMS_AND_ACTIVATIONS, ATTENTION, SAVINGS, LOWERING, RUNTIME_FUSIONS, FINAL)
    every = RuleSet(every, padding.rules, channels_last.rules, CUDA_FUSIONS, qordered.layers)
    every = RuleSet(every, quantized_fusions.rules, ragged.rules)
    return list({rule.name: rule for rule in every if not rule.required}.values())
