"""Samples for `--dynamic-axes`: sizes that the fixed-shape original cannot run, with outputs derived from its own."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...inputs.sampling import Run
from ...models.signature import Axis, Signature
from ...runtime.feeds import Sample, sizes_of
from .positions import Layout, real_tokens


def resized_runs(
    signature: Signature, runs: Sequence[Run], layouts: dict[str, Layout], freed: set[Axis], length_multiple: int
) -> Iterator[Run]:
    """Rows of a batch are independent, and a shorter sequence gives what the right-padded one gives."""
    for sample, outputs in runs:
        sizes = sizes_of(signature, sample.feeds)
        if sample.fed_back or sizes.get(Axis.PAST):
            continue
        if Axis.BATCH in freed and (batch := sizes[Axis.BATCH]):
            for rows in ([batch - 1], [*range(batch)[::-1], 0]):
                if len(rows) != batch:
                    yield _select(signature, (sample, outputs), layouts, {Axis.BATCH}, rows)
        real = real_tokens(signature, sample.feeds)
        if freed & {Axis.LENGTH, Axis.TOTAL} and real is not None and real.any():
            length = int(np.flatnonzero(real.any(axis=0))[-1]) + 1
            length += -length % length_multiple
            if length < real.shape[1]:
                yield _select(signature, (sample, outputs), layouts, {Axis.LENGTH, Axis.TOTAL}, list(range(length)))
    prompts = [run for run in runs if not run[0].fed_back]
    if Axis.BATCH in freed and len(prompts) > 1:
        yield from _stacked(signature, prompts, layouts)


def _stacked(signature: Signature, runs: Sequence[Run], layouts: dict[str, Layout]) -> Iterator[Run]:
    """Several samples as one batch. Copies of a single row would hide a model that reads only its first row."""
    first, outputs = runs[0]
    batched = {spec.name: spec.axes.index(Axis.BATCH) for spec in signature.inputs if Axis.BATCH in spec.axes}
    alike = [run for run in runs if all(run[0].feeds[name].shape == first.feeds[name].shape for name in batched)]
    if len(batched) < len(first.feeds) or len(alike) < 2 or any(found.batch_axis is None for found in layouts.values()):
        return
    feeds = {name: np.concatenate([run[0].feeds[name] for run in alike], axis) for name, axis in batched.items()}
    expected = {name: np.concatenate([run[1][name] for run in alike], layouts[name].batch_axis) for name in outputs}
    yield Sample(f"{len(alike)} samples stacked into one batch", feeds), expected


def _select(signature: Signature, run: Run, layouts: dict[str, Layout], axes: set[Axis], indices: list[int]) -> Run:
    sample, outputs = run
    full = max(size for axis, size in sizes_of(signature, sample.feeds).items() if axis in axes)
    feeds = dict(sample.feeds)
    for spec in signature.inputs:
        for index, axis in enumerate(spec.axes):
            if axis in axes and feeds[spec.name].shape[index] == full:
                feeds[spec.name] = feeds[spec.name].take(indices, index)
    expected = dict(outputs)
    for name, layout in layouts.items():
        along = layout.batch_axis if Axis.BATCH in axes else None if layout.at_source else layout.token_axis
        if along is not None and outputs[name].shape[along] == full:
            expected[name] = outputs[name].take(indices, along)
    what = "batch" if Axis.BATCH in axes else "length"
    return Sample(f"{sample.label}, resized to {what} {len(indices)}", feeds), expected
