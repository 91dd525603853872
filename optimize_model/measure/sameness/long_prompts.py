"""A fused recurrence takes prompts that its export rejects. The export can still read them a piece at a time."""

from __future__ import annotations

import contextlib

import numpy as np

from ...inputs.sampling import Run
from ...models.signature import CARRIED, Axis, Role, Signature
from ...runtime.feeds import Feeds, Sample, completed, fixed_size, token_inputs
from ...runtime.process import Refused
from ...runtime.session import Outputs, Session

_LENGTHS = (70, 300)  # just past the usual chunks, and no multiple of them
_SMALLEST_PIECE = 4


def run_in_pieces(session: Session, signature: Signature) -> Run | None:
    """A prompt that is too long for the original, and the outputs that it gives piece by piece."""
    ids = token_inputs(signature, Axis.LENGTH)
    if len(ids) != 1 or not signature.with_role(Role.STATE) or fixed_size(signature, Axis.LENGTH):
        return None
    if any(spec.role not in (Role.IDS, Role.MASK, Role.POSITIONS, *CARRIED) for spec in signature.inputs):
        return None
    for length in (length for length in _LENGTHS if length <= (signature.safe_length or length)):
        tokens = np.random.default_rng(0).integers(
            0, ids[0].limit or 2, (fixed_size(signature, Axis.BATCH) or 1, length)
        )
        if _outputs(session, signature, {ids[0].name: tokens}, length) is None:
            for piece in (length // 4 + 1, _SMALLEST_PIECE):
                if (outputs := _outputs(session, signature, {ids[0].name: tokens}, piece)) is not None:
                    return Sample(f"a prompt of {length} tokens", completed(signature, {ids[0].name: tokens})), outputs
    return None


def _outputs(session: Session, signature: Signature, prompt: Feeds, piece: int) -> Outputs | None:
    ((name, tokens),) = prompt.items()
    carried: Feeds = {}
    runs = []
    with contextlib.suppress(Refused, ValueError):
        for start in range(0, tokens.shape[1], piece):
            feeds = completed(signature, carried | {name: tokens[:, start : start + piece]}, start)
            runs.append(outputs := session.run(session.cast(feeds)))
            carried = {past: outputs[present] for past, present in signature.presents.items()}
        for key in outputs.keys() - signature.cache_outputs:
            if runs[0][key].shape[1:2] == (piece,):  # and not an output for only the last token
                outputs[key] = np.concatenate([run[key] for run in runs], axis=1)
        return outputs
    return None
