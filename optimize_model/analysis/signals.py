"""Tells the sizes that count audio frames or pixels, of which there are always many, from those that count tokens."""

from __future__ import annotations

from ..graph import facts
from ..graph.builder import Builder
from ..graph.dims import Atom, Dim, as_atom, atoms_of


def follows_signal(g: Builder, size: Dim) -> bool:
    """Whether it is a fraction of a waveform's length, or follows from the height and the width of an image."""
    atoms = set(free_atoms(g.sizes.resolve(size)))
    shapes = (facts.fact(value).shape or () for value in g.program.graph.inputs if facts.is_float(value))
    sides = [{as_atom(dim) for dim in dims[2:]} for dims in shapes if len(dims) == 4 and isinstance(dims[1], int)]
    is_frames = any(atom.kind == "div" for atom in atoms_of(size)) and atoms <= set(waveform_lengths(g))
    return bool(atoms) and (is_frames or (len(atoms) == 2 and atoms in sides))


def waveform_lengths(g: Builder) -> list[Atom]:
    shapes = (facts.fact(value).shape or () for value in g.program.graph.inputs if facts.is_float(value))
    return [atom for dims in shapes if len(dims) > 1 and set(dims[1:-1]) <= {1} and (atom := as_atom(dims[-1]))]


def free_atoms(dim: Dim) -> list[Atom]:
    inner = [free for atom in atoms_of(dim) for arg in atom.args for free in free_atoms(arg)]
    return [atom for atom in atoms_of(dim) if not atom.args] + inner
