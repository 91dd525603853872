"""The passes, in the order that their dependencies allow."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from ..config import EVERYTHING, Config
from ..fusions import (
    activations,
    attention,
    experts,
    group_norm,
    norms,
    plain_norms,
    projections,
    recurrences,
    rms_norm,
    rotary,
    snake,
)
from ..fusions.attention.census import ATTENTION_BLOCKS
from ..fusions.census import take_census
from ..fusions.contrib import biases, embedding, integers, skip_norm
from ..fusions.contrib import gemm_fast_gelu as gemm
from ..fusions.cuda import diffusion, gated_norm, packed_heads
from ..graph.driver import rewrite
from ..graph.finish import start_afresh
from ..graph.program import Program
from ..graph.rule import RuleSet
from ..models.signature import Kind, Signature
from ..targets import CPU, Target, kernels
from .actions import Actions
from .convolutions import lifting, pointwise, segments, transposed_1d, upsampling, winograd, winograd_1d
from .interface import input_types
from .lower import activations as activation_kernels
from .lower import attention as attention_kernels
from .lower import channels_last, host_copies, load_time, prepacking, qordered, uploads
from .lower import experts as expert_kernels
from .lower import recurrences as recurrence_kernels
from .lower import rotary as rotary_kernels
from .lower.attention import packing
from .prune import neurons, packing_mode, padding, ragged, rows, unmasked
from .quantize.casts import widen_weights
from .quantize.tying import tie_embeddings
from .simplify import CANONICAL, FINAL, indexing, products

# These give the readers one spelling. They stop after attention, so that the last pass may undo them.
PREPARATION = RuleSet(indexing.rules, products.rules)
# Fixed forms, which the readers of attention then see as one node.
NORMS_AND_ACTIVATIONS = RuleSet(norms.rules, group_norm.rules, activations.rules, rotary.rules)
ATTENTION = RuleSet(PREPARATION, projections.rules, attention.rules)
# What the report counts.
BLOCK_KINDS = (ATTENTION_BLOCKS, experts.EXPERT_BLOCKS, recurrences.RECURRENCES, recurrences.SHORT_CONVOLUTIONS)
# Work that nobody reads.
SAVINGS = rows.rules
# These follow quantization, which reads plain convolutions.
VOCODERS = RuleSet(snake.rules, norms.instance_rules, transposed_1d.rules, segments.rules)
WINOGRAD = RuleSet(winograd.after_resize, upsampling.rules, winograd.rules, winograd_1d.rules)
RAGGED = RuleSet(padding.rules, ragged.rules)
# Each `core.` operator has a required rule here, which refuses what the target cannot run.
LOWERING = RuleSet(
    attention_kernels.rules,
    rotary_kernels.rules,
    activation_kernels.rules,
    expert_kernels.rules,
    recurrence_kernels.rules,
    channels_last.lowering,
)
# Fusions that only ONNX Runtime's own operators offer.
RUNTIME_FUSIONS = RuleSet(embedding.rules, skip_norm.rules, biases.rules)
# CUDA's own, which take what those have left.
CUDA_FUSIONS = RuleSet(diffusion.rules, gated_norm.rules, packed_heads.rules)


@dataclass(frozen=True)
class Pass:
    name: str | None  # what `--disable` takes; None where no model would be valid without the pass
    title: str  # shown as progress
    rules: RuleSet | None = None  # run together with the canonical rules, which tidy up after them
    action: Callable[[Program], None] | None = None  # for a change to the whole model; runs before the rules
    when: bool = True
    applies: RuleSet | None = None  # the rules that the action runs by itself
    guards: bool = False  # it makes the other rewrites safe, so the search for a faulty one keeps it


# The names that `--enable` takes, and where each is off without it.
OPT_IN = {
    "batch-turns": "in a folder for GenAI, which never asks for one",
    "experts": "on the CPU for large experts in floats, if the graph computes only the chosen ones",
    "linear-as-conv": "for text",
    "lift-conv": "for all models",
    "skip-full-mask": "for all models",
    "skip-layer-norm": "beside int8 MatMuls, and for the frames of audio and the pixels of images",
    "window-buffers": "except under --kv-cache",
}


def passes(target: Target, actions: Actions) -> list[Pass]:
    """Every pass, also those that the options or the target rule out."""
    config = actions.config
    by_sequence = target.has_flash_without_mask and config.remove_padding and not config.float16
    by_gather = target.data_dependent_sizes_are_cheap and not by_sequence
    packed = config.remove_padding and target.has("ms.RemovePadding")
    nhwc = target.has("ms.NhwcConv")
    winograd_runs = target.lacks_winograd and "winograd" not in config.disable
    branches_on_mask = target.has_flash_without_mask and "skip-full-mask" in config.enable
    lifts = target.has_blocked_layout and "lift-conv" in config.enable
    plain = target.skip_norms_are_slow and "skip-layer-norm" in config.disable and EVERYTHING not in config.disable
    shrinks_buffers = config.genai and bool(config.kv_cache or "window-buffers" in config.enable)
    return [
        Pass(None, "reading", action=_disable_everything, when=EVERYTHING in config.disable),
        Pass("dynamic-axes", "making the axes dynamic", action=actions.free_axes, when=config.dynamic_axes),
        Pass(None, "inferring shapes", action=recurrences.expect_longer_inputs),
        Pass(None, "inferring shapes", action=rewrite),  # so that the rules start with all the facts
        Pass(None, "inferring shapes", action=kernels.note_whether_it_loads),
        Pass("simplify", "simplifying", PREPARATION),
        Pass("norms-and-activations", "fusing norms and activations", NORMS_AND_ACTIVATIONS),
        Pass("fuse-recurrences", "fusing recurrences", recurrences.rules),
        Pass("gelu-approximation", "approximating GELU", activations.approximation, when=config.gelu_approximation),
        Pass("qordered", "fusing int8 layers", None, qordered.fuse_qordered, config.qordered, qordered.layers),
        Pass(None, "finding routers", action=partial(experts.find_routers, quantizes=bool(config.quantize))),
        Pass("fuse-experts", "fusing experts", experts.rules),
        Pass("fuse-attention", "fusing attention", ATTENTION),
        Pass(None, "fusing attention", action=actions.mention_unrelated_axes, when=not config.dynamic_axes),
        Pass("last-token-logits", "keeping the last logits", None, actions.keep_last_logits, config.last_token_logits),
        Pass(None, "counting the blocks", action=partial(take_census, kinds=BLOCK_KINDS)),
        Pass("savings", "removing unread work", SAVINGS),
        Pass("padding", "removing unread padding", padding.rules, actions.plan_packing, when=by_gather),
        Pass("padding", "removing unread padding", RAGGED, actions.plan_packing, when=by_sequence),
        Pass(
            "float16",
            "converting to float16",
            RuleSet(),
            partial(actions.to_float16, lowering=RuleSet(LOWERING, rms_norm.rules)),
            when=config.float16,
        ),
        Pass("padding", "removing unread padding", packing_mode.rules, packing_mode.plan, when=packed),
        Pass(None, "preparing for generation", RuleSet(), actions.prepare_generation, config.genai),
        Pass(None, f"lowering for {target}", LOWERING),
        Pass("channels-last", "converting to NHWC", None, channels_last.keep_channels_last, nhwc, channels_last.rules),
        Pass(None, "quantizing", action=widen_weights, when=bool(config.quantize)),
        Pass("tie-embeddings", "tying embeddings", action=tie_embeddings, when=bool(config.quantize)),
        Pass(None, "quantizing", action=actions.keep_float, when=bool(config.quantize)),
        Pass(neurons.NAME, "dropping neurons", RuleSet(), actions.drop_neurons, actions.narrowings is not None),
        # Before the next fusions, which would take the embedding table and the biases as floats.
        Pass("quantize", "quantizing", action=actions.quantize, when=bool(config.quantize)),
        # After quantizing, whose calibration needs every token.
        Pass("pack-projections", "packing projections", packing.rules, when=config.genai),
        Pass("last-real-token", "keeping the last logits", None, actions.keep_last_real_token, config.genai),
        Pass("kv-buffers", "shrinking the KV buffers", RuleSet(), actions.shrink_kv_buffers, shrinks_buffers),
        # Two switches that other passes read: attention's lowering, and kv-buffers.
        Pass("batch-turns", "taking a second turn in a batch, which needs ONNX Runtime 1.32", when=False),
        Pass("window-buffers", "keeping only a sliding window in its KV buffer", when=False),
        Pass(
            "integer-fusions",
            "fusing around int8 MatMuls",
            action=integers.fuse_around_integers,
            applies=integers.rules,
            when=target.has_integer_products,
        ),
        # Before the biases go into the operators after them.
        Pass(
            "linear-as-conv", "writing linear layers as convolutions", pointwise.rules, when=target.has_blocked_layout
        ),
        Pass("skip-full-mask", "branching on the mask", unmasked.rules, when=branches_on_mask),
        Pass("contrib-fusions", "fusing residuals and biases", RUNTIME_FUSIONS),
        Pass(None, "keeping the norms plain", plain_norms.rules, when=plain),
        Pass("cuda-fusions", "fusing for CUDA", CUDA_FUSIONS, when=target.on_gpu),
        Pass("vocoders", "rearranging 1-D convolutions", VOCODERS, when=target.has_blocked_layout),
        Pass("winograd", "transforming convolutions", WINOGRAD, actions.assume_usual_sides, target.lacks_winograd),
        Pass("upsample-conv", "convolving before upsampling", upsampling.rules, when=not winograd_runs),
        Pass("lift-conv", "making 1-D convolutions 2-D", lifting.rules, when=lifts),
        Pass("input-int32", "making inputs int32", action=input_types.narrow_inputs, when=config.input_int32),
        # A scale that goes into a layer's weights leaves that layer's bias next to the Skip operator.
        Pass("tidy", "tidying", RuleSet(FINAL, skip_norm.rules)),
        Pass(None, f"lowering for {target}", action=partial(rewrite, rules=rms_norm.rules)),
        Pass("tidy", "tidying", FINAL, start_afresh),  # again, so that optimizing the output changes nothing
        Pass(
            "shared-rows",
            "broadcasting single-row inputs",
            action=actions.keep_shared_rows,
            when=not config.genai,
            guards=True,
        ),
        Pass(
            "load-time-fusions",
            "avoiding faulty load-time fusions",
            None,
            load_time.avoid_faulty_fusions,
            applies=load_time.rules,
            guards=True,
        ),
        Pass(
            "host-copies", "avoiding host copies", None, host_copies.avoid_host_copies, target.on_gpu, host_copies.rules
        ),
        Pass(
            "gemm-fast-gelu", "fusing GemmFastGelu", None, gemm.fuse_gemm_fast_gelu, config.gemm_fast_gelu, gemm.rules
        ),
        Pass(None, "checking kernels", action=partial(rewrite, rules=prepacking.rules)),
        Pass(
            "own-buffers",
            "separating uploads",
            action=uploads.give_uploads_own_buffers,
            when=target.in_browser,
            guards=True,
        ),
        Pass(None, "checking kernels", action=kernels.check_kernels),
    ]


def _disable_everything(program: Program) -> None:
    program.disabled |= frozenset(optional_names())


def cpu_table() -> list[Pass]:
    """With the default options. Every table has the same rows."""
    return passes(CPU, Actions(Config(), Signature(Kind.OTHER, (), ())))


def _names(stages: Iterable[Pass]) -> dict[str, str]:
    """Of the rules that share a name, the first speaks for all."""
    stages, named = list(stages), dict[str, str]()
    for rule in RuleSet(CANONICAL, *(rules for stage in stages for rules in (stage.rules, stage.applies) if rules)):
        if not rule.required:
            named.setdefault(rule.name, rule.reason)
    for stage in stages:
        if stage.name:
            named.setdefault(stage.name, f"The whole pass of {stage.title}.")
    return named


def optional_names() -> dict[str, str]:
    """Every rule and pass that `--disable` accepts, with its line for `--list-passes`."""
    named = {EVERYTHING: "Every other name, so that the nodes stay as they are."} | _names(cpu_table())
    return named | {name: f"{named[name]} Without --enable it is off {where}." for name, where in OPT_IN.items()}


def up_to_quantizing(table: Iterable[Pass]) -> list[Pass]:
    return list(takewhile(lambda stage: stage.name != "quantize", table))


def names_after_quantizing() -> set[str]:
    """Those that change nothing that calibration sees. Lowering reads `pack-projections` too."""
    return _names(cpu_table()).keys() - _names(up_to_quantizing(cpu_table())).keys() - {"pack-projections"}
