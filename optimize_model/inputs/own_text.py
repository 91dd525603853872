"""Samples for a decoder that hold text which it wrote itself, and the KV cache of that text.

A trained decoder is far more sensitive to rounding on random tokens and random caches than on anything that it meets
in use: in float16, SmolLM2 moves by 16% on those.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ..models.signature import CARRIED, Axis, Kind, Role, Signature
from ..runtime.decoding import Decoding, LoadedGraph, sampler
from ..runtime.feeds import Feeds, Sample
from ..runtime.session import Session

_TEXT_LENGTH = 64
_ROW_OFFSET = 7  # each row of a batch starts so much later in the text
_TEXT_ROLES = {Role.IDS, Role.MASK, Role.POSITIONS, Role.PAST, Role.STATE, Role.COUNTER}


def can_write_text(signature: Signature) -> bool:
    plain = all(spec.role in _TEXT_ROLES for spec in signature.inputs) and len(signature.with_role(Role.IDS)) == 1
    flat = all(len(spec.shape) == 2 for spec in signature.inputs if spec.role not in CARRIED)
    paired = all(spec.present for spec in signature.with_role(*CARRIED))
    return (
        signature.kind in (Kind.DECODER, Kind.WITH_PAST) and plain and flat and paired and "logits" in signature.outputs
    )


def sampled_text(graph: LoadedGraph, length: int, given: Feeds | None = None) -> list[int]:
    """Drawn from the model's own distribution, with a fixed seed."""
    start = int(np.random.default_rng(0).integers(graph.signature.with_role(Role.IDS)[0].limit or 2))
    return Decoding(graph, given=given, capacity=length).write([[start]], length - 1, sampler())[0][:length]


def with_own_text(session: Session, signature: Signature, samples: Iterable[Sample]) -> Iterator[Sample]:
    """The same sizes and masks. Raises Refused if the model does not generate."""
    graph, (ids,) = LoadedGraph(session, signature), signature.with_role(Role.IDS)
    text = np.array(sampled_text(graph, min(_TEXT_LENGTH, signature.max_length or _TEXT_LENGTH)))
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
            (decoding := Decoding(graph)).feed(tokens[:, :past], mask[:, :past])
            feeds |= {name: np.asarray(cache) for name, cache in decoding.carried.items()}
        yield replace(sample, feeds=feeds)
