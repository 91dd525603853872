"""Splits the cases into a part to calibrate on, one to steer by, and one that only measures accuracy."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal, NamedTuple, get_args

import numpy as np

from ...errors import InputError
from ...models.signature import Axis, Kind, Role, Signature
from ...runtime.decoding import greedy, has_cache, sampler
from ...runtime.feeds import Feeds, fixed_size, sizes_of
from ...runtime.loaded_export import LoadedExport
from ...runtime.process import Refused
from .cases import Case, Cases
from .feeds import batch_of

Split = Literal["calibration", "validation", "held-out"]
Report = Callable[[str], object]

# Which split each of eight shuffled cases goes to.
_PATTERN = (0, 2, 0, 1, 0, 2, 0, 0)
# How much of each split is used, in tokens. A token that is written costs a run, and is a prediction of its own.
_BUDGETS, _TEXT_BUDGETS, _REPLY_BUDGETS = (16384, 16384, 32768), (8192, 3072, 6144), (8192, 3072, 5120)
_IMAGE_TOKENS, _LATENT_TOKENS, _SAMPLES_A_TOKEN, _MOST_SOURCE_TOKENS = 128, 512, 320, 128
_PADDING_A_TOKEN = 4  # padded positions that count as one token of a budget
_REPLY, _LONG_TEXT, _LONG_TEXT_END = 64, 4096, 256  # tokens
ENCODER_ROWS, _DECODER_ROWS = 8, 16


class Batch(NamedTuple):
    cases: list[Case]
    feeds: Feeds

    @property
    def where(self) -> str:
        return self.cases[0].where

    @property
    def tokens(self) -> np.ndarray:
        """The texts side by side. One that has ended starts again, which keeps the activations ordinary."""
        return np.array([np.resize(case.text, max(len(case.text) for case in self.cases)) for case in self.cases])

    @property
    def start(self) -> int:
        return min(len(case.prompt) for case in self.cases)

    def predicted(self, place: int) -> np.ndarray:
        """The rows in which the token at this place counts."""
        return np.flatnonzero([len(case.prompt) <= place < len(case.text) for case in self.cases])


class Splits:
    def __init__(self, cases: Cases, original: LoadedExport, progress: Report, holds_all_out: bool = False) -> None:
        self.source, self.use, self._signature = cases, cases.use, cases.use.reader.signature
        is_text = cases.examples.takes == "text"
        self._is_padded = is_text and bool(self._signature.mask_inputs)
        self._pad_to = cases.tokenizer.fixed_padding if self._is_padded and not self.use.writes else 0
        self._pad_id = next(iter(cases.settings.token_ids("pad")), 0) if is_text else 0
        makers, seen = cases.makers(original), set[bytes]()
        budgets = _TEXT_BUDGETS if self.use.continues else _REPLY_BUDGETS if self.use.writes else _BUDGETS
        pattern = (2,) * 8 if holds_all_out else _PATTERN
        self._cases: dict[Split, list[Case]] = {}
        self._written: dict[Split, list[Case]] = {}
        for number, (split, budget) in enumerate(zip(get_args(Split), budgets)):
            self._cases[split] = []
            for make in (make for at, make in enumerate(makers) if pattern[at % 8] == number):
                # A duplicate in the held-out split would have been calibrated on.
                if (case := make()) and (digest := _digest(case)) not in seen:
                    progress(case.where)
                    seen.add(digest)
                    self._cases[split].append(case)
                    if (budget := budget - self._cost(case)) <= 0:
                        break
        self.ordinary = self._cases["held-out" if holds_all_out else "calibration"]
        """Cases that may be used for anything."""
        if not self.ordinary:
            raise InputError(f"{cases.examples.origin} holds no sample; give --data some of the model's real inputs")

    def has(self, split: Split) -> bool:
        return bool(self._cases[split])

    def unwritten(self, split: Split) -> list[Case]:
        """As they were read, so some may lack their text."""
        return self._cases[split]

    def cases(self, split: Split, original: LoadedExport, progress: Report) -> list[Case]:
        if split not in self._written:
            self._written[split] = self.written(self._cases[split], original, progress, get_args(Split).index(split))
        return self._written[split]

    def written(self, cases: list[Case], original: LoadedExport, progress: Report, seed: int = 0) -> list[Case]:
        """The original writes the texts that are missing. It samples where it has only a prompt to go by."""
        if not self.use.writes:
            return cases
        done, choose = [case for case in cases if case.text], sampler(seed) if self.use.continues else self.choose
        for batch in self.batches([case for case in cases if not case.text]):
            progress(f"the original writes text {len(done) + 1} of {len(cases)}")
            prompts = [case.prompt for case in batch.cases]
            try:
                decoding = original.decoding(original.routes[0], original.encode(batch.feeds), self.source.room)
                texts = decoding.write(prompts, self.most_new(batch), choose, self.source.end_ids)
            except Refused as refusal:
                raise InputError(f"{batch.where}: the original model rejects it: {refusal}") from refusal
            for case, text in zip(batch.cases, texts):
                done.append(replace(case, prompt=tuple(text[: len(case.prompt)]), text=tuple(text)))
        return done

    def long_text(self, cases: list[Case]) -> Batch | None:
        """The texts end to end, of which only the last tokens count. None if that is no longer than they may be."""
        text = tuple(token for case in cases for token in case.text)[: min(self.source.context, _LONG_TEXT)]
        if not self.use.continues or len(text) < _LONG_TEXT_END + self.source.room:
            return None
        return Batch([Case("the texts end to end", prompt=text[:-_LONG_TEXT_END], text=text)], {})

    def most_new(self, batch: Batch) -> int:
        return max(min(_REPLY, self.source.room - max(len(case.prompt) for case in batch.cases)), 1)

    def choose(self, logits: np.ndarray) -> np.ndarray:
        """Greedily, among the tokens that the model's settings allow."""
        allowed = logits.copy()
        allowed[:, [token for token in self.source.suppressed if 0 <= token < logits.shape[1]]] = -np.inf
        return greedy(allowed)

    def batches(self, cases: list[Case]) -> Iterator[Batch]:
        """A quantized model's result may depend on the rest of its batch, padding included, so it is measured so."""
        rows = self._rows()
        if self.use.writes:  # Rows advance together, so those of one batch should end together.
            cases = sorted(cases, key=lambda case: len(case.text or case.prompt))
        for start in range(0, len(cases), rows):
            yield self.joined(cases[start : start + rows], self._pad_to)

    def joined(self, cases: list[Case], length: int = 0) -> Batch:
        if self.source.examples.takes == "arrays" or not cases[0].feeds:
            return Batch(cases, cases[0].feeds)
        inputs = tuple(spec for spec in self._signature.inputs if spec.name in cases[0].feeds)
        feeds = [case.feeds for case in cases]
        return Batch(cases, batch_of(replace(self._signature, inputs=inputs), feeds, self._pad_id, length))

    def _rows(self) -> int:
        if not self.use.writes:
            return ENCODER_ROWS if self._is_padded else 1
        signatures = [part.signature for part in self.use.parts]
        if any(fixed_size(s, Axis.BATCH) for s in signatures) or not any(map(has_cache, signatures)):
            return 1
        if self.use.continues or self._is_padded:
            return _DECODER_ROWS
        # Each row of audio has a cross-attention cache of many megabytes.
        shapes = {tuple(map(np.shape, case.feeds.values())) for cases in self._cases.values() for case in cases}
        return 4 if len(shapes) == 1 and self.source.examples.takes != "arrays" else 1

    def _cost(self, case: Case) -> int:
        if not self.use.writes:
            return max(tokens_in(self._signature, case.feeds), self._pad_to // _PADDING_A_TOKEN)
        source = min(tokens_in(self._signature, case.feeds), _MOST_SOURCE_TOKENS) if case.feeds else 0
        return len(case.text) or len(case.prompt) + _REPLY + source


def tokens_in(signature: Signature, feeds: Feeds) -> int:
    """Roughly, the work of a sample."""
    sizes = sizes_of(signature, feeds)
    if signature.kind is Kind.LATENT:
        tokens = max(sizes.get(Axis.HEIGHT, 1) * sizes.get(Axis.WIDTH, 1), _LATENT_TOKENS)
    elif signature.with_role(Role.AUDIO):
        tokens = max(sum(np.size(array) for array in feeds.values()) // _SAMPLES_A_TOKEN, _IMAGE_TOKENS)
    elif Axis.LENGTH in sizes:
        tokens = max(sizes[Axis.LENGTH], 8) + (sizes.get(Axis.SOURCE, 0) + sizes.get(Axis.PAST, 0)) // 16
    else:
        tokens = sizes.get(Axis.SOURCE, _IMAGE_TOKENS)
    return tokens * max(sizes.get(Axis.BATCH, 1), 1)


def _digest(case: Case) -> bytes:
    arrays = (np.asarray(case.feeds[name]) for name in sorted(case.feeds))
    contents = (repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes() for array in arrays)
    return hashlib.sha256(b"".join([*contents, repr(case.text or case.prompt).encode()])).digest()
