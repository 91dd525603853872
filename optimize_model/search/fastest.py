"""`--fastest`: proposes the lossy forms, the cheapest to try first, and ships the fastest within the bound."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

from ..config import Config
from ..measure.sameness.result import Mismatch
from ..models.decoders import speculation_obstacle
from ..models.signature import Kind
from ..notes import Note, warning
from ..passes import tradeoffs
from ..passes.actions import Actions
from ..passes.quantize.schemes import Ladder
from ..runtime.process import OutOfMemory
from . import calibration, levels
from .candidate import Build, Candidate
from .contest import Contest, Trial, is_lossy, share_of

_ROOM_FOR_LESS = 0.6  # of the bound: beyond it, a faster scheme has no chance
_ROOM_FOR_INT4 = 0.25
_WORTH_CALIBRATING = 1.08  # the gain of a scheme that is too lossy as it is
_WORTH_A_FLOAT_CACHE = 1.2
_WORTH_OFFERING = 1.05
_ON_REQUEST = ("gelu_approximation", "qordered")  # lossy, and tried only if their flag is given
# In percent of the feed-forward work: what to drop first, and what next, by whether the last was within the bound.
_FIRST_DROP, _NEXT_DROP = 50, {(50, True): 70, (70, True): 85, (70, False): 60, (50, False): 30}


def _changed(start: Candidate, changes: Callable[[Build], dict[str, Any]]) -> Candidate:
    """In each graph that the job runs. Nothing is known of any other."""
    for build in start.builds:
        if build.original.part in start.meter.parts:
            config = build.config.amended(**changes(build))
            fitted_to = tuple(build.original.request.inputs_given()) if tradeoffs.tolerance(config) else ()
            start = start.swapped(build.rival(replace(config, fitted_to=fitted_to)))
    return start


def _switched_on(best: Candidate, option: str) -> Candidate:
    """Packed rows would need a calibration of their own, so their gain is timed without one."""
    uncalibrated = {"calibrated": False, "level": None} if option == "remove_padding" else {}
    return _changed(best, lambda build: {option: True, **uncalibrated})


def _with_fewer_neurons(best: Candidate, percent: int) -> Candidate:
    return _changed(best, lambda build: {"dropped_neurons": percent, "calibrated": False, "level": None})


def _ladder(build: Build, quantize: str) -> Ladder:
    return Actions(build.config.amended(quantize=quantize), build.original.signature).ladder


def _is_within(trial: Trial) -> bool:
    return trial.outcome != "too lossy"


class Fastest:
    """Its methods are proposers, in this order."""

    def __init__(self) -> None:
        self._contest = Contest()
        self._asked = Config()

    def begin(self, first: Candidate) -> Iterator[Candidate]:
        self._asked, start = first.builds[-1].config, first
        for build in first.builds:
            exact = tradeoffs.exact(build.config).amended(**dict.fromkeys(_ON_REQUEST, False))
            start = start.swapped(build.rival(exact))
        if _pads(start) and _pooling_masks(start):
            start = _changed(start, lambda build: {"remove_padding": True})
            text = "padding is removed, since the folder's pooling reads real tokens only"
            start.builds[-1].original.notes.append(Note("padding-unread", text))
        # With a draft, the model speculates already, and the draft must not.
        if self._asked.genai and not start.builds[-1].original.request.draft and _can_speculate(start):
            start = _changed(start, lambda build: {"speculate": True})
        self._contest.enter("exact", start)
        yield start

    def lower_precision(self, start: Candidate) -> Iterator[Candidate]:
        original = start.builds[-1].original
        if not start.meter.has("validation") or not start.meter.has("held-out"):
            form = "float16" if original.target.on_gpu else "int8, which often doubles the speed on a CPU"
            text = (
                f"--fastest stays exact, since no loss can be measured: {start.meter.obstacle or 'too little --data'}; "
                f"with a few dozen real inputs as --data it tries {form}"
            )
            original.notes.append(Note("fastest-needs-data", text))
            return
        for option in (option for option in _ON_REQUEST if getattr(self._asked, option)):
            self._contest.enter(tradeoffs.flag(option), _switched_on(start, option), least_gain=0)
            yield (start := self._contest.leader)
        wants_half = original.target.on_gpu or self._asked.float16
        if wants_half and not tradeoffs.is_disabled(self._asked, "float16"):
            half = {"float16": True, "float16_io": self._asked.float16_io}
            self._contest.enter("float16", _changed(start, lambda build: half))
            yield (start := self._contest.leader)
        if wants_half and not self._asked.quantize:
            return
        for _ in chain(self._integers(start), self._fewer_neurons()):
            yield self._contest.leader

    def _integers(self, start: Candidate) -> Iterator[Trial]:
        if _has_kv_buffers(start) and not self._asked.float16 and not tradeoffs.is_disabled(self._asked, "kv-buffers"):
            # Its gain grows with the context, which is short in the job that is timed. So it only has to be harmless.
            small = _changed(start, lambda build: {"kv_cache": "int8"} if build.config.genai else {})
            trials = []
            for trial in self._weights(small):
                trials.append(trial)
                yield trial
            # Its loss may have been paid for with slower weights.
            is_cheap = all((self._contest.gain_over_leader(trial) or 0) < _WORTH_A_FLOAT_CACHE for trial in trials)
            if is_cheap and any(build.config.kv_cache for build in self._contest.leader.builds):
                return
        yield from self._weights(start)

    def _weights(self, start: Candidate) -> Iterator[Trial]:
        if tradeoffs.is_disabled(self._asked, "quantize"):
            if start is not self._contest.leader:
                yield self._contest.enter("float weights", start, least_gain=0)
        elif self._asked.quantize == "int4":
            yield self._calibrated(start, "int4")
        else:
            yield from self._int8_first(start)

    def _int8_first(self, start: Candidate) -> Iterator[Trial]:
        """From the scheme that is safe on any input; calibration, which is slow, only where it can gain."""
        trials = [self._contest.enter("int8", usual := self._on_rung(start, None))]
        yield trials[0]
        notes = [
            note.code for build in usual.builds if trials[0].loss is not None for note in build.written.rewritten.notes
        ]
        for trial in self._other_schemes(start, trials[0]):
            trials.append(trial)
            yield trial
        gains = [self._contest.gain_over_leader(trial) or 0 for trial in trials if not _is_within(trial)]
        if (
            "convolutions-in-floats" in notes
            or not any(map(_is_within, trials))
            or max(gains, default=0) >= _WORTH_CALIBRATING
        ):
            yield self._calibrated(start, "int8")
        has_room = any(trial.share is not None and trial.share < _ROOM_FOR_INT4 for trial in trials)
        is_timed = trials[0].speed is not None  # In WebAssembly, 4 bits are slower than floats.
        if has_room and is_timed and not self._asked.quantize and start.meter.splits.use.continues:
            yield self._calibrated(start, "int4")

    def _other_schemes(self, start: Candidate, trial: Trial) -> Iterator[Trial]:
        """Faster ones while there is room in the bound, or else more accurate ones while they are fast enough."""
        ladders = [_ladder(build, "int8") for build in start.builds if build.original.part in start.meter.parts]
        usual, rungs = (
            [ladder.rungs.index(ladder.usual) for ladder in ladders],
            max((own for own, _ in ladders), key=len),
        )
        if _is_within(trial):
            for rung in reversed(range(max(usual))):
                # An encoder calibrates quickly, so the fastest scheme's time is worth knowing even if it is too lossy.
                has_room = (trial.share or 0) <= _ROOM_FOR_LESS and _is_within(trial)
                if not has_room and (rung or start.meter.splits.use.writes or not trial.speed):
                    continue
                yield (trial := self._contest.enter(rungs[rung].name, self._on_rung(start, rung, min)))
            return
        # Blocks read a prompt slowly, so calibration would follow anyway. They are only an answer for the hurried.
        if start.meter.splits.use.continues and trial.speed and not start.builds[-1].original.request.time_limit:
            return
        for rung in range(min(usual) + 1, len(rungs)):
            yield (trial := self._contest.enter(rungs[rung].name, self._on_rung(start, rung, max)))
            if _is_within(trial) or (self._contest.gain_over_leader(trial) or 1) < 1:
                return

    def _fewer_neurons(self) -> Iterator[Trial]:
        """That fits a model to one kind of input, so it needs the user's data and bound. Only decisions have slack."""
        best = self._contest.leader
        original, config = best.builds[-1].original, best.builds[-1].config
        is_asked = original.has_data and original.request.max_loss is not None and config.quantize == "int8"
        if not is_asked or best.meter.splits.use.writes or best.meter.distance(original.part).power == 1:
            return
        percent: int | None = _FIRST_DROP
        while percent:
            rival = _with_fewer_neurons(best, percent)
            if not calibration.narrowings(original, rival.builds[-1].config):
                return
            yield (trial := self._contest.enter(f"int8, {percent}% fewer neurons", rival))
            percent = _NEXT_DROP.get((percent, _is_within(trial)))

    def _on_rung(self, start: Candidate, rung: int | None, pick: Callable[[int, int], int] = min) -> Candidate:
        """`pick` keeps a graph whose usual scheme lies beyond that rung where it is."""

        def changes(build: Build) -> dict[str, Any]:
            rungs, usual = _ladder(build, "int8")
            scheme = usual if rung is None else rungs[pick(min(rung, len(rungs) - 1), rungs.index(usual))]
            return {"quantize": "int8", "scheme": None if scheme == usual else scheme.name}

        return _changed(start, changes)

    def _calibrated(self, start: Candidate, quantize: str) -> Trial:
        max_loss = start.builds[0].original.request.max_loss
        fitted = _changed(start, lambda build: {"quantize": quantize, "calibrated": True})
        cheapest = levels.cheapest(fitted, lambda found: share_of(found, max_loss))
        return self._contest.enter(f"{quantize}, calibrated", cheapest)

    def offer(self, best: Candidate) -> Iterator[Candidate]:
        """What would change the interface, or the values at padding, is timed and not taken."""
        self._contest.adopt(best)
        yield (best := self._contest.leader)
        config = best.builds[-1].config
        writes_prompts = not best.meter.obstacle and best.meter.splits.use.continues
        offers = {
            "remove_padding": _pads(best),
            "last_token_logits": writes_prompts
            and not (config.genai or config.last_token_logits or config.assume_right_padding),
        }
        for option in (option for option, is_open in offers.items() if is_open):
            flag, rival = tradeoffs.flag(option), _switched_on(best, option)
            if rival.builds[-1].figures == best.builds[-1].figures:
                continue
            gain = self._contest.gain_over_leader(self._contest.enter(f"with {flag}", rival, is_offer=True))
            if gain and gain >= _WORTH_OFFERING:
                text = f"{flag} would make it {gain:.2f}x as fast again; {tradeoffs.TRADEOFFS[option].line}"
                best.builds[-1].original.notes.append(Note("faster-with-flag", text))

    def confirm(self, best: Candidate) -> Iterator[Candidate]:
        """A leader that misses the bound on the held-out data gives way to one that loses less."""
        self._contest.adopt(best)
        original = best.builds[-1].original
        while miss := _miss(best := self._contest.leader):
            text = f"the fastest form missed the bound on the held-out data ({miss}), so a more accurate one is written"
            original.notes.append(warning("fastest-missed", text))
            self._contest.disqualify_leader()
        original.standings = self._contest.close()
        shipped = {option for build in best.builds for option in tradeoffs.taken(build.config)}
        if unused := [tradeoffs.flag(option) for option in tradeoffs.taken(self._asked) if option not in shipped]:
            text = (
                f"the result is without {' and '.join(unused)}: --fastest takes only what it finds faster and within "
                "the bound; leave it out to insist"
            )
            original.notes.append(warning("flag-not-taken", text))
        yield best


def _miss(best: Candidate) -> str | None:
    if not is_lossy(best):
        return None
    max_loss = best.builds[0].original.request.max_loss
    try:
        found = best.loss("held-out")
    except (Mismatch, OutOfMemory) as error:
        return str(error)
    return found.miss(max_loss) or found.breakage(max_loss)


def _has_kv_buffers(best: Candidate) -> bool:
    decoder = best.builds[-1]
    return decoder.config.genai and decoder.original.target.has_int8_kv_cache and best.meter.splits.use.continues


def _can_speculate(best: Candidate) -> bool:
    has_beams = best.meter.settings.number("num_beams", 1) > 1
    return not has_beams and speculation_obstacle(best.builds[-1].original.signature) is None


def _pads(best: Candidate) -> bool:
    """Whether it is an encoder that still computes its padding."""
    build = best.builds[-1]
    signature, config = build.original.signature, build.config
    is_encoder = len(best.builds) == 1 and signature.kind is Kind.ENCODER and bool(signature.mask_inputs)
    if not is_encoder or best.meter.obstacle or config.remove_padding or not build.original.target.is_tuned_for_cpu:
        return False
    return "unread-padding" not in build.written.rewritten.rules


def _pooling_masks(best: Candidate) -> bool:
    """Every pooling of sentence-transformers does."""
    return best.meter.settings.find("modules.json") is not None and bool(
        best.meter.settings.read("1_Pooling/config.json")
    )
