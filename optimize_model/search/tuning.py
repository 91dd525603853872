"""Times the forms that do not pay on every machine, and keeps the faster of each pair."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ..config import EVERYTHING, Config
from ..measure.timing import NotTimed
from ..notes import Note, warning
from ..passes import tradeoffs
from ..passes.table import names_after_quantizing
from .candidate import Build, Candidate

_MIN_GAIN = 1.01
# The other forms are those of float32 products, and norms stay plain beside integers anyway.
_BESIDE_INTEGERS = {"pack-projections", "skip-full-mask", "fuse-attention", "bias-gelu", "unread-padding"}


class Alternative(NamedTuple):
    needs: tuple[str, ...]  # a rule or operator without any of which it changes nothing
    disable: tuple[str, ...] = ()
    enable: tuple[str, ...] = ()

    def applied(self, config: Config) -> Config:
        return config.amended(disable=list(self.disable), enable=list(self.enable))


def _without(rule: str) -> Alternative:
    return Alternative((rule,), (rule,))


# Each comes after those that can change its outcome.
_ALTERNATIVES = (
    _without("linear-as-conv"),
    Alternative(("MatMul", "Gemm"), enable=("linear-as-conv",)),
    _without("skip-layer-norm"),
    Alternative(("pack-projections", "Attention"), ("pack-projections",)),
    Alternative(("Attention",), ("pack-projections",), ("skip-full-mask",)),
    Alternative(("MultiHeadAttention",), enable=("skip-full-mask",)),
    Alternative(("attention",), ("fuse-attention",)),
    *map(_without, ("embed-layer-norm", "bias-gelu", "winograd", "upsample-conv", "conv-segments")),
    Alternative(("Conv",), enable=("lift-conv",)),
    *map(_without, ("conv-transpose-product", "unread-padding", "attention-by-sequence")),
)


def tune(best: Candidate) -> Iterator[Candidate]:
    """Tries each alternative in turn against the fastest build so far, and that at last against the original."""
    for at in range(len(best.builds)):
        original, start = best.builds[at].original, best.builds[at].config
        if original.request.fastest and not _is_worth_tuning(best.builds[at]):
            continue
        try:
            for build in _faster_builds(best.builds[at]):
                yield (best := best.swapped(build))
        except NotTimed as obstacle:
            original.notes.append(warning("not-tuned", f"not tuned: {obstacle}"))
            continue
        if original.request.fastest:
            continue
        flags = _flags(best.builds[at].config, start)
        repeat = f"pass {flags} in place of --tune" if flags else "leave --tune out"
        original.notes.append(Note("tuning-flags", f"tuning: for the same bytes without timing, {repeat}"))


def _is_worth_tuning(build: Build) -> bool:
    """A quantized decoder's time goes into reading its weights, whatever the form of the rest."""
    original = build.original
    if original.target.in_browser or (original.meter.parts and original.part not in original.meter.parts):
        return False
    return not (build.config.quantize and original.signature.causal)


def _faster_builds(best: Build) -> Iterator[Build]:
    original, start, running = best.original, best.config, best.timed()
    report = original.progress.step("tuning")
    for at, alternative in enumerate(_ALTERNATIVES):
        if not _is_open(alternative, best):
            continue
        rival = best.rival(alternative.applied(best.config))
        report(f"form {at + 1} of {len(_ALTERNATIVES)} ({(flags := _flags(rival.config, best.config))})")
        if original.request.require_fused and rival.shortfalls:
            original.notes.append(Note("tuning-trial", f"tuning: {flags} is not taken, for --require-fused"))
        elif _differs(rival, best, alternative):
            gain = original.stopwatch.gain(running, challenger := rival.timed(), _MIN_GAIN)
            outcome = "taken" if gain >= _MIN_GAIN else "not taken"
            original.notes.append(Note("tuning-trial", f"tuning: {flags} is {outcome} ({gain:.2f}x)"))
            if gain >= _MIN_GAIN:
                running = challenger
                yield (best := rival)
            del challenger
    # A flag that asks for a change outranks speed, and the report then warns.
    if original.request.require_fused or tradeoffs.chosen(best.config) or original.target.on_gpu:
        return
    original.progress("timing the original")
    gain = original.stopwatch.gain(running, original.stopwatch.load(original.part.source), _MIN_GAIN)
    if gain >= _MIN_GAIN:
        text = f"tuning: every rewrite is left out, since the original is faster ({gain:.2f}x)"
        original.notes.append(Note("original-is-faster", text))
        yield best.rival(replace(start.amended(disable=[EVERYTHING]), enable=()))


def _is_open(alternative: Alternative, best: Build) -> bool:
    config, rules = best.config, best.written.rewritten.rules
    changed = alternative.applied(config)
    if changed == config or set(changed.enable) & set(changed.disable):
        return False
    if (
        best.original.request.fastest
        and config.quantize
        and not {*alternative.disable, *alternative.enable} <= _BESIDE_INTEGERS
    ):
        return False
    # Each calibration takes longer than all the rest of the search.
    if config.calibrated and best.original.request.fastest and not names_after_quantizing() >= {*alternative.disable}:
        return False
    # Packing needs fused attention, and a generated workload has no padding to show what packing gains.
    is_unseen = best.original.samples is None and "unread-padding" in rules
    protected = ["attention-by-sequence"] * is_unseen
    protected += ["fuse-attention", "unread-padding"] * (config.remove_padding or is_unseen)
    protected += ["fuse-attention"] * config.genai  # No timing of one step shows what sharing the KV buffer gains.
    in_use = rules.keys() | best.figures.operators.keys()
    return set(protected).isdisjoint(alternative.disable) and not in_use.isdisjoint(alternative.needs)


def _differs(rival: Build, best: Build, alternative: Alternative) -> bool:
    """Whether the alternative found anything to change."""
    new, old = (build.written.rewritten.rules for build in (rival, best))
    return new.keys() >= set(alternative.enable) and (new, rival.figures) != (old, best.figures)


def _flags(config: Config, start: Config) -> str:
    added = {kind: sorted({*getattr(config, kind)} - {*getattr(start, kind)}) for kind in ("enable", "disable")}
    return " ".join(f"--{kind} {','.join(names)}" for kind, names in added.items() if names)
