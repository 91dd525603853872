"""Runs all samples through one segment at a time, and shows the activations to those who observe them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ...runtime.feeds import Sample
from ...targets import Target
from .segments import LoadedSegment, Shelf, cut

Tap = Callable[[np.ndarray, int], object]
"""Takes an activation, and the number of its sample."""


def stream(
    model: ir.Model,
    taps: Mapping[ir.Value, Tap],
    samples: Sequence[Sample],
    target: Target,
    folder: Path,
    progress: Callable[[str], object],
) -> Iterator[list[ir.Value]]:
    """Yields the tapped values of each segment, once all samples have passed it. Raises Refused."""
    segments, shelf = cut(model.graph, taps), Shelf(folder)
    for number, segment in enumerate(segments):
        made = [*(() if number else segment.inputs), *(value for node in segment.nodes for value in node.outputs)]
        tapped = [value for value in made if value in taps]
        loaded = LoadedSegment(segment.extracted(model, tapped), target, folder)
        for at, sample in enumerate(samples):
            progress(f"run {number * len(samples) + at + 1} of {len(segments) * len(samples)}")
            known = loaded.run(sample.feeds | shelf.take(at), sample.label)
            for value in tapped:
                taps[value](known[str(value.name)], at)
            if segment.live:
                shelf.put(at, {str(value.name): known[str(value.name)] for value in segment.live})
        del loaded
        yield tapped
