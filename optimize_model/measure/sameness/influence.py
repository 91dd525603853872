"""Which rows of an output without a token axis, such as an embedding or a state, ignore the excepted positions.

Such an output may be read from any position. Other tokens at the excepted ones show, by experiment, whether it is.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...inputs.sampling import Run
from ...models.signature import Axis, Role, Signature
from ...runtime.feeds import Sample
from ...runtime.process import Refused
from ...runtime.session import Session
from .positions import Layout, real_tokens, sighted

_ROUNDING = 1e-5  # other tokens in a batch can change the order of a sum


def unaffected_rows(
    session: Session, signature: Signature, runs: Sequence[Run], layouts: Mapping[str, Layout]
) -> dict[tuple[str, str], np.ndarray]:
    """By a sample's label and an output's name: true in those rows, in a shape that broadcasts to the output's."""
    pooled = {name: rows for name, (rows, tokens, _) in layouts.items() if rows is not None and tokens is None}
    probed = [
        (probe, outputs) for sample, outputs in runs if pooled and (probe := _with_other_tokens(signature, sample))
    ]
    before = {probe.label: outputs for probe, outputs in probed}
    found = {}
    for probe, outputs in session.replay(probe for probe, _ in probed):
        if isinstance(outputs, Refused):
            continue
        for name, rows in pooled.items():
            one, other = before[probe.label][name], outputs[name]
            if isinstance(one, np.ndarray) and one.dtype.kind == "f" and one.shape == other.shape:
                same = np.abs(one - other) <= _ROUNDING * np.abs(one).max(initial=0)
                found[probe.label, name] = same.all(tuple(set(range(one.ndim)) - {rows}), keepdims=True)
    return found


def _with_other_tokens(signature: Signature, sample: Sample) -> Sample | None:
    """None if no position is excepted, or if no tokens can be changed."""
    real = real_tokens(signature, sample.feeds)
    if real is None or (seeing := sighted(real, signature.causal, signature.window)).all():
        return None
    changed = {}
    for spec in signature.with_role(Role.IDS, Role.EMBEDDINGS):
        tokens = sample.feeds[spec.name]
        if spec.axes[1] is Axis.LENGTH and len(tokens) == len(real) and tokens.shape[1] <= real.shape[1]:
            kept = seeing[:, real.shape[1] - tokens.shape[1] :]
            others = (tokens + 1) % (spec.limit or 2) if spec.role is Role.IDS else 1 - tokens
            changed[spec.name] = np.where(np.expand_dims(kept, tuple(range(2, tokens.ndim))), tokens, others)
    return replace(sample, feeds=sample.feeds | changed) if changed else None
