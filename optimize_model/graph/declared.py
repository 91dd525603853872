"""Reads the shapes that a model's interface declares."""

import re

import onnx_ir as ir

Declared = int | str | None
"""A fixed size, a name, or nothing."""


def declared_shape(value: ir.Value) -> tuple[Declared, ...] | None:
    return None if value.shape is None else tuple(map(_read, value.shape))


def _read(dim: int | ir.SymbolicDim) -> Declared:
    if isinstance(dim, int):
        return dim if dim >= 0 else None
    # torch.export names an axis that tracing fixed by its size. It never traces 0 or 1, which may number an axis.
    if dim.value and re.fullmatch(r"[2-9]|[1-9][0-9]{1,8}", dim.value):
        return int(dim.value)
    return dim.value
