"""Greedy generation as a list of runs: recorded from the original row by row, and fed as GenAI feeds them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..models.decoders import BUFFERS, LONGEST_RUN, Ports, ports_of
from ..models.signature import Role, Signature
from ..runtime.decoding import Decoding, LoadedGraph
from ..runtime.feeds import Feeds, Sample
from ..runtime.session import Session
from .own_text import sampled_text
from .sampling import Run

STEPS, _BATCH_STEPS, _SECOND_TURN = 64, 16, 5
_TEXT, _SOURCE = 24, 12  # tokens
_PROMPT = LONGEST_RUN + 4  # longer than a run of guesses, since prompts may take other branches
_WIDEST_WINDOW_CROSSED = 256
ROWS = 3


def _token_feeds(ports: Ports, ids: np.ndarray, mask: np.ndarray) -> Feeds:
    positions = ((mask.cumsum(axis=1) - 1) * mask)[:, -ids.shape[1] :]
    named = ((ports.ids, ids), (ports.mask, mask), (ports.positions, positions))
    return {name: array for name, array in named if name is not None}


def record(
    session: Session,
    signature: Signature,
    context: int | None,
    *,
    cross: Feeds | None = None,
    own: Feeds | None = None,
    variant: int = 0,
) -> list[Run]:
    """A prompt with a second turn, a padded batch, and the user's `own` prompts. Raises Refused.

    `cross` is the cross-attention cache of `ROWS` rows; by default it is the user's, or random. Each `variant`
    has other prompts.
    """
    ports, rng = ports_of(signature), np.random.default_rng(0)
    room = context or 1 << 30
    if signature.safe_length is not None:
        room = min(room, signature.safe_length)
    window = signature.window or 0
    longest = max(min(max(_PROMPT, window + 6 if window <= _WIDEST_WINDOW_CROSSED else 0), room // 2), 1)
    if cross is None and own:
        cross = {name: np.resize(own[name], (ROWS, *own[name].shape[1:])) for name in ports.cross}
    elif cross is None:
        cross = {
            spec.name: rng.standard_normal(
                [ROWS, *(dim if isinstance(dim, int) else _SOURCE for dim in spec.shape[1:])]
            )
            for spec in signature.with_role(Role.CROSS_PAST)
        }
    speaker = _Speaker(session, signature, cross, room)
    text = np.resize(np.roll(speaker.sampled_text(), variant), longest + _TEXT).tolist()
    if ports.mask is None:  # nothing says where padding is
        runs = speaker.converse("one prompt", [text[:2]], STEPS)
        return runs + speaker.converse("a batch", [text[row : row + 2] for row in range(ROWS)], _BATCH_STEPS)
    runs = speaker.converse("one prompt", [text[:longest]], STEPS, second_turn=text[-_SECOND_TURN:])
    # A state would run on over padding.
    label, lengths = (
        ("a batch", [longest] * ROWS) if ports.states else ("a padded batch", [longest * 2 // 3 or 1, longest, 1])
    )
    runs += speaker.converse(label, [text[row + 3 :][:n] for row, n in enumerate(lengths)], _BATCH_STEPS)
    if own:
        ids = own[ports.ids]
        real = own[ports.mask][:, -ids.shape[1] :] != 0
        texts = (row[kept].tolist() for row, kept in zip(ids, np.broadcast_to(real, ids.shape)) if kept.any())
        prompts = [text[: max(room - _BATCH_STEPS, 1)] for text in texts][: 1 if ports.states else None]
        runs += speaker.converse("your own prompts", prompts, _BATCH_STEPS) if prompts else []
    return runs


class _Speaker:
    def __init__(self, session: Session, signature: Signature, cross: Feeds, room: int) -> None:
        self._graph, self._signature, self._cross, self._room = LoadedGraph(session, signature), signature, cross, room
        self._vocabulary = signature.with_role(Role.IDS)[0].limit

    def _given(self, row: int) -> Feeds:
        return {name: rows[row, None] for name, rows in self._cross.items()}

    def sampled_text(self) -> list[int]:
        return sampled_text(self._graph, min(_TEXT, self._room), self._given(0))

    def converse(self, label: str, prompts: list[list[int]], steps: int, second_turn: Sequence[int] = ()) -> list[Run]:
        ports = ports_of(self._signature)
        # Each row is alone on the original, which so sees no padding and no batch.
        rows = [Decoding(self._graph, given=self._given(row)) for row in range(len(prompts))]
        cross = {name: cache[: len(rows)] for name, cache in self._cross.items()}
        width = max(map(len, prompts))
        after_turn = _SECOND_TURN if second_turn and width + 4 * _SECOND_TURN <= self._room else 0
        steps = max(min(steps, self._room - width - 2 * after_turn), 1)
        runs: list[Run] = []
        pending, mask = prompts, np.zeros((len(rows), 0), np.int64)
        for step in range(steps + after_turn):
            new = np.arange(max(map(len, pending))) < np.array([[len(tokens)] for tokens in pending])
            ids, mask = np.zeros(new.shape, np.int64), np.concatenate([mask, new], axis=1)
            ids[new] = [token for tokens in pending for token in tokens]
            for row, tokens in zip(rows, pending):
                # An exported recurrence takes no more tokens than the chunk that it was traced on.
                for piece in np.split(np.array([tokens]), len(tokens) if ports.states else 1, axis=1):
                    row.feed(piece)
            logits = np.stack([row.logits()[0, -1] for row in rows])
            where = f"{label}, token {step + 1}" if step < steps else f"a second turn, token {step - steps + 1}"
            sample = Sample(
                where, _token_feeds(ports, ids, mask) | cross, ports.presents | ports.states if step else {}
            )
            runs.append((sample, {ports.logits: logits[:, None]}))
            greedy = logits[:, : self._vocabulary].argmax(axis=1).tolist()
            pending = [[token, *second_turn] if step == steps - 1 else [token] for token in greedy]
        return runs


def split(samples: Iterable[Sample]) -> list[list[Sample]]:
    """One list for each conversation."""
    conversations: list[list[Sample]] = []
    for sample in samples:
        if not sample.fed_back:
            conversations.append([])
        conversations[-1].append(sample)
    return conversations


def with_caches(session: Session, ports: Ports, samples: Iterable[Sample]) -> Iterator[Sample]:
    """Gives each prompt the caches that this model starts from. A shared buffer holds noise, which nothing may read."""
    rng = np.random.default_rng(0)
    for first, *rest in split(samples):
        tokens = sum(sample.feeds[ports.ids].shape[1] for sample in (first, *rest))
        rows = len(first.feeds[ports.ids])
        caches = {name: np.zeros((rows, *map(int, session.inputs[name][1][1:])), np.float32) for name in ports.states}
        for name in ports.presents:
            _, heads, length, size = session.inputs[name][1]
            dims = (rows, int(heads), tokens + 1 if length in BUFFERS else 0, int(size))  # a name may be digits
            caches[name] = rng.standard_normal(dims, np.float32)
        yield replace(first, feeds=first.feeds | caches)
        yield from rest


def new_lengths(ports: Ports, sample: Sample) -> np.ndarray:
    """How many of each row's new tokens are real."""
    rows, width = sample.feeds[ports.ids].shape
    return sample.feeds[ports.mask][:, -width:].sum(axis=1) if ports.mask else np.full(rows, width)


def last_real(ports: Ports, sample: Sample, logits: np.ndarray) -> np.ndarray:
    """What GenAI reads of the logits."""
    if logits.ndim != 3 or logits.shape[1] == 1:
        return logits
    return np.take_along_axis(logits, new_lengths(ports, sample)[:, None, None] - 1, axis=1)
