"""Splits the user's data into a part to calibrate on, one to steer by, and one that only measures accuracy."""

import hashlib
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from ...errors import InputError
from ...models.signature import Axis, Kind, Role, Signature
from ...runtime.feeds import Feeds, Sample, sizes_of
from ...runtime.process import Refused, RuntimeMissing
from .decoding import Runner, last_step
from .feeds import batch_of, sliced
from .files import special_token
from .sources import Record, find_records, writes_text
from .tokens import fixed_padding

# Which part each of eight shuffled records goes to: calibration, validation, held out.
_PATTERN = (0, 2, 0, 1, 0, 2, 0, 0)
# How much of each part is used, and how much for probes, in tokens. A decoder's every token is a prediction.
_BUDGETS, _DECODER_BUDGETS = (16384, 16384, 32768, 512), (16384, 4096, 6144, 128)
_IMAGE_TOKENS, _LATENT_TOKENS, _SAMPLES_A_TOKEN = 128, 512, 320
_BATCH = 8
_PADDING_A_TOKEN = 4  # padded positions that count as one token of a budget
_PROBE_TOKENS, _PROBE_FRAMES, _PROBE_SIDE = 64, 32000, 16
_VERIFIED = 4


@dataclass(frozen=True)
class Dataset:
    path: Path
    calibration: list[Sample]
    validation: list[Sample]
    """Unseen by the rounding, for the search of --max-loss."""
    held_out: list[Sample]
    probes: list[Sample]
    """A few short calibration samples, which run once for each layer."""
    typical: Feeds
    """What is timed: a padded batch, or a decode step."""
    verified: list[Sample]


def read_dataset(
    path: Path,
    source: Path | onnx.ModelProto,
    signature: Signature,
    *,
    batch: int | None = None,
    length: int | None = None,
    progress: Callable[[str], object] = lambda detail: None,
) -> Dataset:
    try:
        return _Reader(path, Runner(source, signature), progress).dataset(batch, length)
    except (RuntimeMissing, Refused) as error:
        raise InputError(f"--data needs to run the original, which fails: {error}") from error


class _Reader:
    def __init__(self, path: Path, model: Runner, progress: Callable[[str], object]) -> None:
        self._path, self._model, self._signature, self._progress = path, model, model.signature, progress
        self._kind, self._records = find_records(path, model)
        self._pad_id = (self._kind == "text" and special_token(model.path, "pad_token_id")) or 0
        self._seen: set[bytes] = set()
        # A quantized encoder's result depends on the rest of its batch, padding included, so it is measured in batches.
        self._is_padded = self._kind == "text" and self._signature.mask_inputs and not writes_text(self._signature)
        self._pad_to = fixed_padding(model.path) if self._is_padded else 0
        if self._signature.safe_length is not None:
            self._pad_to = min(self._pad_to, self._signature.safe_length)

    def dataset(self, batch: int | None, length: int | None) -> Dataset:
        random.Random(0).shuffle(self._records)
        *budgets, probe_budget = _DECODER_BUDGETS if writes_text(self._signature) else _BUDGETS
        calibration, validation, held_out = (
            self._read((record for at, record in enumerate(self._records) if _PATTERN[at % 8] == part), budget)
            for part, budget in enumerate(budgets)
        )
        if not calibration:
            raise InputError(f"{self._path} holds no sample; give --data some of the model's real inputs")
        singles = self._batches(calibration, 1)
        probes: list[Sample] = []
        for sample in singles:
            if sum(self._tokens(probe.feeds) for probe in probes) < probe_budget:
                probes.append(Sample(sample.label, self._shortened(sample.feeds), from_user=True))
        rows = _BATCH if self._is_padded else 1
        typical = self._typical(calibration, batch or rows, length)
        validation, held_out = (self._batches(part, rows, self._pad_to) for part in (validation, held_out))
        return Dataset(self._path, singles, validation, held_out, probes, typical, probes[:_VERIFIED])

    def _typical(self, samples: list[Sample], rows: int, length: int | None) -> Feeds:
        if self._kind == "arrays":
            return samples[0].feeds
        has_past = sizes_of(self._signature, samples[0].feeds).get(Axis.PAST)
        parts = dict.fromkeys((Axis.FRAMES, *(() if has_past else (Axis.LENGTH, Axis.TOTAL))), slice(length))
        batch = [sliced(self._signature, samples[row % len(samples)].feeds, parts) for row in range(rows)]
        if self._kind == "text" and (step := last_step(self._model, batch[0])):
            batch = [step] * rows
        return batch_of(self._signature, batch, self._pad_id)

    def _read(self, records: Iterable[Record], budget: int) -> list[Sample]:
        samples = []
        for record in records:
            if budget <= 0:
                break
            self._progress(record.where)
            try:
                found = record.samples()
            except Refused as refusal:
                raise InputError(f"{record.where}: the original model rejects it: {refusal}") from refusal
            # A duplicate in the held-out part would have been calibrated on.
            if found and (digest := _digest(found[0])) not in self._seen:
                self._seen.add(digest)
                samples += [Sample(record.where, feeds, from_user=True) for feeds in found]
                budget -= max(sum(map(self._tokens, found)), self._pad_to // _PADDING_A_TOKEN)
        return samples

    def _batches(self, samples: list[Sample], rows: int, length: int = 0) -> list[Sample]:
        if self._kind == "arrays":
            return samples
        groups = [samples[start : start + rows] for start in range(0, len(samples), rows)]
        batches = (batch_of(self._signature, [s.feeds for s in group], self._pad_id, length) for group in groups)
        return [Sample(group[0].label, feeds, from_user=True) for group, feeds in zip(groups, batches)]

    def _tokens(self, feeds: Feeds) -> int:
        """Roughly, the work of a sample."""
        sizes, kind = sizes_of(self._signature, feeds), self._signature.kind
        if kind is Kind.LATENT:
            tokens = max(sizes.get(Axis.HEIGHT, 1) * sizes.get(Axis.WIDTH, 1), _LATENT_TOKENS)
        elif kind is Kind.AUDIO:
            tokens = max(sum(np.size(array) for array in feeds.values()) // _SAMPLES_A_TOKEN, _IMAGE_TOKENS)
        elif Axis.LENGTH in sizes:
            tokens = max(sizes[Axis.LENGTH], 8) + (sizes.get(Axis.SOURCE, 0) + sizes.get(Axis.PAST, 0)) // 16
        else:
            tokens = _IMAGE_TOKENS
        return tokens * max(sizes.get(Axis.BATCH, 1), 1)

    def _shortened(self, feeds: Feeds) -> Feeds:
        signature, parts = self._signature, {}
        if self._kind == "text" and writes_text(signature) and not sizes_of(signature, feeds).get(Axis.PAST):
            parts = dict.fromkeys((Axis.LENGTH, Axis.TOTAL), slice(_PROBE_TOKENS))
        elif self._kind == "audio" and not signature.with_role(Role.LENGTHS):
            parts = {Axis.FRAMES: slice(_PROBE_FRAMES)}
        elif signature.kind is Kind.LATENT and len(signature.inputs) == 1:
            parts = dict.fromkeys((Axis.HEIGHT, Axis.WIDTH), slice(_PROBE_SIDE))
        return sliced(signature, feeds, parts)


def _digest(feeds: Feeds) -> bytes:
    arrays = (np.asarray(feeds[name]) for name in sorted(feeds))
    contents = (repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes() for array in arrays)
    return hashlib.sha256(b"".join(contents)).digest()
