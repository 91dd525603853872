"""The largest magnitude of each channel of a decoder's keys and values, from which an int8 cache gets its scales."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ..errors import InputError
from ..models.export import Source
from ..models.signature import Axis, Role, Signature
from ..runtime.decoding import Decoding, LoadedGraph, sampler
from ..runtime.feeds import Sample, fixed_size
from ..runtime.process import Refused, RuntimeMissing
from ..runtime.session import Session

_TOKENS = 2048  # in all
_ROWS, _LENGTH = 16, 64  # of the text that the model writes where there are no samples


def kv_peaks(source: Source, signature: Signature, samples: Sequence[Sample] = ()) -> dict[str, np.ndarray]:
    """For each cache input, (heads, head size). `samples` are whole texts."""
    peaks: dict[str, np.ndarray] = {}
    if signature.with_role(Role.CROSS_PAST):  # Its cache is copied, and so stays in floats.
        return peaks
    try:
        graph = LoadedGraph(Session(source), signature)
        for decoding in _having_read(graph, samples) if samples else [_having_written(graph)]:
            for spec in signature.with_role(Role.PAST):
                found = np.abs(np.asarray(decoding.carried[spec.name], np.float32)).max(axis=(0, 2))
                peaks[spec.name] = np.maximum(peaks.get(spec.name, 0), found)
    except (Refused, RuntimeMissing) as error:
        raise InputError(f"--kv-cache needs the original to run, which fails: {error}") from error
    if not all(np.isfinite(found).all() for found in peaks.values()):
        raise InputError("the original's KV cache is not finite; leave --kv-cache out")
    return peaks


def _having_read(graph: LoadedGraph, samples: Sequence[Sample]) -> Iterator[Decoding]:
    left = _TOKENS
    for ids in (sample.feeds[graph.signature.with_role(Role.IDS)[0].name] for sample in samples):
        (decoding := Decoding(graph, capacity=ids.shape[1])).feed(ids)
        yield decoding
        if (left := left - ids.size) <= 0:
            break


def _having_written(graph: LoadedGraph) -> Decoding:
    signature = graph.signature
    rows, length = fixed_size(signature, Axis.BATCH) or _ROWS, min(_LENGTH, signature.safe_length or _LENGTH)
    starts = np.random.default_rng(0).integers(signature.with_role(Role.IDS)[0].limit or 2, size=(rows, 1))
    (decoding := Decoding(graph, capacity=length)).write(starts.tolist(), length - 1, sampler())
    return decoding
