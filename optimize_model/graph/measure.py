"""Turns symbolic sizes back into nodes. Equal sizes get equal nodes, which all layers then share."""

from __future__ import annotations

import functools
import itertools
from typing import TYPE_CHECKING

import onnx_ir as ir

from . import facts
from .dims import Atom, Dim, Shape, as_atom, is_static, product, terms_of, without_units
from .nodes import Refusal, need

if TYPE_CHECKING:
    from .builder import Builder

_OPERATORS = {"min": "Min", "max": "Max", "div": "Div", "mod": "Mod"}


def shape_tensor(g: Builder, dims: Shape) -> ir.Value:
    if is_static(dims):
        return g.constant(dims)
    if not any(isinstance(dim, int) for dim in dims) or len(dims) > 1:
        for dim in dims:
            if (found := g.scope.measure(dim)) and facts.fact(found[0]).shape == dims:
                return g.Shape(found[0])
    pieces = []
    for source, group in itertools.groupby(dims, key=lambda dim: _source(g, dim)):
        run = list(group)
        if isinstance(source, ir.Value):
            pieces.append(_read(g, source, [found[1] for dim in run if (found := g.scope.measure(dim))]))
        else:
            pieces += [g.constant(run)] if source == "constant" else [_size(g, dim) for dim in run]
    return pieces[0] if len(pieces) == 1 else g.Concat(*pieces, axis=0)


def _source(g: Builder, dim: Dim) -> ir.Value | str:
    if isinstance(dim, int):
        return "constant"
    return found[0] if (found := g.scope.measure(dim)) else "arithmetic"


def _read(g: Builder, value: ir.Value, axes: list[int]) -> ir.Value:
    if axes == list(range(facts.rank(value))):
        return g.Shape(value)
    if g.program.opset >= 15 and axes == list(range(axes[0], axes[-1] + 1)):
        return g.Shape(value, start=axes[0], end=axes[-1] + 1)
    return g.Gather(g.Shape(value), axes)


def size_scalar(g: Builder, dim: Dim) -> ir.Value:
    if isinstance(dim, int):
        return g.constant(dim)
    if found := g.scope.measure(dim):
        return g.Gather(g.Shape(found[0]), g.constant(found[1]))
    return g.Squeeze(_size(g, dim), [0])


def _size(g: Builder, dim: Dim) -> ir.Value:
    """One size, as a tensor of shape (1,)."""
    if isinstance(dim, int):
        return g.constant([dim])
    if found := g.scope.measure(dim):
        return _read(g, found[0], [found[1]])
    if atom := as_atom(dim):
        return _function(g, atom)
    # Added terms first, so that the others can be subtracted; the constant last.
    terms = sorted(terms_of(dim).items(), key=lambda term: (term[1] < 0, not term[0], term[0]))
    total = _term(g, *terms[0])
    for monomial, factor in terms[1:]:
        total = g.op("Add" if factor > 0 else "Sub", total, _term(g, monomial, abs(factor)))
    return total


def _term(g: Builder, monomial: tuple[Atom, ...], factor: int) -> ir.Value:
    factors = [_size(g, atom.dim) for atom in monomial]
    return functools.reduce(g.Mul, factors if factors and factor == 1 else [*factors, g.constant([factor])])


def _function(g: Builder, atom: Atom) -> ir.Value:
    if not atom.args:
        raise Refusal("a size that it needs cannot be measured at this point of the graph")
    a, b = (_size(g, g.sizes.resolve(arg)) for arg in atom.args)
    if atom.kind == "broadcast":
        return g.Max(a, b) if all(g.sizes.at_most(1, arg) for arg in atom.args) else g.Where(g.Equal(a, [1]), b, a)
    return g.op(_OPERATORS[atom.kind], a, b)


def reshape(g: Builder, value: ir.Value, dims: Shape) -> ir.Value:
    """The cheapest spelling that is right for every size, empty tensors included."""
    source = facts.fact(value).shape
    if source == dims:
        return value
    if source is not None and without_units(source) == without_units(dims):
        if (added := _extra_units(dims, source)) is not None:
            return g.Unsqueeze(value, added)
        if (removed := _extra_units(source, dims)) is not None:
            return g.Squeeze(value, removed)
    copied = [source is not None and axis < len(source) and source[axis] == dim for axis, dim in enumerate(dims)]
    target = [0 if same and not isinstance(dim, int) else dim for dim, same in zip(dims, copied)]
    may_vanish = any(not same and not g.sizes.at_most(1, dim) for dim, same in zip(dims, copied))
    if is_static(target) and not may_vanish:
        return g.Reshape(value, g.constant(target))
    computed = [axis for axis, dim in enumerate(target) if not isinstance(dim, int)]
    if len(computed) == 1 and g.sizes.at_most(1, product(d for axis, d in enumerate(dims) if axis != computed[0])):
        target[computed[0]] = -1
        return g.Reshape(value, g.constant(target))
    need(not may_vanish or g.program.opset >= 14, "a size may be 0, which Reshape reads as 'copy' before opset 14")
    return g.Reshape(value, shape_tensor(g, dims), allowzero=1 if may_vanish else None)


def _extra_units(longer: Shape, shorter: Shape) -> list[int] | None:
    """The unit axes of `longer` without which it is `shorter`."""
    rest, extra = list(shorter), []
    for axis, dim in enumerate(longer):
        if rest and rest[0] == dim:
            rest.pop(0)
        elif dim == 1:
            extra.append(axis)
        else:
            return None
    return None if rest else extra


def expand(g: Builder, value: ir.Value, dims: Shape) -> ir.Value:
    source = facts.shape(value)
    if source == dims:
        return value
    aligned = (1,) * (len(dims) - len(source)) + source
    return g.Expand(value, shape_tensor(g, tuple(_target(*sizes) for sizes in zip(aligned, dims, strict=True))))


def _target(have: Dim, want: Dim) -> Dim:
    """The simplest size that broadcasts `have` to `want`."""
    atom = as_atom(want)
    if atom and atom.kind == "broadcast" and have in atom.args:
        return atom.args[1 - atom.args.index(have)]
    return 1 if have == want else want
