"""Serializes a model around its weights, which pass through one at a time."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

import onnx
import onnx_ir as ir

from . import wire
from .traversal import replace_tensors
from .weights import fingerprint, stream

# Smaller tensors stay in the graph, where shape inference can read them.
MIN_WEIGHT_BYTES = 1024
# A runtime can map a tensor that starts on a page; Windows counts in 64 KiB.
_PAGE, _MIN_PAGE_ALIGNED_BYTES, _CACHE_LINE = 1 << 16, 1 << 20, 64

Borrowed = Mapping[bytes, tuple[str, int]]
"""By its fingerprint, the name of the data file and the offset at which another model stores a weight."""


class Serialized:
    """A model as its graph's bytes and its weights, from which either layout can be put together."""

    def __init__(self, model: ir.Model, borrowed: Borrowed | None = None) -> None:
        self._marker = os.urandom(16)
        self._weights: list[ir.TensorProtocol] = []
        self._graph = self._serialize_graph(model)
        self._places: list[tuple[str | None, int]] = []  # without a name in its own data file
        self.side_file: list[wire.Piece] = []
        end = 0
        for weight in self._weights:
            if borrowed and (place := borrowed.get(fingerprint(weight))):
                self._places.append(place)
                continue
            padding = -end % (_PAGE if weight.nbytes >= _MIN_PAGE_ALIGNED_BYTES else _CACHE_LINE)
            self._places.append((None, end + padding))
            self.side_file += [bytes(padding), weight]
            end += padding + weight.nbytes

    @property
    def has_weights(self) -> bool:
        return bool(self._weights)

    def without_weights(self) -> bytes:
        """A model in which each weight has its type and shape, but not its numbers."""
        return self._graph

    def single_file(self) -> list[wire.Piece]:
        return self._fill(lambda index: wire.raw_data_field(self._weights[index]))

    def graph_file(self, side_name: str) -> list[wire.Piece]:
        """The graph that goes with `side_file` stored under that name."""

        def reference(index: int) -> list[wire.Piece]:
            fields = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
            name, offset = self._places[index]
            entries = {"location": name or side_name, "offset": offset, "length": self._weights[index].nbytes}
            for key, value in entries.items():
                fields.external_data.add(key=key, value=str(value))
            return [fields.SerializeToString()]

        return self._fill(reference)

    def _fill(self, fields_of: Callable[[int], list[wire.Piece]]) -> list[wire.Piece]:
        graph, marker = self._graph, self._marker
        return wire.replace_raw_data(
            graph,
            lambda start, end: graph.find(marker, start, end) >= 0,
            lambda start, end: fields_of(int(graph[start + len(marker) : end])),
        )

    def _serialize_graph(self, model: ir.Model) -> bytes:
        """Each weight's `raw_data` is the marker and the weight's index."""
        stand_ins: dict[int, ir.TensorProtocol] = {}
        originals: dict[int, ir.TensorProtocol] = {}

        def set_aside(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
            if tensor.dtype == ir.DataType.STRING or tensor.nbytes < MIN_WEIGHT_BYTES:
                return tensor
            if id(tensor) not in stand_ins:
                proto = onnx.TensorProto(
                    name=tensor.name or None,
                    doc_string=tensor.doc_string or None,
                    data_type=tensor.dtype.value,
                    dims=tensor.shape.numpy(),
                    raw_data=self._marker + b"%d" % len(self._weights),
                )
                stand_ins[id(tensor)] = stand_in = ir.serde.TensorProtoTensor(proto)
                stand_in.metadata_props.update(tensor.metadata_props)
                originals[id(stand_in)] = tensor
                self._weights.append(tensor)
            return stand_ins[id(tensor)]

        try:
            replace_tensors(model, set_aside)
            return ir.serde.serialize_model(model).SerializeToString(deterministic=True)
        finally:
            replace_tensors(model, lambda tensor: originals.get(id(tensor), tensor))


def write_pieces(path: Path, pieces: list[wire.Piece]) -> None:
    with path.open("xb") as file:
        for piece in pieces:
            if isinstance(piece, bytes):
                file.write(piece)
            elif sum(map(file.write, stream(piece))) != piece.nbytes:
                raise ValueError(f"tensor {piece.name!r} does not have the size that its type and shape declare")
