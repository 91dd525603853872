"""Stored weights, read as matrices."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...storage import release


@dataclass(frozen=True)
class Matrix:
    """A stored weight, read as channels: the columns of a product's result, or the rows of a table."""

    stored: ir.Value
    channel_axis: int

    @property
    def channels(self) -> int:
        return facts.static(facts.shape(self.stored)[self.channel_axis])

    @property
    def depth(self) -> int:
        return math.prod(map(facts.static, facts.shape(self.stored))) // self.channels

    @contextmanager
    def mapped(self) -> Iterator[np.ndarray]:
        """(channels, depth), with no copy of a plain matrix. A convolution's input channels come last."""
        tensor = facts.fact(self.stored).tensor
        assert tensor is not None
        yield np.moveaxis(np.moveaxis(tensor.numpy(), self.channel_axis, 0), 1, -1).reshape(self.channels, -1)
        release(tensor)

    def read(self, channels: slice | np.ndarray = slice(None)) -> np.ndarray:
        with self.mapped() as weights:
            return weights[channels].astype(np.float32)
