"""Runs all samples through a few layers at a time, so that neither weights nor activations are all in memory."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...runtime.feeds import Sample
from ...runtime.process import Refused
from ...runtime.session import Session
from ...storage import stage, subgraphs
from ...targets import Target

_SEGMENT_LOAD = 16


class Tap(NamedTuple):
    observe: Callable[[np.ndarray], object]
    load: int
    """The memory that observing it takes, where the input of a product is 1."""


class _Segment(NamedTuple):
    inputs: list[ir.Value]
    taps: list[ir.Value]
    live: list[ir.Value]
    """What later segments read, of all that is computed so far."""


def stream(
    model: ir.Model,
    taps: Mapping[ir.Value, Tap],
    samples: Sequence[Sample],
    target: Target,
    folder: Path,
    progress: Callable[[str], object],
) -> Iterator[list[ir.Value]]:
    """Yields the tapped values of each segment, once all samples have passed it. Raises Refused."""
    segments = list(_segments(model.graph, taps))
    for number, segment in enumerate(segments, 1):
        outputs = [value for value in dict.fromkeys([*segment.taps, *segment.live]) if value not in segment.inputs]
        with stage(_extracted(model, segment.inputs, outputs), None) as staged:
            session = Session(staged.path, target, in_file_order=True) if outputs else None
            for at, sample in enumerate(samples):
                progress(f"layers {number} of {len(segments)}, sample {at + 1} of {len(samples)}")
                file = folder / f"activations-{at}"
                known = sample.feeds | (pickle.loads(file.read_bytes()) if number > 1 else {})
                try:
                    known |= session.run(session.cast({n: known[n] for n in session.inputs})) if session else {}
                except Refused as refusal:
                    raise type(refusal)(f"{sample.label}: {refusal}") from refusal
                for value in segment.taps:
                    taps[value].observe(known[str(value.name)])
                file.write_bytes(pickle.dumps({value.name: known[str(value.name)] for value in segment.live}))
        del session
        yield segment.taps


def _segments(graph: ir.Graph, taps: Mapping[ir.Value, Tap]) -> Iterator[_Segment]:
    nodes = [node for node in graph if not facts.is_fixed(node.outputs[0])]
    fed = [value for value in graph.inputs if not value.is_initializer()]
    last_read = {value: at for at, node in enumerate(nodes) for value in _read_by(node)}
    live: list[ir.Value] = []
    made: list[ir.Value] = []
    tapped, waiting = [value for value in fed if value in taps], len(taps)
    for at, node in enumerate(nodes):
        made += node.outputs
        tapped += [value for value in node.outputs if value in taps]
        if len(tapped) == waiting:
            break
        if sum(taps[value].load for value in tapped) >= _SEGMENT_LOAD:
            crossing = [value for value in (*live, *made) if last_read.get(value, -1) > at]
            if all(isinstance(value.type, ir.TensorType) for value in crossing):
                yield _Segment([*fed, *live], tapped, crossing)
                live, made, tapped, waiting = crossing, [], [], waiting - len(tapped)
    yield _Segment([*fed, *live], tapped, [])


def _read_by(node: ir.Node) -> Iterator[ir.Value]:
    inner = (nested for body in subgraphs(node) for nested in body.all_nodes())
    return (value for reader in (node, *inner) for value in reader.inputs if value is not None)


def _extracted(model: ir.Model, inputs: list[ir.Value], outputs: list[ir.Value]) -> ir.Model:
    if not outputs:
        return ir.Model(ir.Graph([], [], nodes=[], name="empty"), ir_version=model.ir_version)
    graph = ir.convenience.extract(model.graph, inputs, outputs)
    for value in [value for value in graph.inputs if not value.uses()]:
        graph.inputs.remove(value)
    return ir.Model(graph, ir_version=model.ir_version, functions=list(model.functions.values()))
