"""Parses a model file except for its weights, or says what the file is instead."""

import contextlib
import functools
import itertools
import os
import stat
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from ..errors import InputError
from . import wire
from .limits import MAX_SUBGRAPH_DEPTH
from .weights import MappedFile

MIN_MAPPED_BYTES = 4096
LFS_POINTER = b"version https://git-lfs"
TOO_DEEP = f"subgraphs are nested more than {MAX_SUBGRAPH_DEPTH} deep, which is the limit; flatten the control flow"
_EXPORT = "export the model to ONNX first, with `optimum-cli export onnx` or `torch.onnx.export`"
_RANGE = struct.Struct("<QQ")


@dataclass(frozen=True)
class Skeleton:
    """A parsed file, in which each large `raw_data` only tells where the real one is."""

    proto: onnx.ModelProto
    file: MappedFile
    marker: bytes

    def locate(self, raw_data: bytes) -> tuple[int, int] | None:
        """The range of the file that `raw_data` stands for; None if it holds the bytes itself."""
        return _RANGE.unpack_from(raw_data, len(self.marker)) if raw_data.startswith(self.marker) else None


@contextlib.contextmanager
def reading(subject: str) -> Iterator[None]:
    """Names what was being read in any failure."""
    try:
        yield
    except InputError as error:
        raise InputError(f"cannot read {subject}: {error}") from error
    except OSError as error:
        raise InputError(f"cannot read {subject}: {error.strerror}; check the path and its permissions") from error


def parse(path: Path) -> Skeleton:
    file = _open(path)
    content = file.mapping()
    marker = os.urandom(16)  # random, so that no file can contain it

    def stand_in(start: int, end: int) -> list[wire.Piece]:
        file.drop_pages(0, end)  # reading a header maps the weights around it too
        return wire.raw_data_field(marker + _RANGE.pack(start, end))

    _refuse_other_formats(content[:64])
    try:
        pieces = wire.replace_raw_data(content, lambda start, end: end - start >= MIN_MAPPED_BYTES, stand_in)
        serialized = b"".join(piece for piece in pieces if isinstance(piece, bytes))
        file.drop_pages(0, file.size)
        _strict_model_class().FromString(serialized)
        return Skeleton(onnx.ModelProto.FromString(serialized), file, marker)
    except (wire.WireError, DecodeError, RecursionError, UnicodeDecodeError) as error:
        if isinstance(error, RecursionError) or "depth" in str(error).lower():
            raise InputError(TOO_DEEP) from error
        if content[:1] != b"\x08":  # every exporter writes the IR version first
            raise InputError(f"it is not an ONNX model; {_EXPORT}") from error
        state = "truncated" if isinstance(error, wire.TruncatedError) else "damaged"
        raise InputError(f"the file is {state}; download or export it again") from error


def by_reference(path: Path) -> bytes | None:
    """The model, with its weights as external data that lie in its own file. None if that will not do."""
    skeleton = parse(path)
    if any(external_entries(skeleton.proto)):
        return None
    for tensor in skeleton.proto.graph.initializer:
        if span := skeleton.locate(tensor.raw_data):
            tensor.ClearField("raw_data")
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", path.name), ("offset", span[0]), ("length", span[1] - span[0])):
                tensor.external_data.add(key=key, value=str(value))
    serialized = skeleton.proto.SerializeToString()
    return None if skeleton.marker in serialized else serialized


def side_files(path: str | os.PathLike[str]) -> list[Path]:
    """The external-data files that a model names, present or not."""
    path = Path(path)
    with reading(repr(str(path))):
        locations = {value for key, value in external_entries(parse(path).proto) if key == "location"}
        return sorted({side_path(path, location) for location in locations})


def external_entries(model: onnx.ModelProto) -> Iterator[tuple[str, str]]:
    """The keys and values by which tensors point at their external data."""
    bodies = (_tensors_in(body.node, 0) for body in (model.graph, *model.functions))
    for tensor in itertools.chain(model.graph.initializer, *bodies):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            yield from ((entry.key, entry.value) for entry in tensor.external_data)


def stored_size(path: str | os.PathLike[str]) -> int:
    """The bytes that a model takes on disk, external data included."""
    files = [Path(path), *side_files(path)]
    with reading(repr(str(path))):
        return sum(file.stat().st_size for file in files)


def side_path(model_path: Path, location: str) -> Path:
    """Where external data lies. A model must not be able to copy other files of this machine into the output."""
    relative = Path(os.path.normpath(location))
    path = model_path.parent / relative
    if (
        "\0" in location
        or relative.anchor
        or ".." in relative.parts
        or not any(_real(path).is_relative_to(folder) for folder in _trusted_folders(model_path))
    ):
        raise InputError(
            f"its external data {location!r} is outside the model's folder; save the model with its data beside it"
        )
    return path


def _trusted_folders(model_path: Path) -> Iterator[Path]:
    folder = _real(model_path.parent)
    yield folder
    yield _real(model_path).parent
    # In the Hugging Face cache, each file of <cache>/<repository>/snapshots is a link to a blob elsewhere in <cache>.
    for parent in folder.parents:
        if parent.name == "snapshots" and parent.parent.name.startswith("models--"):
            yield parent.parent.parent


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # unlike Path.resolve, it does not raise on a loop of links


def _open(path: Path) -> MappedFile:
    try:
        status = path.stat()
    except (FileNotFoundError, ValueError) as error:
        raise InputError("there is no such file; check the path") from error
    if not stat.S_ISREG(status.st_mode):
        kind = "a directory" if stat.S_ISDIR(status.st_mode) else "not a regular file"
        raise InputError(f"it is {kind}; give the path of an .onnx file")
    if status.st_size == 0:
        raise InputError("the file is empty; download or export it again")
    return MappedFile(path)


def _refuse_other_formats(head: bytes) -> None:
    if head.startswith(LFS_POINTER):
        raise InputError("it is a Git LFS pointer; fetch the model with `git lfs pull`")
    if head.startswith(b"PK\x03\x04"):
        raise InputError(f"it is a PyTorch checkpoint or another zip archive; {_EXPORT}")
    if head[5:10] == b'\0\0\0{"':
        raise InputError(f"it is a safetensors checkpoint; {_EXPORT}")
    if head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        raise InputError(f"it is a PyTorch checkpoint or another pickle; {_EXPORT}")
    if head[4:8] == b"ORTM":
        raise InputError("it is in ONNX Runtime's .ort format; give the .onnx file that it was made from")


@functools.cache
def _strict_model_class() -> Any:
    """ModelProto as proto3, which rejects text that is not UTF-8 where proto2 hands out bytes in place of a name."""
    schema = descriptor_pb2.FileDescriptorProto.FromString(onnx.ModelProto.DESCRIPTOR.file.serialized_pb)
    schema.syntax = "proto3"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(onnx.ModelProto.DESCRIPTOR.full_name))


def _tensors_in(nodes: Iterable[onnx.NodeProto], depth: int) -> Iterator[onnx.TensorProto]:
    if depth > MAX_SUBGRAPH_DEPTH:
        raise InputError(TOO_DEEP)
    for node in nodes:
        for attribute in node.attribute:
            kind = attribute.type
            if kind in (onnx.AttributeProto.TENSOR, onnx.AttributeProto.TENSORS):
                yield from (attribute.t, *attribute.tensors)
            elif kind in (onnx.AttributeProto.GRAPH, onnx.AttributeProto.GRAPHS):
                for graph in (attribute.g, *attribute.graphs):
                    yield from graph.initializer
                    yield from _tensors_in(graph.node, depth + 1)
