"""The model's constants, each kept once. They belong to no graph until the model is finished."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from ..storage import fingerprint, release
from .facts import fact_of_tensor, set_fact

_GLANCE = 256  # elements compared before two weights are worth hashing whole


class Constants:
    def __init__(self) -> None:
        self._alike: dict[object, list[ir.Value]] = defaultdict(list)
        self._small: dict[object, ir.Value] = {}
        self._hashes: dict[ir.Value, bytes] = {}

    def of_array(self, array: np.ndarray, name: str | None = None) -> ir.Value:
        if array.size > _GLANCE or array.dtype.hasobject:
            return self.of_tensor(ir.tensor(np.asarray(array, order="C")), name)
        # Rules ask for the same few axes and shapes all the time, and making a tensor is slow.
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._small:
            self._small[key] = self.of_tensor(ir.tensor(np.array(array, order="C")), name)
        return self._small[key]

    def of_tensor(self, tensor: ir.TensorProtocol, name: str | None = None) -> ir.Value:
        """The constant with these elements: an existing one, or else a new one with this name."""
        alike = self._alike[_glance(tensor)] if _is_comparable(tensor) else []
        if alike and tensor.size <= _GLANCE:
            return alike[0]
        dims = ir.Shape(tensor.shape.numpy())
        value = ir.Value(name=name, const_value=tensor, type=ir.TensorType(tensor.dtype), shape=dims)
        for other in alike:
            if self._hash(other) == self._hash(value):
                return other
        set_fact(value, fact_of_tensor(tensor))
        alike.append(value)
        return value

    def _hash(self, value: ir.Value) -> bytes:
        if value not in self._hashes:
            assert value.const_value is not None
            self._hashes[value] = fingerprint(value.const_value)
        return self._hashes[value]


def _is_comparable(tensor: ir.TensorProtocol) -> bool:
    """A lazy weight would have to be computed first, and its recipe is already shared."""
    return not isinstance(tensor, ir.LazyTensor) and tensor.dtype != ir.DataType.STRING


def _glance(tensor: ir.TensorProtocol) -> object:
    if tensor.dtype.bitwidth < 8 and tensor.size > _GLANCE:  # reading would unpack all of it
        return tensor.dtype, tuple(tensor.shape.numpy())
    head = tensor.numpy().reshape(-1)[:_GLANCE].tobytes()
    release(tensor)
    return tensor.dtype, tuple(tensor.shape.numpy()), head
