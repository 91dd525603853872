"""Runs all samples through one segment at a time, and shows the activations to those who observe them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ...runtime.feeds import Sample
from ...targets import Target
from .segments import LoadedSegment, Shelf, cut


def stream(
    model: ir.Model,
    values: Collection[ir.Value],
    tap: Callable[[ir.Value, np.ndarray, int], object],
    samples: Sequence[Sample],
    target: Target,
    folder: Path,
    progress: Callable[[str], object],
) -> Iterator[list[ir.Value]]:
    """`tap` gets each value with its sample's number. Yields a segment's values once all samples have passed it."""
    segments, shelf = cut(model.graph, values) if values else [], Shelf(folder)
    for number, segment in enumerate(segments):
        made = [*(() if number else segment.inputs), *(value for node in segment.nodes for value in node.outputs)]
        tapped = [value for value in made if value in values]
        loaded = LoadedSegment(segment.extracted(model, tapped), target, folder)
        for at, sample in enumerate(samples):
            progress(f"run {number * len(samples) + at + 1} of {len(segments) * len(samples)}")
            known = loaded.run(sample.feeds | shelf.take(at), sample.label)
            for value in tapped:
                tap(value, known[str(value.name)], at)
            if segment.live:
                shelf.put(at, {str(value.name): known[str(value.name)] for value in segment.live})
        del loaded
        yield tapped
