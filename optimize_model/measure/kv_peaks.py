"""The largest magnitude of each channel of a decoder's keys and values, from which an int8 cache gets its scales."""

from __future__ import annotations

import numpy as np

from ..errors import InputError
from ..models.export import Source
from ..models.signature import Axis, Role, Signature
from ..runtime.decoding import Decoding, LoadedGraph, sampler
from ..runtime.feeds import fixed_size
from ..runtime.process import Refused, RuntimeMissing
from ..runtime.session import Session

_ROWS, _TOKENS = 16, 64


def kv_peaks(source: Source, signature: Signature) -> dict[str, np.ndarray]:
    """For each cache input, (heads, head size). They are measured on text that the model writes."""
    if signature.with_role(Role.CROSS_PAST):
        return {}
    rows, length = fixed_size(signature, Axis.BATCH) or _ROWS, min(_TOKENS, signature.safe_length or _TOKENS)
    starts = np.random.default_rng(0).integers(signature.with_role(Role.IDS)[0].limit or 2, size=(rows, 1))
    try:
        decoding = Decoding(LoadedGraph(Session(source), signature), capacity=length)
        decoding.write(starts.tolist(), length - 1, sampler())
        caches = {spec.name: np.asarray(decoding.carried[spec.name]) for spec in signature.with_role(Role.PAST)}
    except (Refused, RuntimeMissing) as error:
        raise InputError(f"--kv-cache needs the original to run, which fails: {error}") from error
    return {name: np.abs(cache.astype(np.float32)).max(axis=(0, 2)) for name, cache in caches.items()}
