"""What each graph is fed while the original does its job: for calibration, verification and timing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...models.export import Part
from ...models.signature import Axis, Kind, Role, Signature
from ...runtime.decoding import has_cache
from ...runtime.feeds import Feeds, Sample, fixed_size, sizes_of
from ...runtime.loaded_export import LoadedExport, Route
from .cases import Case
from .feeds import sliced
from .splits import ENCODER_ROWS, Batch, Splits, tokens_in
from .use import ENCODERS, writes_text

_STEP_STRIDE, _MOST_STEP_BYTES = 4, 1 << 28
_PROBE_BUDGET, _DECODER_PROBE_BUDGET = 512, 128  # tokens
_PROBE_TOKENS, _PROBE_FRAMES, _PROBE_SIDE = 64, 32000, 16
_TYPICAL_PROMPT, _TYPICAL_STEPS = 256, 16


def samples_of(part: Part, splits: Splits, cases: list[Case], original: LoadedExport) -> list[Sample]:
    """Without padding. Raises Refused."""
    if not splits.use.writes or part.duty in ENCODERS:
        return [Sample(case.where, splits.joined([case]).feeds, from_user=True) for case in cases]
    if splits.use.sees:
        return [Sample(case.where, _seen_by(part, case, original), from_user=True) for case in cases]
    signature, samples, size = part.signature, [], 0
    only_steps = signature.with_role(Role.CROSS_PAST) and not signature.with_role(Role.CACHE_BRANCH)
    if not only_steps and fixed_size(signature, Axis.LENGTH) is None:
        for case in cases:
            decoding = original.decoding(Route(part, part), original.encode(case.feeds), splits.source.room)
            samples.append(Sample(case.where, _fetched(decoding.first_feeds(np.array([case.text]))), from_user=True))
        return samples
    for batch in splits.batches(cases):
        # Only for as long as every row has a token of its own.
        whole = batch.tokens[:, : min(len(case.text) for case in batch.cases)]
        steps = [_fetched(feeds) for feeds in _steps(part, batch, whole, original, splits.source.room)]
        samples += [Sample(batch.where, feeds, from_user=True) for feeds in steps]
        size += sum({id(array): array.nbytes for feeds in steps for array in feeds.values()}.values())
        if size > _MOST_STEP_BYTES:
            break
    return samples


def _steps(part: Part, batch: Batch, tokens: np.ndarray, original: LoadedExport, room: int) -> Iterator[Feeds]:
    decoding = original.decoding(original.route_with(part), original.encode(batch.feeds), room)
    for place in range(1, tokens.shape[1], _STEP_STRIDE):
        decoding.feed(tokens[:, decoding.length : place])
        decoding.feed(tokens[:, place : place + 1])
        yield original.graph(part).last_feeds


def _seen_by(part: Part, case: Case, original: LoadedExport) -> Feeds:
    """The image's prompt and the reply in one run, but the reply alone for a step that never reads a prompt."""
    route, tokens = original.routes[0], np.array([case.text])
    decoding = original.decoding(route, original.encode(case.feeds), tokens.size)
    only_replies = part is route.step and part.signature.with_role(Role.IDS)
    for piece in np.split(tokens, [len(case.prompt)], axis=1) if only_replies else [tokens]:
        decoding.feed(piece)
    return _fetched(original.graph(part).last_feeds)


def _fetched(feeds: Feeds) -> Feeds:
    return {name: np.asarray(value) for name, value in feeds.items()}


def probes_of(signature: Signature, samples: list[Sample]) -> list[Sample]:
    """A few short samples, which can run many times."""
    budget, probes = _DECODER_PROBE_BUDGET if writes_text(signature) else _PROBE_BUDGET, []
    for sample in samples:
        probes.append(replace(sample, feeds=_shortened(signature, sample.feeds)))
        if (budget := budget - tokens_in(signature, probes[-1].feeds)) <= 0:
            break
    return probes


def _shortened(signature: Signature, feeds: Feeds) -> Feeds:
    parts = {}
    if writes_text(signature) and not sizes_of(signature, feeds).get(Axis.PAST):
        parts = dict.fromkeys((Axis.LENGTH, Axis.TOTAL), slice(_PROBE_TOKENS))
    elif signature.kind is Kind.AUDIO and len(signature.inputs) == 1:
        parts = {Axis.FRAMES: slice(_PROBE_FRAMES)}
    elif signature.kind is Kind.LATENT and len(signature.inputs) == 1:
        parts = dict.fromkeys((Axis.HEIGHT, Axis.WIDTH), slice(_PROBE_SIDE))
    return sliced(signature, feeds, parts)


def typical_batch(splits: Splits, cases: list[Case], rows: int | None, length: int | None) -> Batch:
    """A padded batch, a reply to one input, or a long prompt and some steps."""
    use, signature = splits.use, splits.use.reader.signature
    if use.continues:
        steps = min(_TYPICAL_STEPS, splits.source.context // 2)
        size = min(length or _TYPICAL_PROMPT, splits.source.context - steps)
        text = np.resize([token for case in cases for token in case.text or case.prompt], size + steps).tolist()
        return Batch([Case(cases[0].where, prompt=tuple(text[:size]), text=tuple(text))] * (rows or 1), {})
    if splits.source.examples.takes == "arrays":
        return splits.joined(cases[:1])
    if use.writes:
        cases = [sorted(cases, key=lambda case: len(case.text))[len(cases) // 2]]
    parts = dict.fromkeys((Axis.FRAMES, Axis.LENGTH, Axis.TOTAL), slice(length))
    count = rows or (ENCODER_ROWS if signature.mask_inputs and use.takes == "text" and not use.writes else 1)
    chosen = [cases[row % len(cases)] for row in range(count)]
    return splits.joined([replace(case, feeds=sliced(signature, case.feeds, parts)) for case in chosen])


def do_job(splits: Splits, batch: Batch, loaded: LoadedExport, route: Route | None = None) -> None:
    """The steps follow the batch's text, so that every model does the same work. Raises Refused."""
    if not splits.use.writes:
        loaded.graph(splits.use.reader).run(batch.feeds)
        return
    tokens, route = batch.tokens, route or loaded.routes[0]
    decoding = loaded.decoding(route, loaded.encode(batch.feeds), tokens.shape[1])
    decoding.feed(tokens[:, : batch.start])
    if has_cache(route.step.signature) or splits.use.replies:
        for place in range(batch.start, tokens.shape[1]):
            decoding.feed(tokens[:, place : place + 1])


def typical_feeds(part: Part, splits: Splits, batch: Batch, original: LoadedExport) -> Feeds:
    """Those of the graph's last run in the job. Raises Refused."""
    if not splits.use.writes or part.duty in ENCODERS:
        return batch.feeds
    do_job(splits, batch, original, original.route_with(part))
    return _fetched(original.graph(part).last_feeds)
