"""Samples for a decoder that hold text which it wrote itself, and the KV cache of that text.

A trained decoder is far more sensitive to rounding on random tokens and random caches than on anything that it meets
in use: in float16, SmolLM2 moves by 16% on those.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ..models.signature import Axis, Kind, Role, Signature
from ..runtime.feeds import Feeds, Sample
from ..runtime.process import Refused
from ..runtime.session import Outputs, Session
from .samples import draw
from .scenarios import Scenario

_TEXT_LENGTH = 64
_ROW_OFFSET = 7  # each row of a batch starts so much later in the text
_TEXT_ROLES = {Role.IDS, Role.MASK, Role.POSITIONS, Role.PAST}


def can_write_text(signature: Signature) -> bool:
    plain = all(spec.role in _TEXT_ROLES for spec in signature.inputs) and len(signature.with_role(Role.IDS)) == 1
    flat = all(len(spec.shape) == 2 for spec in signature.inputs if spec.role is not Role.PAST)
    paired = all(spec.present for spec in signature.with_role(Role.PAST))
    return (
        signature.kind in (Kind.DECODER, Kind.WITH_PAST) and plain and flat and paired and "logits" in signature.outputs
    )


def with_own_text(session: Session, signature: Signature, samples: Iterable[Sample]) -> Iterator[Sample]:
    """The same sizes and masks. Raises Refused if the model does not generate."""
    text, (ids,) = _generated(session, signature), signature.with_role(Role.IDS)
    for sample in samples:
        batch, length = sample.feeds[ids.name].shape
        caches = [spec for spec in signature.with_role(Role.PAST) if Axis.PAST in spec.axes]
        past = next((sample.feeds[spec.name].shape[spec.axes.index(Axis.PAST)] for spec in caches), 0)
        masks = (sample.feeds[name] for name in signature.mask_inputs)
        mask = next(masks, np.ones((batch, past + length), np.int64))
        places = np.maximum((mask != 0).cumsum(axis=1) - 1, 0) + _ROW_OFFSET * np.arange(batch)[:, None]
        tokens = text.take(places, mode="wrap")
        feeds = sample.feeds | {ids.name: tokens[:, past:]}
        if past and not sample.fed_back:
            outputs = _prefill(session, signature, tokens[:, :past], mask[:, :past])
            feeds |= {name: outputs[present] for name, present in signature.presents.items()}
        yield replace(sample, feeds=feeds)


def _generated(session: Session, signature: Signature) -> np.ndarray:
    """Drawn from the model's own distribution, with a fixed seed. Without a cache, since 64 short runs cost little."""
    rng, (ids,) = np.random.default_rng(0), signature.with_role(Role.IDS)
    text = [int(rng.integers(ids.limit or 2))]
    while len(text) < min(_TEXT_LENGTH, signature.max_length or _TEXT_LENGTH):
        logits = _prefill(session, signature, np.array([text]), np.ones((1, len(text)), np.int64))["logits"]
        scores = logits.reshape(-1, logits.shape[-1])[-1, : ids.limit].astype(np.float64)
        text.append(int(np.argmax(scores + rng.gumbel(size=scores.shape))))
    return np.array(text)


def _prefill(session: Session, signature: Signature, tokens: np.ndarray, mask: np.ndarray) -> Outputs:
    empty = next(draw(signature, Scenario(batch=tokens.shape[0], length=tokens.shape[1])), None)
    if empty is None:
        raise Refused("the prompt is too large")
    by_role = {Role.IDS: tokens, Role.MASK: mask, Role.POSITIONS: np.maximum((mask != 0).cumsum(axis=1) - 1, 0)}
    feeds: Feeds = {
        spec.name: by_role.get(spec.role, np.zeros_like(empty.feeds[spec.name])) for spec in signature.inputs
    }
    return session.run(session.cast(feeds))
