"""Just enough of protobuf's wire format to lift weights out of a serialized model, and to put them back."""

import mmap
from collections.abc import Callable, Iterator
from typing import TypeAlias

import onnx
import onnx_ir as ir

from .limits import MAX_SUBGRAPH_DEPTH

Buffer: TypeAlias = bytes | mmap.mmap
Piece: TypeAlias = bytes | ir.TensorProtocol
"""A part of a file: literal bytes, or a tensor that stands for its own."""

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
# For each kind of message, the numbers of the fields that can lead to a tensor.
_ROUTES: dict[str, dict[int, str]] = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor"},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
    "tensor": {},
}


class WireError(ValueError):
    """The bytes are no protobuf message."""


class TruncatedError(WireError):
    """A field runs past the end of its message."""


def size_of(pieces: list[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def raw_data_field(content: Piece) -> list[Piece]:
    return _delimited(_RAW_DATA, [content])


def replace_raw_data(
    model: Buffer, wanted: Callable[[int, int], bool], replacement: Callable[[int, int], list[Piece]]
) -> list[Piece]:
    """The serialized model, with other fields in place of some tensors' `raw_data`.

    Both callbacks take a range of `model`. `wanted` is asked about each `raw_data` and each message around it, so that
    most of the file is never looked into.
    """

    def rewrite(kind: str, start: int, end: int, depth: int) -> list[Piece]:
        # Each level of subgraphs is a node, an attribute and a graph.
        if depth > 3 * (MAX_SUBGRAPH_DEPTH + 2):
            raise RecursionError
        pieces: list[Piece] = []
        copied = start
        for number, field_start, body, field_end in _delimited_fields(model, start, end):
            if kind == "tensor" and number == _RAW_DATA and wanted(body, field_end):
                field = replacement(body, field_end)
            elif number in _ROUTES[kind] and wanted(body, field_end):
                field = _delimited(number, rewrite(_ROUTES[kind][number], body, field_end, depth + 1))
            else:
                continue
            pieces += [model[copied:field_start], *field]
            copied = field_end
        return [*pieces, model[copied:end]]

    return rewrite("model", 0, len(model), 0)


def _delimited_fields(buffer: Buffer, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """The number, start, start of content and end of each field that has a length."""
    while position < end:
        start = position
        tag, position = _read_varint(buffer, position, end)
        number, wire_type = tag >> 3, tag & 7
        if number == 0 or wire_type not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
            raise WireError
        if wire_type == _VARINT:
            _, position = _read_varint(buffer, position, end)
            continue
        if wire_type == _DELIMITED:
            length, position = _read_varint(buffer, position, end)
        else:
            length = 8 if wire_type == _FIXED64 else 4
        if position + length > end:
            raise TruncatedError
        if wire_type == _DELIMITED:
            yield number, start, position, position + length
        position += length


def _read_varint(buffer: Buffer, position: int, end: int) -> tuple[int, int]:
    value = shift = 0
    while position < end:
        byte = buffer[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
        if shift > 63:
            raise WireError
    raise TruncatedError


def _delimited(number: int, content: list[Piece]) -> list[Piece]:
    return [_varint(number << 3 | _DELIMITED) + _varint(size_of(content)), *content]


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
