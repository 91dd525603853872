"""Checks each tensor of a freshly parsed model and connects it to its bytes."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ..errors import InputError
from .parsing import LFS_POINTER, Skeleton, side_path
from .weights import MappedFile, Span

# Some exporters write a file for each tensor, and a process may have as few as 256 descriptors.
_MAX_PINNED_FILES = 32
_MAX_RANK = 32  # numpy's own


class TensorReader:
    """Makes tensors that share nothing with the proto they came from. `skeleton` is None for a model in memory."""

    def __init__(self, skeleton: Skeleton | None) -> None:
        self._skeleton = skeleton
        self._side_files: dict[str, MappedFile] = {}

    def __call__(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        dtype, shape = tensor.dtype, tuple(tensor.shape.numpy())
        if dtype == ir.DataType.UNDEFINED or len(shape) > _MAX_RANK or any(size < 0 for size in shape):
            raise InputError(f"tensor {tensor.name!r} has an invalid type or shape; export the model again")
        if isinstance(tensor, ir.StringTensor):
            if len(tensor.string_data()) != math.prod(shape):
                raise _mismatch(tensor)
            return tensor
        size = (math.prod(shape) * dtype.bitwidth + 7) // 8
        content: Any
        if isinstance(tensor, ir.ExternalTensor) and size:
            file, start = self._find_external(tensor, size)
            content = Span(file, start, start + size, dtype, shape)
        elif isinstance(tensor, ir.ExternalTensor):
            content = np.empty(shape, dtype.numpy())
        elif self._skeleton and (found := self._skeleton.locate(tensor.raw.raw_data)):
            if found[1] - found[0] != size:
                raise _mismatch(tensor)
            content = Span(self._skeleton.file, *found, dtype, shape)
        else:
            content = _decode(tensor, size)
        return ir.Tensor(
            content, dtype, name=tensor.name, doc_string=tensor.doc_string, metadata_props=dict(tensor.metadata_props)
        )

    def _find_external(self, tensor: ir.ExternalTensor, size: int) -> tuple[MappedFile, int]:
        if self._skeleton is None:
            raise InputError("its weights are in external data; give the model's path instead")
        if tensor.length and tensor.length != size:
            raise _mismatch(tensor)
        location = os.fspath(tensor.location)
        if location not in self._side_files:
            path = side_path(self._skeleton.file.path, location)
            _check_side_file(path, location)
            self._side_files[location] = MappedFile(path, pin=len(self._side_files) < _MAX_PINNED_FILES)
        file, start = self._side_files[location], tensor.offset or 0
        if start < 0 or start + size > file.size:
            raise InputError(
                f"its external data {location!r} is too short: it has {file.size} bytes, and tensor {tensor.name!r}"
                f" ends at {start + size}; download or export it again"
            )
        return file, start


def _check_side_file(path: Path, location: str) -> None:
    if not path.is_file():
        raise InputError(f"its external data {location!r} is missing; put that file beside the model")
    with path.open("rb") as file:
        head = file.read(len(LFS_POINTER))
    if head == LFS_POINTER:
        raise InputError(f"its external data {location!r} is a Git LFS pointer; fetch it with `git lfs pull`")
    if not head:
        raise InputError(f"its external data {location!r} is empty; download or export it again")


def _decode(tensor: ir.TensorProtocol, size: int) -> Any:
    proto = tensor.raw
    lists = (proto.float_data, proto.int32_data, proto.int64_data, proto.double_data, proto.uint64_data)
    # onnx-ir would make up zeros for a tensor without data.
    if size and not proto.HasField("raw_data") and not any(lists):
        raise _mismatch(tensor)
    try:
        array = tensor.numpy()
    except (ValueError, AssertionError) as error:
        raise _mismatch(tensor) from error
    if tensor.dtype.bitwidth < 8 and len(tensor.tobytes()) != size:  # unpacking pads or cuts in silence
        raise _mismatch(tensor)
    array.flags.writeable = False
    return array


def _mismatch(tensor: ir.TensorProtocol) -> InputError:
    return InputError(
        f"the data of tensor {tensor.name!r} does not match its type and shape,"
        f" {tensor.dtype.name.lower()}{list(tensor.shape.numpy())}; export the model again"
    )
