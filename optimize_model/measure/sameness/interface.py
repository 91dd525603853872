"""Compares the declared inputs and outputs of two models."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from ...models.signature import Axis, Signature
from .result import Comparison, Mismatch

_FLOAT16 = ("tensor(float)", "tensor(float16)")
_INT32 = ("tensor(int64)", "tensor(int32)")


class Interface(NamedTuple):
    """By name, as the runtime spells them: each input's type and shape, and each output's type."""

    inputs: dict[str, tuple[str, list[Any]]]
    outputs: dict[str, str]

    @property
    def input_types(self) -> dict[str, str]:
        return {name: declared for name, (declared, _) in self.inputs.items()}


def check_interface(before: Interface, after: Interface, signature: Signature, comparison: Comparison) -> set[Axis]:
    """Raises Mismatch, or returns the axes that the original fixes and the candidate does not."""
    halving = [] if comparison.tolerance is None else [_FLOAT16]
    _check_types("input", before.input_types, after.input_types, [_INT32, *halving])
    _check_types("output", before.outputs, after.outputs, halving)
    freed = set()
    axes = {spec.name: dict(enumerate(spec.axes)) for spec in signature.inputs}
    for name, (_, old) in before.inputs.items():
        new = after.inputs[name][1]
        changes = [index for index, dims in enumerate(zip(old, new)) if dims[0] != dims[1]]
        if comparison.axes_renamed:
            changes = [index for index in changes if isinstance(old[index], int) or isinstance(new[index], int)]
        if len(old) != len(new) or any(not isinstance(old[i], int) or isinstance(new[i], int) for i in changes):
            raise Mismatch(f"input {name!r} changed its shape from {old} to {new}")
        freed |= {axes.get(name, {}).get(index, Axis.FREE) for index in changes}
    return freed


def _check_types(
    side: str, before: dict[str, str], after: dict[str, str], allowed: Collection[tuple[str, str]]
) -> None:
    if list(before) != list(after):
        changed = sorted(set(before) ^ set(after))
        raise Mismatch(f"the {side}s changed: {repr(changed[0]) if changed else 'their order'} differs")
    for name in before:
        if before[name] != after[name] and (before[name], after[name]) not in allowed:
            raise Mismatch(f"{side} {name!r} changed from {before[name]} to {after[name]}")
