"""Runs a model on the samples that it accepts: for verification, timing, and passes that need to see its numbers."""

from collections.abc import Callable, Sequence
from pathlib import Path

import onnx_ir as ir

from ..graph.nodes import Refusal
from ..models.signature import Signature
from ..runtime.feeds import Sample
from ..runtime.process import OutOfMemory, Refused, RuntimeMissing, TimedOut
from ..runtime.session import Outputs, Session
from ..storage import stage
from ..targets import Target
from .samples import Restrictions, sample_sets, with_shared_rows
from .user_inputs import read_arrays, run_original, run_user_sample

Run = tuple[Sample, Outputs]


def accepted_runs(
    session: Session,
    signature: Signature,
    restrictions: Restrictions,
    progress: Callable[[str], object] = lambda detail: None,
) -> tuple[list[Run], str]:
    """The generated samples that the model accepts, or the reason why there are none."""
    runs: list[Run] = []
    refusals: list[Refused] = []
    for samples in sample_sets(signature, restrictions, session.target.on_gpu):
        for sample, outcome in session.replay(samples):
            if isinstance(outcome, TimedOut):
                return runs, f"the original does not finish on generated inputs ({outcome}); pass --sample-inputs"
            if isinstance(outcome, Refused):
                refusals.append(outcome)
            else:
                runs.append((sample, outcome))
                progress(f"sample {len(runs)} on the original")
        if runs:
            shared = session.replay(
                with_shared_rows(signature, [sample for sample, _ in runs if restrictions.shared_rows])
            )
            return runs + [(sample, outcome) for sample, outcome in shared if not isinstance(outcome, Refused)], ""
    if not refusals:
        return [], "the declared inputs are too large to generate; pass --sample-inputs"
    if isinstance(refusals[0], OutOfMemory):
        return [], f"{refusals[0]} on the original; verify on a larger machine, or pass small --sample-inputs"
    return [], f"the original accepts no generated input ({refusals[0]}); pass --sample-inputs"


def sampled_outputs(
    model: ir.Model,
    signature: Signature,
    restrictions: Restrictions,
    target: Target,
    user_inputs: Path | None = None,
    data: Sequence[Sample] = (),
) -> list[Outputs]:
    """Raises Refusal if the model cannot be run at all, and InputError for unusable `user_inputs`."""
    with stage(model, None) as staged:
        try:
            session = Session(staged.path, target, in_file_order=True)
        except (RuntimeMissing, Refused) as error:
            raise Refusal(str(error)) from error
        own = [run_user_sample(user_inputs, read_arrays(user_inputs), session)] if user_inputs else []
        own += [(sample, run_original(session, sample)) for sample in data]
        return [outputs for _, outputs in own + accepted_runs(session, signature, restrictions)[0]]
