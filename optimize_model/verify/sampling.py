"""Runs a model on the samples of verification, for a pass that needs to see its numbers."""

from pathlib import Path

import onnx_ir as ir

from ..graph.nodes import Refusal
from ..models.signature import Signature
from ..storage import stage
from .reference import accepted_runs
from .result import Comparison
from .runtime import Outputs, Refused, RuntimeMissing, Session
from .user_inputs import read_arrays, run_user_sample


def sampled_outputs(
    model: ir.Model, signature: Signature, comparison: Comparison, target: str, user_inputs: Path | None = None
) -> list[Outputs]:
    """Raises Refusal if the model cannot be run at all, and InputError for unusable `user_inputs`."""
    with stage(model, None) as staged:
        try:
            session = Session(staged.path, target, in_file_order=True)
        except (RuntimeMissing, Refused) as error:
            raise Refusal(str(error)) from error
        own = [run_user_sample(user_inputs, read_arrays(user_inputs), session)] if user_inputs else []
        return [outputs for _, outputs in own + accepted_runs(session, signature, comparison)[0]]
