"""Cuts a graph into segments of a few layers, so that neither its weights nor its activations are all in memory."""

from __future__ import annotations

import pickle
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from ...fusions import rms_norm
from ...graph import facts
from ...graph.driver import rewrite
from ...graph.finish import finish
from ...graph.program import Program
from ...runtime.feeds import Feeds
from ...runtime.process import Refused
from ...runtime.session import Outputs, Session
from ...storage import drop_contradicted_records, stage, subgraphs
from ...targets import Target

_LAYERS = 4  # in a segment, and up to twice as many if fewer values cross there


class Segment(NamedTuple):
    nodes: list[ir.Node]
    inputs: list[ir.Value]
    live: list[ir.Value]
    """What is still needed afterwards, of all that is computed so far."""

    def extracted(self, model: ir.Model, wanted: Sequence[ir.Value] = ()) -> ir.Model | None:
        """A copy that computes the live and the wanted values. None if they are all among its inputs."""
        if not (outputs := [value for value in dict.fromkeys([*wanted, *self.live]) if value not in self.inputs]):
            return None
        graph = ir.convenience.extract(model.graph, self.inputs, outputs)
        for value in [value for value in graph.inputs if not value.uses()]:
            graph.inputs.remove(value)
        return ir.Model(graph, ir_version=model.ir_version, functions=list(model.functions.values()))


def runnable(program: Program) -> ir.Model:
    """Consumes a program that is ready to be quantized."""
    rewrite(program, rms_norm.rules)
    drop_contradicted_records(model := finish(program))
    return model


def cut(graph: ir.Graph, layer_inputs: Collection[ir.Value], results: Collection[ir.Value] = ()) -> list[Segment]:
    """The segments compute the `results` and carry them to the end, or else they compute the layers' inputs."""
    nodes = _ancestors(graph, results or layer_inputs)
    fed = [value for value in graph.inputs if not value.is_initializer()]
    last_read = {value: at for at, node in enumerate(nodes) for value in _read_by(node)}
    last_read |= dict.fromkeys(results, len(nodes))
    crossing: list[list[ir.Value]] = [[]]
    layers = [0]
    for at, node in enumerate(nodes):
        crossing.append([value for value in (*crossing[-1], *node.outputs) if last_read.get(value, -1) > at])
        layers.append(layers[-1] + sum(value in layer_inputs for value in node.outputs))
    places = [at for at, values in enumerate(crossing) if all(isinstance(v.type, ir.TensorType) for v in values)]
    segments, start = list[Segment](), 0
    while not segments or start < len(nodes):
        later = [at for at in places if layers[start] + _LAYERS <= layers[at] < layers[-1]] or [len(nodes)]
        near = [at for at in later if layers[at] < layers[later[0]] + _LAYERS]
        end = min(near, key=lambda at: sum(map(facts.is_float, crossing[at])))
        segments.append(Segment(nodes[start:end], [*fed, *crossing[start]], crossing[end]))
        start = end
    return segments


def _ancestors(graph: ir.Graph, values: Collection[ir.Value]) -> list[ir.Node]:
    needed, nodes = set(values), []
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs) and not facts.is_fixed(node.outputs[0]):
            nodes.append(node)
            needed.update(_read_by(node))
    return nodes[::-1]


def _read_by(node: ir.Node) -> Iterator[ir.Value]:
    inner = (nested for body in subgraphs(node) for nested in body.all_nodes())
    return (value for reader in (node, *inner) for value in reader.inputs if value is not None)


class LoadedSegment:
    """Raises Refused."""

    def __init__(self, model: ir.Model | None, target: Target, folder: Path) -> None:
        self._session = None
        if model is not None:
            with stage(model, folder / "segment.onnx") as staged:
                self._session = Session(staged.path, target, in_file_order=True)

    def run(self, known: Feeds, label: str) -> Outputs:
        """`known`, and what the segment computes from it."""
        if (session := self._session) is None:
            return known
        try:
            return known | session.run(session.cast({name: known[name] for name in session.inputs}))
        except Refused as refusal:
            raise type(refusal)(f"{label}: {refusal}") from refusal


class Shelf:
    """Values that wait on disk for the next segment."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._keys = folder, set[object]()

    def put(self, key: object, values: Feeds) -> None:
        self._keys.add(key)
        self._file(key).write_bytes(pickle.dumps(values, pickle.HIGHEST_PROTOCOL))

    def take(self, key: object) -> Feeds:
        if key not in self._keys:
            return {}
        self._keys.remove(key)
        values = pickle.loads(self._file(key).read_bytes())
        self._file(key).unlink()
        return values

    def _file(self, key: object) -> Path:
        return self._folder / f"waiting {key}"
