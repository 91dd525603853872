"""The sizes at which the cost of a convolution is weighed, where the model leaves them open."""

from __future__ import annotations

import onnx_ir as ir

from ...analysis.signals import free_atoms, waveform_lengths
from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import Dim, as_atom, estimate
from ...graph.nodes import op
from ...graph.ops import BROADCASTING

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
    usual = dict.fromkeys(free_atoms(length), _FRAMES)
    usual |= dict.fromkeys(waveform_lengths(g), _SAMPLES)
    return max(estimate(length, usual) or 0, 0)
