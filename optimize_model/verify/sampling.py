"""Runs a model on the samples of verification, for a pass that needs to see its numbers."""

from pathlib import Path

import onnx_ir as ir

from optimize_model.graph.nodes import Refusal
from optimize_model.models.signature import Signature
from optimize_model.storage import stage
from optimize_model.verify.reference import accepted_runs
from optimize_model.verify.result import Comparison
from optimize_model.verify.runtime import Outputs, Refused, RuntimeMissing, Session
from optimize_model.verify.user_inputs import read_arrays, run_user_sample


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
