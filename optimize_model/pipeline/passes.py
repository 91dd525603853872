"""The passes, in the order that their dependencies allow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..fusions import activations, attention, group_norm, norms, plain_norms, projections, rms_norm, rotary, snake
from ..fusions.attention.census import take_census
from ..fusions.contrib import biases, embedding, integers, skip_norm
from ..fusions.contrib import gemm_fast_gelu as gemm
from ..fusions.cuda import diffusion, packed_heads
from ..graph.driver import rewrite
from ..graph.finish import start_afresh
from ..graph.program import EVERYTHING, Program
from ..graph.rule import RuleSet
from ..models.signature import Kind, Signature
from ..options import FusionOptions
from ..passes.convolutions import lifting, pointwise, segments, transposed_1d, upsampling, winograd, winograd_1d
from ..passes.interface import input_types
from ..passes.lower import activations as activation_kernels
from ..passes.lower import attention as attention_kernels
from ..passes.lower import channels_last, host_copies, load_time, prepacking, qordered, uploads
from ..passes.lower import rotary as rotary_kernels
from ..passes.lower.attention import packing
from ..passes.prune import packing_mode, padding, ragged, rows, unmasked
from ..passes.quantize.tying import tie_embeddings
from ..passes.simplify import CANONICAL, FINAL, indexing, products
from ..targets import CPU, Target, kernels
from . import generation
from .actions import Actions

# These give the readers one spelling. They stop after attention, so that the last pass may undo them.
PREPARATION = RuleSet(indexing.rules, products.rules)
# Fixed forms, which the readers of attention then see as one node.
NORMS_AND_ACTIVATIONS = RuleSet(norms.rules, group_norm.rules, activations.rules, rotary.rules)
ATTENTION = RuleSet(PREPARATION, projections.rules, attention.rules)
# Work that nobody reads.
SAVINGS = rows.rules
# These follow quantization, which reads plain convolutions.
VOCODERS = RuleSet(snake.rules, norms.instance_rules, transposed_1d.rules, segments.rules)
WINOGRAD = RuleSet(winograd.after_resize, upsampling.rules, winograd.rules, winograd_1d.rules)
RAGGED = RuleSet(padding.rules, ragged.rules)
# Each `core.` operator has a required rule here, which refuses what the target cannot run.
LOWERING = RuleSet(attention_kernels.rules, rotary_kernels.rules, activation_kernels.rules, channels_last.lowering)
# Fusions that only ONNX Runtime's own operators offer.
RUNTIME_FUSIONS = RuleSet(embedding.rules, skip_norm.rules, biases.rules)
# CUDA's own, which take what those have left.
CUDA_FUSIONS = RuleSet(diffusion.rules, packed_heads.rules)


@dataclass(frozen=True)
class Pass:
    name: str | None  # what `--disable` takes; None where no model would be valid without the pass
    title: str  # shown as progress
    rules: RuleSet | None = None  # run together with the canonical rules, which tidy up after them
    action: Callable[[Program], None] | None = None  # for a change to the whole model; runs before the rules
    when: bool = True
    applies: RuleSet | None = None  # the rules that the action runs by itself


def passes(target: Target, actions: Actions) -> list[Pass]:
    """Every pass, also those that the options or the target rule out."""
    options = actions.options
    half = options.float16 or options.float16_io
    by_sequence = target.has_flash_without_mask and options.remove_padding and not half
    by_gather = target.data_dependent_sizes_are_cheap and not by_sequence
    packed = options.remove_padding and target.has("ms.RemovePadding")
    nhwc = target.has("ms.NhwcConv")
    winograd_runs = target.lacks_winograd and "winograd" not in options.disable
    branches_on_mask = target.has_flash_without_mask and unmasked.KEEP_MASK in options.disable
    lifts = target.has_blocked_layout and lifting.KEEP_1D in options.disable
    plain = target.skip_norms_are_slow and "skip-layer-norm" in options.disable
    return [
        Pass(None, "reading", action=_disable_everything, when=EVERYTHING in options.disable),
        Pass("dynamic-axes", "making the axes dynamic", action=actions.free_axes, when=options.dynamic_axes),
        Pass(None, "inferring shapes", action=rewrite),  # so that the rules start with all the facts
        Pass(None, "inferring shapes", action=kernels.note_whether_it_loads),
        Pass("simplify", "simplifying", PREPARATION),
        Pass("norms-and-activations", "fusing norms and activations", NORMS_AND_ACTIVATIONS),
        Pass("gelu-approximation", "approximating GELU", activations.approximation, when=options.gelu_approximation),
        Pass("qordered", "fusing int8 layers", None, qordered.fuse_qordered, options.qordered, qordered.layers),
        Pass("fuse-attention", "fusing attention", ATTENTION),
        Pass(None, "fusing attention", action=actions.mention_unrelated_axes, when=not options.dynamic_axes),
        Pass("last-token-logits", "keeping the last logits", None, actions.keep_last_logits, options.last_token_logits),
        Pass(None, "counting the attention blocks", action=take_census),
        Pass("savings", "removing unread work", SAVINGS),
        Pass("padding", "removing unread padding", padding.rules, actions.plan_packing, when=by_gather),
        Pass("padding", "removing unread padding", RAGGED, actions.plan_packing, when=by_sequence),
        Pass(
            "float16",
            "converting to float16",
            RuleSet(),
            partial(actions.to_float16, lowering=RuleSet(LOWERING, rms_norm.rules)),
            when=half,
        ),
        Pass("padding", "removing unread padding", packing_mode.rules, packing_mode.plan, when=packed),
        Pass(None, "preparing for generation", RuleSet(), partial(generation.prepare, actions), options.genai),
        Pass(None, f"lowering for {target}", LOWERING),
        Pass("channels-last", "converting to NHWC", None, channels_last.keep_channels_last, nhwc, channels_last.rules),
        Pass("tie-embeddings", "tying embeddings", action=tie_embeddings, when=bool(options.quantize)),
        # Before the next fusions, which would take the embedding table and the biases as floats.
        Pass("quantize", "quantizing", action=actions.quantize, when=bool(options.quantize)),
        # After quantizing, whose calibration needs every token.
        Pass("pack-projections", "packing projections", packing.rules, when=options.genai),
        Pass("last-real-token", "keeping the last logits", None, partial(generation.cut, actions), options.genai),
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
        Pass("plain-norm", "keeping the norms plain", plain_norms.rules, when=plain),
        Pass("cuda-fusions", "fusing for CUDA", CUDA_FUSIONS, when=target.on_gpu),
        Pass("vocoders", "rearranging 1-D convolutions", VOCODERS, when=target.has_blocked_layout),
        Pass("winograd", "transforming convolutions", WINOGRAD, actions.assume_usual_sides, target.lacks_winograd),
        Pass("upsample-conv", "convolving before upsampling", upsampling.rules, when=not winograd_runs),
        Pass("lift-conv", "making 1-D convolutions 2-D", lifting.rules, when=lifts),
        Pass("input-int32", "making inputs int32", action=input_types.narrow_inputs, when=options.input_int32),
        # A scale that goes into a layer's weights leaves that layer's bias next to the Skip operator.
        Pass("tidy", "tidying", RuleSet(FINAL, skip_norm.rules)),
        Pass(None, f"lowering for {target}", action=partial(rewrite, rules=rms_norm.rules)),
        Pass("tidy", "tidying", FINAL, start_afresh),  # again, so that optimizing the output changes nothing
        Pass("shared-rows", "broadcasting single-row inputs", action=actions.keep_shared_rows, when=not options.genai),
        Pass(
            "load-time-fusions",
            "avoiding faulty load-time fusions",
            None,
            load_time.avoid_faulty_fusions,
            applies=load_time.rules,
        ),
        Pass(
            "host-copies", "avoiding host copies", None, host_copies.avoid_host_copies, target.on_gpu, host_copies.rules
        ),
        Pass(
            "gemm-fast-gelu", "fusing GemmFastGelu", None, gemm.fuse_gemm_fast_gelu, options.gemm_fast_gelu, gemm.rules
        ),
        Pass(None, "checking kernels", action=partial(rewrite, rules=prepacking.rules)),
        Pass("own-buffers", "separating uploads", action=uploads.give_uploads_own_buffers, when=target.in_browser),
        Pass(None, "checking kernels", action=kernels.check_kernels),
    ]


def _disable_everything(program: Program) -> None:
    program.disabled |= frozenset(optional_names())


def optional_names() -> dict[str, str]:
    """Every rule and pass that `--disable` accepts, with its line for `--list-passes`.

    Of the rules that share a name, the first speaks for all.
    """
    table = passes(CPU, Actions(FusionOptions(), Signature(Kind.OTHER, (), ())))
    named = {
        EVERYTHING: "Every other name, so that the nodes stay as they are.",
        pointwise.KEEP_MATMUL: "Text models keep MatMul. Without this, their wide linear layers are 1x1 convolutions.",
        lifting.KEEP_1D: "Wide 1-D convolutions stay so. Without this, they are 2-D ones of a single row.",
        unmasked.KEEP_MASK: "Attention applies its mask. Without this, a batch with no padding takes flash attention.",
    }
    for rule in RuleSet(CANONICAL, *(rules for stage in table for rules in (stage.rules, stage.applies) if rules)):
        if not rule.required:
            named.setdefault(rule.name, rule.reason)
    for stage in table:
        if stage.name:
            named.setdefault(stage.name, f"The whole pass of {stage.title}.")
    return named
