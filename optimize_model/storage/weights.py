"""Memory-mapped tensors, and reading any tensor without keeping it resident."""

import hashlib
import mmap
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ..errors import InputError

CHUNK_BYTES = 16 << 20
# Touching one page can map its neighbours too, up to a huge page.
_NEIGHBOURHOOD = 2 << 20

_live_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class MappedFile:
    """A file that is not empty, mapped read-only.

    A pinned mapping outlives the file's replacement, at the cost of a descriptor. Any other lasts only while it is in
    use, which is also what lets Windows replace the file.
    """

    def __init__(self, path: Path, *, pin: bool = True) -> None:
        self.path = path.absolute()
        self._identity = _identity(path.stat())
        self.size = self._identity[0]
        self._current: weakref.ref[mmap.mmap] | None = None
        self._pinned = self.mapping() if pin and os.name != "nt" else None

    def mapping(self) -> mmap.mmap:
        mapping = self._current() if self._current else None
        if mapping is None:
            try:
                with self.path.open("rb") as file:
                    if _identity(os.fstat(file.fileno())) != self._identity:
                        raise InputError(f"{str(self.path)!r} changed while it was in use; run again")
                    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except OSError as error:
                raise InputError(f"cannot read {str(self.path)!r}: {error.strerror}; check the file") from error
            self._current = weakref.ref(mapping)
            _live_mappings.add(mapping)
        return mapping

    def drop_pages(self, start: int, end: int) -> None:
        if self._current and (mapping := self._current()) is not None:
            _drop_pages(mapping, start, end)


@dataclass(frozen=True)
class Span:
    """The bytes of one tensor in a file. It stands in for the array of an `ir.Tensor`."""

    file: MappedFile
    start: int
    end: int
    dtype: ir.DataType
    shape: tuple[int, ...]

    def view(self) -> memoryview:
        return memoryview(self.file.mapping())[self.start : self.end]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self.dtype.bitwidth < 8:
            packed = onnx.TensorProto(data_type=self.dtype.value, dims=self.shape, raw_data=bytes(self.view()))
            array = ir.serde.TensorProtoTensor(packed).numpy()
        else:
            array = np.frombuffer(self.view(), self.dtype.numpy().newbyteorder("<")).reshape(self.shape)
        return np.array(array, dtype) if copy else np.asarray(array, dtype)


def release(tensor: ir.TensorProtocol) -> None:
    """Gives back the memory that reading a mapped tensor took. Its arrays stay valid."""
    if span := span_of(tensor):
        span.file.drop_pages(span.start, span.end)


def fingerprint(tensor: ir.TensorProtocol) -> bytes:
    """A hash of the element type, the shape and the contents, however the tensor is stored."""
    digest = hashlib.blake2b(f"{tensor.dtype.value}{tensor.shape.numpy()}".encode(), digest_size=32)
    if tensor.dtype == ir.DataType.STRING:
        digest.update(repr(tensor.numpy().tolist()).encode())
    else:
        for chunk in stream(tensor):
            digest.update(chunk)
    return digest.digest()


def stream(tensor: ir.TensorProtocol) -> Iterator[memoryview]:
    """The tensor's bytes as ONNX stores them, leaving no mapped page resident."""
    if span := span_of(tensor):
        view = span.view()
        for offset in range(0, len(view), CHUNK_BYTES):
            yield view[offset : offset + CHUNK_BYTES]
            span.file.drop_pages(span.start + offset, min(span.start + offset + CHUNK_BYTES, span.end))
        return
    if tensor.dtype.bitwidth < 8:
        yield memoryview(tensor.tobytes())
    else:
        array = tensor.numpy()
        yield np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data
    if tensor.nbytes >= mmap.PAGESIZE:
        # A lazy tensor does not tell which mapped ones it was computed from.
        for mapping in list(_live_mappings):
            _drop_pages(mapping, 0, len(mapping))


def span_of(tensor: ir.TensorProtocol) -> Span | None:
    return tensor.raw if isinstance(tensor, ir.Tensor) and isinstance(tensor.raw, Span) else None


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_ino, status.st_mtime_ns


def _drop_pages(mapping: mmap.mmap, start: int, end: int) -> None:
    if hasattr(mmap, "MADV_DONTNEED"):
        start -= start % _NEIGHBOURHOOD
        end += -end % _NEIGHBOURHOOD
        mapping.madvise(mmap.MADV_DONTNEED, start, min(end, len(mapping)) - start)
