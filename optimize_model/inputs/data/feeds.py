"""Completes a sample with the masks, positions and empty KV caches that a model takes, and batches samples."""

from collections.abc import Mapping, Sequence

import numpy as np

from ...errors import InputError
from ...models.signature import Axis, Input, Role, Signature
from ...runtime.feeds import Feeds

_ALONG_TEXT = (Axis.LENGTH, Axis.TOTAL, Axis.SOURCE)


def token_inputs(signature: Signature, axis: Axis) -> list[Input]:
    """The ids of the tokens along that axis, and then those of their types: the larger table is the vocabulary."""
    found = [spec for spec in signature.with_role(Role.IDS) if spec.axes[1] is axis]
    return sorted(found, key=lambda spec: -(spec.limit or 0))


def fixed_size(signature: Signature, axis: Axis) -> int | None:
    specs = signature.with_role(Role.IDS, Role.CONTEXT, Role.IMAGE, Role.AUDIO)
    sizes = (dim for spec in specs for dim, meaning in zip(spec.shape, spec.axes) if meaning is axis)
    return next((dim for dim in sizes if isinstance(dim, int)), None)


def sizes_of(signature: Signature, feeds: Feeds) -> dict[Axis, int]:
    given = [spec for spec in signature.inputs if spec.name in feeds]
    return {axis: size for spec in given for axis, size in zip(spec.axes, np.shape(feeds[spec.name]))}


def completed(signature: Signature, given: Feeds) -> Feeds:
    """One unpadded sequence, image or recording."""
    sizes = {Axis.BATCH: 1, Axis.PAST: 0} | sizes_of(signature, given)
    sizes[Axis.TOTAL] = sizes[Axis.PAST] + sizes.get(Axis.LENGTH, 0)
    return {
        spec.name: np.asarray(given[spec.name] if spec.name in given else _implied(spec, sizes), spec.dtype.numpy())
        for spec in signature.inputs
    }


def _implied(spec: Input, sizes: Mapping[Axis, int]) -> np.ndarray:
    shape = [
        dim if isinstance(dim, int) and axis not in (*_ALONG_TEXT, Axis.BATCH) else sizes.get(axis, -1)
        for dim, axis in zip(spec.shape, spec.axes)
    ]
    match spec.role if min(shape, default=0) >= 0 else None:
        case Role.MASK:
            return np.ones(shape)
        case Role.PAST | Role.CROSS_PAST:
            return np.zeros(shape, np.float32)
        case Role.POSITIONS:
            return np.broadcast_to(sizes[Axis.PAST] + np.arange(shape[-1]), shape)
        case Role.LENGTHS:
            return np.full(shape, sizes.get(Axis.FRAMES, sizes[Axis.TOTAL]))
        case Role.CACHE_BRANCH:
            return np.full(shape, sizes[Axis.PAST] > 0)
    raise InputError(f"this --data gives nothing for the input {spec.name!r}; give .npz files with all the inputs")


def batch_of(signature: Signature, samples: Sequence[Feeds], pad_id: int, length: int = 0) -> Feeds:
    """Padded on the right to the longest and to at least `length` tokens, or to the sizes that the model fixes."""
    rows = fixed_size(signature, Axis.BATCH) or len(samples)
    vocabularies = [spec for axis in (Axis.LENGTH, Axis.SOURCE) for spec in token_inputs(signature, axis)[:1]]
    feeds = dict(samples[0])
    for spec in signature.inputs:
        arrays = [samples[row % len(samples)][spec.name] for row in range(rows)]
        longest = np.max([array.shape for array in arrays], axis=0)
        shape = [
            max(size, dim if isinstance(dim, int) else length) if axis in _ALONG_TEXT else size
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
