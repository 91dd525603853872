"""The changes to a whole model that depend on what its inputs mean."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..config import Config
from ..graph.facts import HALF_TYPES
from ..graph.program import Program
from ..graph.rule import RuleSet
from ..models.decoders import ports_of
from ..models.signature import Axis, Kind, Role, Signature
from ..targets import Target
from . import kv_cache
from .float16 import convert as float16
from .float16.ranges import Sampler
from .interface import dynamic_axes, last_logits, shared_rows
from .prune import neurons, padding
from .quantize import exemptions
from .quantize import rewrite as quantize
from .quantize.recipes import Recipes
from .quantize.schemes import Ladder, Rows, Scheme, ladder

DEFAULT_CONTEXT = 4096
USUAL_LATENT_SIDE, USUAL_IMAGE_SIDE = 32, 224


@dataclass(frozen=True)
class Actions:
    """Hands each pass the parts of the Config and the signature that it needs, and what was measured for it."""

    config: Config
    signature: Signature
    sampler: Sampler | None = None
    recipes: Recipes | None = None
    kv_peaks: Mapping[str, np.ndarray] | None = None
    narrowings: neurons.Narrowings | None = None

    def free_axes(self, program: Program) -> None:
        unrelated, fixed = _unrelated_axes(self.signature), _fixed_axes(self.signature)
        if unrelated:
            dynamic_axes.name_axes(program, unrelated)
        if fixed or not unrelated:
            dynamic_axes.free_axes(program, fixed)

    def mention_unrelated_axes(self, program: Program) -> None:
        if len(names := list(_unrelated_axes(self.signature))) > 1 and dynamic_axes.inputs_may_broadcast(program):
            program.note(
                "unrelated-axes",
                f"{names[0]!r} and {names[1]!r} name their axes differently, so their sizes may differ; "
                "--dynamic-axes names them alike, which can fuse more",
            )

    def keep_shared_rows(self, program: Program) -> None:
        if (main := self.signature.main_input) is None:
            return
        # Expanding copies, so it is for masks, positions and ids, and not for activations.
        small = [
            spec
            for spec in self.signature.with_role(Role.OTHER)
            if not spec.dtype.is_floating_point() or len(spec.shape) <= 2 or 1 in spec.shape[1:]
        ]
        is_fused = any("Attention" in node.op_type or "Embed" in node.op_type for node in program.graph.all_nodes())
        specs = [*self.signature.with_role(Role.MASK, Role.POSITIONS, Role.IDS), *(small if is_fused else ())]
        others = [
            spec.name for spec in self.signature.inputs if spec in specs and spec is not main and not spec.is_sequence
        ]
        shared_rows.keep_shared_rows(program, main.name, others)

    def assume_usual_sides(self, program: Program) -> None:
        sides = {Role.LATENT: USUAL_LATENT_SIDE, Role.IMAGE: self.signature.image_size or USUAL_IMAGE_SIDE}
        program.usual_sides = {spec.name: sides[spec.role] for spec in self.signature.with_role(*sides)}

    def keep_last_logits(self, program: Program) -> None:
        vocabularies = [spec.limit for spec in self.signature.with_role(Role.IDS)]
        last_logits.keep_last_logits(program, causal=self.signature.causal, vocabularies=vocabularies)

    def prepare_generation(self, program: Program) -> None:
        context = self.config.context_length or self.signature.max_length or DEFAULT_CONTEXT
        kv_cache.prepare(program, ports_of(self.signature), context, self.config.short_context)

    def keep_last_real_token(self, program: Program) -> None:
        ports = ports_of(self.signature)
        can_rewind = not ports.states and not ports.cross
        kv_cache.keep_last_real_token(program, ports, short_runs=self.config.speculate and can_rewind)

    def shrink_kv_buffers(self, program: Program) -> None:
        config = self.config
        # The integer kernel reads a whole buffer, whatever the window. Speculation has to rewind.
        wanted = "window-buffers" in config.enable or (config.kv_cache and "window-buffers" not in config.disable)
        windows = bool(wanted) and not config.speculate
        kv_cache.shrink_buffers(program, ports_of(self.signature), self.kv_peaks, windows=windows)

    def plan_packing(self, program: Program) -> None:
        padding.plan_packing(program, zero_outputs=self.config.remove_padding)

    def to_float16(self, program: Program, lowering: RuleSet) -> None:
        float16.to_float16(
            program,
            lowering=lowering,
            sampler=self.sampler,
            caches=self.signature.presents if self.config.float16_io else None,
            is_half=self.signature.precision in HALF_TYPES,
            caution=self.config.float32_groups,
        )

    @property
    def _is_decoder(self) -> bool:
        return self.signature.causal and self.signature.kind not in (Kind.IMAGE, Kind.LATENT, Kind.AUDIO)

    @property
    def bits(self) -> int:
        """Four bits pay where reading the weights takes the time, which is in a decode step."""
        return 4 if self.config.quantize == "int4" and self._is_decoder else 8

    @property
    def rows(self) -> Rows:
        if not self._is_decoder:
            return "many"
        if self.signature.with_role(Role.CONTEXT, Role.CROSS_PAST):
            return "one"
        return "guesses" if self.config.speculate else "both"

    @property
    def ladder(self) -> Ladder:
        return ladder(Target(self.config.target), self.bits, self.rows)

    @property
    def scheme(self) -> Scheme:
        """Of the weights that are not calibrated."""
        named = Scheme.parse(self.config.scheme) if self.config.scheme else None
        return named if named and named.bits >= self.bits else self.ladder.usual

    @property
    def token_inputs(self) -> list[str]:
        return [spec.name for spec in self.signature.with_role(Role.IDS)]

    def keep_float(self, program: Program) -> None:
        exemptions.keep_float(program, self.config.keep_float)

    def drop_neurons(self, program: Program) -> None:
        neurons.drop_neurons(program, self.narrowings or {})

    def quantize(self, program: Program) -> None:
        if self.config.quantize == "int4" and self.bits == 8:
            program.note(
                "int4-for-decoders",
                "int4 is for decoders; this model gets int8, which runs faster on many tokens at once",
            )
        elif self.scheme.bits == 4 and self.recipes is None:
            program.note(
                "int4-uncalibrated",
                "int4 is rounded to nearest; with a tokenizer.json or --data it is calibrated, and loses far less",
            )
        # A step has one row, but the encoder's states have many, and for those blocks are slow.
        is_usual = self.rows == "one" and self.scheme == self.ladder.usual and program.target.is_tuned_for_cpu
        contexts = [spec.name for spec in self.signature.with_role(Role.CONTEXT) if is_usual]
        quantize.quantize(program, self.scheme, ids=self.token_inputs, recipes=self.recipes, contexts=contexts)


def _unrelated_axes(signature: Signature) -> dict[str, dict[int, str]]:
    """The dynamic axes that mean the same as another and lack its name, and the name that each should have."""
    names = {Axis.BATCH: dynamic_axes.BATCH, Axis.LENGTH: dynamic_axes.LENGTH, Axis.SOURCE: dynamic_axes.SOURCE}
    if not any(Axis.PAST in spec.axes for spec in signature.inputs):
        names[Axis.TOTAL] = dynamic_axes.LENGTH
    dynamic = [
        (spec.name, index, names[axis], dim)
        for spec in signature.inputs
        for index, (axis, dim) in enumerate(zip(spec.axes, spec.shape))
        if axis in names and not isinstance(dim, int) and spec.role is not Role.TIMESTEP  # one may serve the batch
    ]
    axes: dict[str, dict[int, str]] = {}
    for input_name, index, name, dim in dynamic:
        alike = [other[3] for other in dynamic if other[2] == name]
        if len(alike) > 1 and (dim is None or len(set(alike)) > 1):
            axes.setdefault(input_name, {})[index] = name
    return axes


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
