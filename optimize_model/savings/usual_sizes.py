"""The sizes at which the cost of a convolution is weighed, where the model leaves them open."""

from __future__ import annotations

import onnx_ir as ir

from ..graph import facts
from ..graph.builder import Builder
from ..graph.dims import Atom, Dim, as_atom, atoms_of, estimate
from ..graph.nodes import op
from ..graph.ops import BROADCASTING

_FRAMES = 128  # or tokens
_SAMPLES = 80_000  # five seconds of speech
_MOST_NODES = 100


def usual_side(g: Builder, side: Dim) -> int:
    """Of an image. It is 0 if it does not follow from an image input."""
    usual = {
        atom: size
        for value in g.program.graph.inputs
        if (size := g.program.usual_sides.get(value.name or ""))
        for dim in facts.shape(value)[-2:]
        if (atom := as_atom(dim))
    }
    return estimate(g.sizes.resolve(side), usual) or 0


def usual_length(g: Builder, signal: ir.Value) -> int:
    """Of the last axis. A length that says little by itself may be that of another signal, to which it is added."""
    length, reached = facts.shape(signal)[-1], [signal]
    for value in reached if not isinstance(length, int) else ():
        for reader in value.consumers():
            result = reader.outputs[0]
            dims = facts.fact(result).shape or (length,)
            if op(reader) in BROADCASTING and dims[-1] != length:
                return max(_usual_size(g, length), _usual_size(g, dims[-1]))
            if facts.is_float(result) and dims[-1] == length and result not in reached and len(reached) < _MOST_NODES:
                reached.append(result)
    return _usual_size(g, length)


def _usual_size(g: Builder, length: Dim) -> int:
    """A length that depends on the data, as that of speech does, counts frames."""
    length = g.sizes.resolve(length)
    usual = dict.fromkeys(_free_atoms(length), _FRAMES)
    usual |= dict.fromkeys(_waveform_lengths(g), _SAMPLES)
    return max(estimate(length, usual) or 0, 0)


def follows_signal(g: Builder, size: Dim) -> bool:
    """Whether it is computed from the length of a waveform alone, or from the height and the width of an image."""
    atoms = set(_free_atoms(g.sizes.resolve(size)))
    shapes = (facts.fact(value).shape or () for value in g.program.graph.inputs if facts.is_float(value))
    sides = [{as_atom(dim) for dim in dims[2:]} for dims in shapes if len(dims) == 4 and isinstance(dims[1], int)]
    is_frames = as_atom(size) not in atoms and atoms <= set(_waveform_lengths(g))
    return bool(atoms) and (is_frames or (len(atoms) == 2 and atoms in sides))


def _waveform_lengths(g: Builder) -> list[Atom]:
    shapes = (facts.fact(value).shape or () for value in g.program.graph.inputs if facts.is_float(value))
    return [atom for dims in shapes if len(dims) > 1 and set(dims[1:-1]) <= {1} and (atom := as_atom(dims[-1]))]


def _free_atoms(dim: Dim) -> list[Atom]:
    inner = [free for atom in atoms_of(dim) for arg in atom.args for free in _free_atoms(arg)]
    return [atom for atom in atoms_of(dim) if not atom.args] + inner
