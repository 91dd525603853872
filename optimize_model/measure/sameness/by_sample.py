"""Runs a candidate on each of the reference's samples, and compares the outputs."""

import numpy as np

from ...models.export import Source
from ...runtime.feeds import Sample
from ...runtime.process import OutOfMemory, Refused
from ...runtime.session import Outputs, Session
from .difference import MOST_NOISE, NOISE_MARGIN, DifferenceTally, is_finite
from .interface import Interface, check_interface
from .positions import covered
from .randomness import Random
from .reference import Reference
from .resized import resized_runs
from .result import Mismatch, Verification


def check_samples(reference: Reference, candidate: Source, *, numbers: bool = True) -> Verification:
    """Without `numbers`, the candidate only has to run, and to be finite where the original is."""
    if reference.interface is None:
        return Verification("unverified", reference.obstacle)
    tally = reference.tally()
    samples, where, comparing = 0, "", False
    try:
        try:
            session = reference.session(candidate)
        except OutOfMemory:
            raise
        except Refused as refusal:
            raise Mismatch(f"the result does not load: {refusal}") from None
        interface = Interface(session.inputs, session.outputs)
        freed = check_interface(reference.interface, interface, reference.signature, reference.comparison)
        runs = list(reference.runs)
        if freed and not reference.signature.random:
            runs += resized_runs(
                reference.signature, reference.runs, reference.layouts, freed, reference.comparison.length_multiple
            )
        for (sample, expected), (_, actual) in zip(runs, session.replay(sample for sample, _ in runs)):
            if isinstance(actual, OutOfMemory):
                raise actual
            if isinstance(actual, Refused):
                return Verification(
                    "failed", f"the result does not run on {sample.label}: {actual}", samples, tally.largest, where
                )
            samples, where, comparing = samples + 1, session.where, numbers
            reference.progress(f"sample {samples} of {len(runs)}")
            noise = min(NOISE_MARGIN * reference.noise.get(sample.label, 0), MOST_NOISE)
            tally.tolerance = max(reference.tolerance, noise)
            if numbers and (sample.from_user or not reference.comparison.calibrated):
                compare(reference, sample, expected, actual, tally)
            elif name := next(
                (name for name in expected if is_finite(expected[name]) and not is_finite(actual[name])), None
            ):
                raise Mismatch(f"output {name!r} is not finite where the original is on {sample.label}")
        remark = (
            _check_long_prompt(reference, session, tally) if numbers and not reference.comparison.calibrated else ""
        )
        tally.finish()
    except Mismatch as mismatch:
        return Verification("failed", str(mismatch), samples, tally.largest, where, numbers_differ=comparing)
    except OutOfMemory as lack:
        reason = f"{lack} on the result, after {samples} samples had agreed; verify on a larger machine"
        return Verification("unverified", reason, samples, tally.largest, where)
    if not samples:
        return Verification("unverified", reference.obstacle)
    doubt = _doubt(reference, tally) if numbers else ""
    if reference.comparison.on_average and not doubt:
        inputs = "your" if reference.comparison.calibrated else "generated"
        average = f"on {inputs} inputs, the worst output is off by {tally.worst_average()[0]:.1%} on average (RMS)"
        return Verification("passed", average, samples, tally.largest, where)
    return Verification("unverified" if doubt else "passed", doubt or remark, samples, tally.largest, where)


def _check_long_prompt(reference: Reference, session: Session, tally: DifferenceTally) -> str:
    """Where its recurrences are left as they were, the result rejects the prompt as the original does."""
    if reference.too_long is None:
        return ""
    sample, expected = reference.too_long
    try:
        actual = session.run(session.cast(sample.feeds))
    except Refused:
        return ""
    compare(reference, sample, expected, actual, tally)
    return f"the result also took {sample.label}, and agreed with the original reading it in pieces"


def compare(reference: Reference, sample: Sample, expected: Outputs, actual: Outputs, tally: DifferenceTally) -> None:
    try:
        for name, want in expected.items():
            got, layout = actual[name], reference.layouts[name]
            if isinstance(want, Random):
                if want.shape not in (None, getattr(got, "shape", None)):
                    raise Mismatch(f"output {name!r} has shape {got.shape}, not {want.shape}")
            elif isinstance(want, np.ndarray) and isinstance(got, np.ndarray):
                if reference.comparison.last_token_logits and want.ndim == got.ndim == 3 and got.shape[1] == 1:
                    want = want[:, -1:]
                kept = covered(
                    reference.signature, sample.feeds, layout, want.shape, reference.comparison.padding_zeroed
                )
                if kept is not None and not reference.comparison.padding_zeroed:
                    kept = kept | reference.unaffected.get((sample.label, name), False)
                tally.compare(name, want, got, kept)
            else:
                tally.compare(name, want, got)
    except Mismatch as mismatch:
        raise Mismatch(f"{mismatch} on {sample.label}") from None


def _doubt(reference: Reference, tally: DifferenceTally) -> str:
    """Why a check that found no difference still does not show that the results are the same."""
    random = [name for name in reference.layouts if all(isinstance(out[name], Random) for _, out in reference.runs)]
    if random:
        compared = "the result runs" if tally.largest is None else "the other outputs agree"
        return (
            f"the model is random: output {random[0]!r} differs between runs of the original; "
            f"{compared}; to compare it, pass --sample-inputs that turn the randomness off"
        )
    if tally.largest is None:
        return "the original's outputs are empty or not finite on every sample; pass --sample-inputs"
    return ""
