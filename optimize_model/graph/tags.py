"""Typed notes on nodes and values. The module that creates a tag owns it; others import it from there."""

from __future__ import annotations

from typing import Generic, TypeVar

import onnx_ir as ir

T = TypeVar("T")


class Tag(Generic[T]):
    def __init__(self, name: str) -> None:
        self._key = f"optimize_model.{name}"

    def get(self, item: ir.Node | ir.Value) -> T | None:
        return item.meta.data.get(self._key)

    def set(self, item: ir.Node | ir.Value, content: T) -> T:
        item.meta.data[self._key] = content
        return content

    def clear(self, item: ir.Node | ir.Value) -> None:
        item.meta.data.pop(self._key, None)
