"""Joins samples into padded batches, and cuts them."""

from collections.abc import Mapping, Sequence

import numpy as np

from ...models.signature import Axis, Signature
from ...runtime.feeds import ALONG_TEXT, Feeds, fixed_size, token_inputs


def batch_of(signature: Signature, samples: Sequence[Feeds], pad_id: int, length: int = 0) -> Feeds:
    """Padded on the right to the longest and to at least `length` tokens, or to the sizes that the model fixes."""
    rows = fixed_size(signature, Axis.BATCH) or len(samples)
    vocabularies = [spec for axis in (Axis.LENGTH, Axis.SOURCE) for spec in token_inputs(signature, axis)[:1]]
    feeds = dict(samples[0])
    for spec in signature.inputs:
        arrays = [samples[row % len(samples)][spec.name] for row in range(rows)]
        longest = np.max([array.shape for array in arrays], axis=0)
        shape = [
            max(size, dim if isinstance(dim, int) else length) if axis in ALONG_TEXT else size
            for size, dim, axis in zip(longest, spec.shape, spec.axes)
        ]
        fill = pad_id if spec in vocabularies and 0 <= pad_id < (spec.limit or 0) else 0
        if shape:
            padded = [np.pad(a, [(0, n - m) for n, m in zip(shape, a.shape)], constant_values=fill) for a in arrays]
            batched = Axis.BATCH in spec.axes and spec.shape[spec.axes.index(Axis.BATCH)] != 1
            longest_row = max(range(rows), key=lambda row: arrays[row].size)
            feeds[spec.name] = np.concatenate(padded, spec.axes.index(Axis.BATCH)) if batched else padded[longest_row]
    return feeds


def sliced(signature: Signature, feeds: Feeds, parts: Mapping[Axis, slice]) -> Feeds:
    """A part of a sample, along axes that the model leaves open. An axis of size 1 broadcasts, and stays."""
    result = dict(feeds)
    for spec in signature.inputs:
        if isinstance(array := feeds.get(spec.name), np.ndarray) and array.ndim == len(spec.axes) > 0:
            is_open = [not isinstance(dim, int) and size > 1 for dim, size in zip(spec.shape, array.shape)]
            index = (parts[axis] if free and axis in parts else slice(None) for axis, free in zip(spec.axes, is_open))
            result[spec.name] = array[tuple(index)]
    return result
